"""Kinds of model that the usual route breaks on, judged without the product's verifier."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L
from keras import ops

from keras_bn import BatchNorm, InputError
from keras_bn_export import export
from tests.export.judge import assert_files_match, op_types, run_onnx
from tests.keras_bn.test_fold_random import random_model
from tests.support import chain, graph, lifelike, randomised, sample

FIRST = {"data_format": "channels_first"}
IMAGE, FREE = (8, 8, 4), (None, None, 4)


def each(shape, *layers):
    """One model that applies each layer to the input."""
    return graph(shape, lambda x: [layer(x) for layer in layers])


def transposed(shape, rank=2, **options):
    kind = getattr(L, f"Conv{rank}DTranspose")
    sizes = [(1, 2), (2, 3), (3, 2), (4, 2), (3, 1)]
    layers = [kind(3, k, s, padding, **options) for k, s in sizes for padding in ("same", "valid")]
    return each(shape, *layers, kind(3, 3, 2, "same", output_padding=0, **options))


ACTIVATIONS = [
    "celu",
    "elu",
    "exponential",
    "gelu",
    "glu",
    "hard_shrink",
    "hard_sigmoid",
    "hard_silu",
    "hard_tanh",
    "leaky_relu",
    "log_sigmoid",
    "log_softmax",
    "mish",
    "relu6",
    "selu",
    "silu",
    "soft_shrink",
    "softplus",
    "softsign",
    "sparse_plus",
    "squareplus",
    "tanh_shrink",
]
MODELS = {
    "augmentation": lambda: chain(
        IMAGE,
        L.RandomFlip(),
        L.RandomRotation(0.3),
        L.RandomZoom(0.2),
        L.RandomContrast(0.2),
        L.RandomTranslation(0.1, 0.1),
        L.RandomBrightness(0.1),
        L.RandomCrop(6, 6),
        L.Conv2D(2, 3),
    ),
    "normalization": lambda: chain((4,), L.Normalization(mean=[1, 2, 3, 4], variance=[4, 3, 2, 1])),
    "activations": lambda: each(
        (6,), *map(L.Activation, ACTIVATIONS), L.PReLU(), L.ReLU(2, 0.1, 0.5)
    ),
    "grouped": lambda: each(IMAGE, L.Conv2D(4, 3, groups=2), L.Conv2D(4, 3, 2, "same", groups=4)),
    "grouped 1D": lambda: each((9, 4), L.Conv1D(4, 3, groups=2, padding="causal")),
    "grouped 3D": lambda: each(
        (4, 4, 4, 4), L.Conv3D(4, 2, groups=2), L.Conv3D(4, 3, padding="same")
    ),
    "channels first": lambda: chain(
        (4, 8, 8),
        L.Conv2D(4, 3, **FIRST),
        L.ReLU(),
        BatchNorm(axis=1),
        L.MaxPooling2D(**FIRST),
        L.SeparableConv2D(4, 3, padding="same", **FIRST),
        L.Conv2DTranspose(2, 1, 2, **FIRST),
        L.GlobalAveragePooling2D(**FIRST),
    ),
    "channels first 1D": lambda: chain(
        (4, 9), L.Conv1D(4, 3, **FIRST), L.AveragePooling1D(2, **FIRST)
    ),
    "transposed": lambda: transposed(IMAGE),
    "transposed, free": lambda: transposed(FREE),
    "transposed 1D, free": lambda: transposed((None, 4), 1),
    "transposed 3D": lambda: transposed((3, 3, 3, 2), 3),
    "dilated": lambda: each(
        IMAGE,
        *(
            kind(*args, 3, padding="same", dilation_rate=2)
            for kind, *args in [(L.Conv2D, 4), (L.DepthwiseConv2D,), (L.SeparableConv2D, 4)]
        ),
    ),
    "dilated, free": lambda: each(
        FREE,
        *(
            kind(*args, 3, padding="same", dilation_rate=2)
            for kind, *args in [(L.Conv2D, 4), (L.DepthwiseConv2D,), (L.SeparableConv2D, 4)]
        ),
    ),
    "dilated 1D, free": lambda: each(
        (None, 4),
        *(L.Conv1D(4, 3, padding=p, dilation_rate=2) for p in ("same", "causal", "valid")),
    ),
    "pools, free": lambda: each(
        FREE,
        L.MaxPooling2D(3, 2, "same"),
        L.AveragePooling2D(3, 2, "same"),
        L.GlobalMaxPooling2D(),
        L.MaxPooling2D(1, 2, "same"),
        L.Conv2D(2, 1, 2, "same"),
        L.Conv2D(2, 2, 5, "same"),
        L.AveragePooling2D(2, 5, "same"),
    ),
    "zeros before a max pool": lambda: chain(IMAGE, L.ZeroPadding2D(), L.MaxPooling2D(3, 2)),
    "zeros before an average": lambda: chain(IMAGE, L.ZeroPadding2D(), L.AveragePooling2D(3, 2)),
    "resizing": lambda: each(
        IMAGE,
        L.UpSampling2D(),
        L.UpSampling2D(interpolation="bilinear"),
        L.Resizing(5, 11),
        L.Resizing(5, 11, "nearest"),
        L.CenterCrop(4, 4),
        L.Cropping2D(1),
    ),
    "resizing, free": lambda: each(
        FREE, L.UpSampling2D(), L.UpSampling2D(interpolation="bilinear"), L.Resizing(5, 11)
    ),
    "bicubic": lambda: each(IMAGE, L.UpSampling2D(interpolation="bicubic")),
    "other norms": lambda: each(
        IMAGE,
        L.LayerNormalization(),
        L.GroupNormalization(2),
        L.UnitNormalization(),
        L.RMSNormalization(),
    ),
    "recurrent": lambda: each(
        (None, 4), L.LSTM(3), L.Bidirectional(L.GRU(3, return_sequences=True))
    ),
    "large recurrent": lambda: chain((5, 40), BatchNorm(), L.LSTM(40), L.Dense(3, "softmax")),
    "masked tokens": lambda: chain(
        (None,), L.Embedding(5, 4, mask_zero=True), L.Dense(4), BatchNorm(), L.GRU(3), dtype="int32"
    ),
    "float tokens": lambda: chain((6,), L.Lambda(ops.abs), L.Embedding(2000, 4), L.Flatten()),
    "attention": lambda: graph(
        (None, 4), lambda x: L.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True)
    ),
    "time distributed, free": lambda: chain((None, 4), L.TimeDistributed(L.Dense(3)), BatchNorm()),
    "scalar add between convs": lambda: graph(
        IMAGE, lambda x: L.Conv2D(2, 1)(L.Conv2D(4, 1)(x) + 3.0)
    ),
    "ends": lambda: graph(
        (4,), lambda x: {"same": x, "pair": (y := L.Dense(2)(x), y), "n": ops.argmax(y, 1)}
    ),
    "one output in a list": lambda: graph((4,), lambda x: [L.Dense(2)(x)]),
    "buckets": lambda: chain((6,), L.Discretization([-0.5, 0.0, 1.0]), L.Embedding(4, 2)),
    "bytes": lambda: chain(IMAGE, L.Rescaling(1 / 255), L.Conv2D(2, 3), dtype="uint8"),
}


@pytest.mark.parametrize("name", MODELS)
def test_exports_and_matches(name, tmp_path):
    model = MODELS[name]()
    export(model, tmp_path)
    for batch, free in ((1, 7), (5, 10)):
        assert_files_match(model, tmp_path, sample(model, batch, free=free))


@pytest.mark.parametrize(
    ("policy", "tolerance"),
    [("mixed_float16", 1e-2), ("mixed_bfloat16", 5e-2), ("float16", 1e-2), ("float64", 1e-5)],
)
def test_other_precisions_compute_in_float32_and_say_so(policy, tolerance, tmp_path):
    keras.config.set_dtype_policy(policy)
    dtype = "float32" if "mixed" in policy else policy
    layers = [
        L.Conv2D(4, 3),
        BatchNorm(),
        L.ReLU(),
        L.Flatten(),
        L.Dense(40),
        L.Dense(3, "softmax"),
    ]
    model = chain(IMAGE, *layers, dtype=dtype)
    assert f"float32 where the model uses {policy.removeprefix('mixed_')}" in str(
        export(model, tmp_path)
    )
    assert_files_match(model, tmp_path, sample(model), tolerance)


def test_float64_stays_where_onnxruntime_has_the_kernels(tmp_path):
    keras.config.set_dtype_policy("float64")
    model = chain((4,), L.Dense(4), BatchNorm(), L.ReLU(), dtype="float64")
    assert export(model, tmp_path).notes == ()
    assert_files_match(model, tmp_path, sample(model), 1e-12)


@pytest.mark.parametrize("kind", ["string", "integer"])
def test_lookup_tables(kind, tmp_path):
    if kind == "string":
        lookup, dtype, x = L.StringLookup(), "string", np.array([["b", "é"], ["?", "a"]], object)
    else:
        lookup, dtype, x = L.IntegerLookup(), "int64", np.array([[70, 3], [-5, 1000]])
    lookup.adapt(x[0].tolist())
    model = chain((2,), lookup, L.Embedding(3, 4), BatchNorm(), dtype=dtype)
    export(model, tmp_path)
    assert_files_match(model, tmp_path, x)


class Net(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.conv, self.dense = L.Conv2D(4, 3), L.Dense(3)
        self.first, self.second = BatchNorm(), BatchNorm()
        self.offset, self.gain = tf.constant(np.ones((6, 6, 4), "float32")), tf.Variable(2.0)

    def call(self, x):
        x = ops.relu(self.first(self.conv(x["image"]))) + self.offset
        return {"y": self.second(self.dense(ops.mean(x, (1, 2)))) * self.gain}


def test_a_subclassed_model_needs_data_and_folds_in_onnx(tmp_path, rng):
    model, x = Net(), {"image": rng.normal(size=(5, *IMAGE)).astype("float32")}
    model(x)
    with pytest.raises(InputError, match="Pass example data"):
        export(model, tmp_path)
    report = export(randomised(model), tmp_path, data=x)
    assert [(port.name, port.shape[0]) for port in report.inputs + report.outputs] == [
        ("image", None),
        ("y", None),
    ]
    assert_files_match(model, tmp_path, {"image": x["image"][:2] * 2})
    assert not report.fold.kept
    # The one Mul left is the gain, and the one Add the offset.
    found = op_types(tmp_path / "model.onnx")
    assert "BatchNormalization" not in found
    assert found.count("Mul") <= 1 and found.count("Add") <= 1


def test_an_op_that_onnx_lacks_names_its_layer(tmp_path):
    model = chain((4,), L.Dense(4), L.Lambda(lambda x: tf.math.lgamma(x * x + 1), name="odd"))
    with pytest.raises(InputError, match=r"Layer 'odd'.*Lgamma.*\n.*--format saved_model"):
        export(model, tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert [file.name for file in export(model, tmp_path, formats=["saved_model"]).files] == [
        "saved_model"
    ]


def test_a_bn_in_training_mode_leaves_the_source_alone(tmp_path):
    model = graph((3, 4), lambda x: BatchNorm()(x, training=True))
    before = model.get_weights()
    export(model, tmp_path)
    np.testing.assert_equal(model.get_weights(), before)


def test_names_and_the_serving_signature(tmp_path):
    a, b = keras.Input((3,), name="Zed é"), keras.Input((3,), name="Zed")
    report = export(keras.Model([a, b], {"a/b": a - b, "a": a}), tmp_path)
    assert [port.name for port in report.inputs + report.outputs] == ["Zed é", "Zed", "a", "a/b"]
    loaded = tf.saved_model.load(str(tmp_path / "saved_model"))
    served = loaded.signatures["serving_default"](Zedx20xe9=tf.ones((1, 3)), Zed=tf.zeros((1, 3)))
    np.testing.assert_array_equal(served["ax2fb"], [[1, 1, 1]])


def test_a_fixed_batch_size_stays(tmp_path):
    model = randomised(keras.Sequential([keras.Input(batch_shape=(2, 4)), L.Dense(3), BatchNorm()]))
    export(model, tmp_path, data=sample(model, 5))
    assert run_onnx(tmp_path / "model.onnx", sample(model, 2))[0].shape == (2, 3)


def test_over_two_gigabytes_is_refused_at_once(tmp_path):
    with keras.StatelessScope(initialize_variables=False):
        model = keras.Sequential([keras.Input((30_000,)), L.Dense(20_000)])
    with pytest.raises(InputError, match=r"2\.4 GB.*--format saved_model"):
        export(model, tmp_path)


@pytest.mark.parametrize(
    "seed", [*range(5), *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(5, 150))]
)
def test_random_graphs(seed, tmp_path):
    model = random_model(seed)
    export(model, tmp_path)
    assert_files_match(model, tmp_path, sample(model))


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "ConvNeXtTiny",
        "DenseNet121",
        "EfficientNetB0",
        "EfficientNetV2B0",
        "InceptionResNetV2",
        "InceptionV3",
        "MobileNet",
        "MobileNetV2",
        "MobileNetV3Small",
        "NASNetMobile",
        "ResNet50",
        "ResNet50V2",
        "VGG16",
        "Xception",
    ],
)
@pytest.mark.parametrize("trained", [False, True])
def test_applications(name, trained, tmp_path):
    model = getattr(keras.applications, name)(weights=None, input_shape=(96, 96, 3))
    x = np.random.default_rng(0).random((16, 96, 96, 3), "float32")
    x = x * 255 if name.startswith(("Conv", "Eff", "MobileNetV3")) else x * 2 - 1
    assert not export(lifelike(model, x) if trained else model, tmp_path).notes
    assert_files_match(model, tmp_path, x[:2], 1e-4)
