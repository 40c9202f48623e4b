"""Real Keras 2 files, written by tf-keras, whose answers are the truth."""

import json
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from tf_keras import layers as L

from keras_bn import InputError, fold
from keras_bn.graph import walk
from keras_bn_export import CheckFailed, export
from keras_bn_export.model import open_model
from keras_bn_export.model.keras2 import layers as translated_layers
from keras_bn_export.model.keras2.guests import Keras2Call
from keras_bn_export.model.keras2.operations import OPERATIONS
from tests.export.judge import assert_files_match
from tests.support import assert_same_outputs

BN = L.BatchNormalization


def graph(shape, connect, dtype=None):
    """A model with weights of which none is near its neutral value."""
    x = tf_keras.Input(shape, dtype=dtype)
    model, rng = tf_keras.Model(x, connect(x)), np.random.default_rng(0)
    for weight in model.weights:
        if isinstance(weight, tf.Variable) and weight.dtype.is_floating:
            positive = "variance" in weight.name or "gamma" in weight.name
            low, high = (0.5, 1.5) if positive else (-0.6, 0.6)
            weight.assign(rng.uniform(low, high, weight.shape))
    for layer in model.layers:
        layer.finalize_state()
    return model


def stack(*layers):
    def connect(x):
        for layer in layers:
            x = layer(x)
        return x

    return connect


def sample(model):
    """Three rows, padded at unlike lengths."""
    shape = [size or 5 for size in model.input.shape[1:]]
    x = np.random.default_rng(1).normal(0, 2, (3, *shape)).astype("float32")
    x[0, -2:], x[1, :1] = 0, 0
    return tf.cast(x if model.input.dtype.is_floating else np.abs(x), model.input.dtype)


def guests(model):
    return [layer.name for _, layer in walk(model) if isinstance(layer, Keras2Call)]


def assert_translates(old, source=None, x=None, tolerance=1e-5, **options):
    new = open_model(source or old, **options).model
    x = sample(old) if x is None else x
    wanted = old(tf.identity(x), training=False)
    assert_same_outputs(wanted, new(tf.identity(x), training=False), tolerance)
    assert_same_outputs(wanted, fold(new).model(tf.identity(x), training=False), tolerance)
    return new


def side_by_side(makers):
    return lambda x: [make(x) for make in makers]


def of_rank(rank):
    def named(stem, *args, **kwargs):
        return getattr(L, stem.format(f"{rank}D"))(*args, **kwargs)

    return [
        named("Conv{}", 2, 3, strides=2, padding="same", activation="swish"),
        named("Conv{}", 2, 2, groups=2, activation="hard_sigmoid"),
        named("Conv{}Transpose", 2, 3, strides=2, padding="same", activation="hard_sigmoid"),
        *(named(f"{kind}Pooling{{}}", 3, 2, "same") for kind in ("Max", "Average")),
        *(named(f"Global{kind}Pooling{{}}", keepdims=True) for kind in ("Max", "Average")),
        *(named(stem, 1) for stem in ("Cropping{}", "ZeroPadding{}")),
        named("UpSampling{}", 2),
        named("SpatialDropout{}", 0.5),
        lambda x: named("ConvLSTM{}", 2, 2)(tf.concat([tf.expand_dims(x, 1)] * 2, 1)),
    ]


def sequence_layers():
    return [
        L.Dense(3, "hard_sigmoid"),
        L.Dense(3, L.LeakyReLU(0.1)),
        L.EinsumDense("abc,cd->abd", (None, 3), bias_axes="d"),
        L.Conv1D(2, 2, padding="causal", dilation_rate=2),
        L.DepthwiseConv1D(3, depth_multiplier=2),
        L.SeparableConv1D(2, 3, activation="hard_sigmoid"),
        *(L.Activation(name) for name in ("hard_sigmoid", "gelu", "selu", "softmax", "mish")),
        *(L.ELU(0.5), L.LeakyReLU(), L.PReLU(shared_axes=[1]), L.ReLU(2.0, 0.1, 0.5)),
        *(L.Identity(), L.Masking(1.0), L.Permute((2, 1)), L.Reshape((-1, 2))),
        *(BN(), BN(1, scale=False), BN(renorm=True, center=False), BN([1, 2])),
        L.experimental.SyncBatchNormalization(),
        *(L.GroupNormalization(2), L.LayerNormalization([1, 2]), L.Rescaling([1, 2, 3, 4], 1)),
        *(L.Normalization(), L.Normalization(None, 1.0, 4.0), L.ActivityRegularization(0.1)),
        *(L.Dropout(0.5), L.GaussianDropout(0.5), L.GaussianNoise(1), L.AlphaDropout(0.5)),
        *(L.MaxPooling1D(), L.GlobalMaxPooling1D(), L.GlobalAveragePooling1D()),
        *(L.Cropping1D(), L.ZeroPadding1D(), L.UpSampling1D(), L.SpatialDropout1D(0.5)),
        stack(L.Flatten(), L.RepeatVector(2)),
    ]


def recurrent_layers():
    def with_state(x):
        return L.LSTM(3)(x, initial_state=L.LSTM(3, return_state=True)(x)[1:])

    return [
        L.LSTM(3, recurrent_activation="hard_sigmoid", return_sequences=True),
        L.GRU(3, recurrent_activation="hard_sigmoid", reset_after=False, go_backwards=True),
        L.GRU(3, recurrent_activation="hard_sigmoid", return_sequences=True),
        L.SimpleRNN(3, activation="hard_sigmoid"),
        L.Bidirectional(L.LSTM(3, recurrent_activation="hard_sigmoid", return_sequences=True)),
        L.Bidirectional(L.GRU(3), "sum"),
        L.RNN([L.LSTMCell(2), L.GRUCell(3), L.SimpleRNNCell(2)]),
        with_state,
    ]


def joining_layers():
    merges = [
        L.Dot(2),
        *(getattr(L, name)() for name in sorted(translated_layers.MERGES - {"Dot"})),
    ]
    return [
        *(lambda x, merge=merge: merge([x, x[:, ::-1]]) for merge in merges),
        lambda x: L.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True),
        L.Softmax([1, 2]),
        L.TimeDistributed(L.Dense(2, "hard_sigmoid")),
        L.TimeDistributed(tf_keras.Sequential([L.Dense(2), BN()])),
    ]


def image_layers():
    return [
        L.DepthwiseConv2D(3, strides=2, padding="same", activation="hard_sigmoid"),
        L.SeparableConv2D(2, 3, depth_multiplier=2),
        L.Conv2DTranspose(2, 3, 2, "same", output_padding=0),
        *(BN([1, 3]), BN([2, 3]), BN([1, 2, 3])),
        *(L.Resizing(4, 9), L.Resizing(3, 4, "nearest"), L.UpSampling2D(3, None, "bilinear")),
        *(L.RandomFlip(), L.RandomRotation(0.2), L.RandomZoom(0.2), L.RandomContrast(0.2)),
        *(L.RandomTranslation(0.2, 0.2), L.RandomBrightness(0.2)),
    ]


def token_layers():
    return [
        L.Embedding(20, 3, input_length=5),
        L.CategoryEncoding(20),
        L.Hashing(7),
        L.Discretization([0.5, 2.5]),
        L.IntegerLookup(vocabulary=[3, 1], output_mode="count"),
    ]


def operations():
    return [
        *(lambda x: 1 - x / 255, lambda x: -x * [1, 2, 3, 4] + x, lambda x: x[..., None, ::-1]),
        *(lambda x: tf.add(x, 1) ** 2, lambda x: tf.divide(2, tf.exp(x)), lambda x: x[:, 0]),
        *(tf.tanh, tf.sigmoid, tf.square, tf.nn.relu, tf.nn.relu6, tf.nn.silu, tf.nn.softmax),
        *(lambda x: tf.math.log(tf.sqrt(abs(x) + 1)), lambda x: tf.cast(x, tf.int32)),
        *(lambda x: tf.maximum(tf.minimum(x, 1), -1), lambda x: tf.clip_by_value(x, -1, 2)),
        *(lambda x: tf.reduce_mean(x, [1, 2], True), lambda x: tf.reduce_sum(x, axis=1)),
        *(lambda x: tf.reduce_max(x, -1), lambda x: tf.nn.bias_add(x, [1.0, 2, 3, 4])),
        *(lambda x: tf.squeeze(tf.expand_dims(x, 1), 1), lambda x: tf.transpose(x, [0, 2, 1])),
        *(lambda x: tf.reshape(x, (-1, 20)), lambda x: tf.concat([x, x], axis=1)),
    ]


GROUPS = {
    **{f"rank {n}": ((*[5] * n, 2), lambda n=n: of_rank(n), None) for n in (1, 2, 3)},
    "sequences": ((5, 4), sequence_layers, None),
    "recurrent": ((5, 4), recurrent_layers, None),
    "joining": ((5, 4), joining_layers, None),
    "images": ((5, 6, 2), image_layers, None),
    "tokens": ((5,), token_layers, "int64"),
    "operations": ((5, 4), operations, None),
}


@pytest.mark.thorough
@pytest.mark.parametrize("group", GROUPS)
def test_stock_layers_are_translated(group, tmp_path):
    shape, makers, dtype = GROUPS[group]
    old = graph(shape, side_by_side(makers()), dtype)
    old.save(str(tmp_path / "m.h5"))
    assert guests(assert_translates(old, tmp_path / "m.h5")) == []


@pytest.mark.thorough
def test_the_groups_cover_the_tables():
    models = [graph(shape, side_by_side(make()), dtype) for shape, make, dtype in GROUPS.values()]
    parts = [part for model in models for part in model.submodules]
    texts = {"StringLookup", "TextVectorization"}
    assert translated_layers.ALIKE - {type(part).__name__ for part in parts} == texts
    assert OPERATIONS.keys() <= {getattr(part, "symbol", None) for part in parts}


@pytest.mark.thorough
@pytest.mark.parametrize("makers", [sequence_layers, recurrent_layers, joining_layers, operations])
def test_padding_masks(makers):
    """The pool shows which mask each layer hands on, through the attribute `_keras_mask`."""

    def connect(x):
        # These two take only masks of the shape of their input.
        usable = [m for m in makers() if not isinstance(m, L.GroupNormalization | L.Softmax)]
        outputs = side_by_side(usable)(L.Masking()(x))
        kept = [y for y in outputs if y.shape[1:2] == [5] and y.shape.rank == 3]
        return outputs + [L.GlobalAveragePooling1D()(y) for y in kept if y.dtype.is_floating]

    assert_translates(graph((5, 4), connect))


@pytest.mark.parametrize("nested", [False, True])
def test_a_mask_reaches_through_stacked_recurrent_layers(nested):
    encoder = [L.Embedding(9, 3, mask_zero=True), L.Bidirectional(L.LSTM(2, return_sequences=True))]
    encoder = [tf_keras.Sequential(encoder)] if nested else encoder
    rest = (BN(), L.TimeDistributed(L.Dense(3)), L.GRU(2), L.Dense(2))
    new = assert_translates(graph((None,), stack(*encoder, *rest), "int32"))
    assert nested or guests(new) == []


def test_text(tmp_path):
    words = tf.constant([["a cat"], ["the cat sat"], ["a"]])
    makers = [L.StringLookup(mask_token=""), L.TextVectorization(9, output_sequence_length=4)]
    makers.append(L.TextVectorization(9, output_mode="multi_hot", pad_to_max_tokens=True))
    for layer in makers:
        layer.adapt(words[:2])
    (old := graph((1,), side_by_side(makers), "string")).save(str(tmp_path / "m"))
    assert_translates(old, tmp_path / "m", words)
    export(tmp_path / "m", tmp_path / "out", formats=["saved_model"])
    assert_same_outputs(old(words), tf.saved_model.load(tmp_path / "out/saved_model").serve(words))


def transfer_model():
    base = graph((8, 8, 3), stack(L.Conv2D(4, 3, name="conv1/conv"), BN(name="conv1/bn"), L.ReLU()))
    base.trainable = False
    head = tf_keras.Sequential([L.GlobalAveragePooling2D(), BN(), L.Dense(2, "hard_sigmoid")])
    return graph((8, 8, 3), lambda x: head(base(x / 127.5 - 1, training=False)))


def save_as(container, model, folder):
    if container.startswith("json"):
        (folder / "m.json").write_text(model.to_json())
        model.save_weights(str(folder / container.removeprefix("json and ")))
        return folder / "m.json"
    model.save(str(folder / container))
    return folder / container


@pytest.mark.parametrize(
    "container",
    ["m.h5", "m.keras", "folder", "json and m.h5", "json and m.weights.h5", "json and m"],
)
def test_containers(container, tmp_path):
    old = transfer_model()
    new = assert_translates(old, save_as(container, old, tmp_path))
    assert fold(new).report.summary == "2 of 2 BNs folded"


def test_export(tmp_path):
    old = transfer_model()
    old.compile(loss="binary_crossentropy")
    path = save_as("m.h5", old, tmp_path)
    report = export(path, tmp_path / "out", formats=["onnx", "saved_model", "keras"])
    assert [port.name for port in report.outputs] == old.output_names
    assert_files_match(old, tmp_path / "out", sample(old).numpy())
    folded = keras.saving.load_model(tmp_path / "out/folded.keras")
    assert_same_outputs(old(sample(old)), folded(sample(old)))
    assert open_model(path).losses == ("binary_crossentropy",)


def test_a_wrong_translation_fails_the_check(tmp_path, monkeypatch):
    monkeypatch.setattr(translated_layers, "_STEEPER", 1.0)
    with pytest.raises(CheckFailed):
        export(save_as("m.h5", transfer_model(), tmp_path), tmp_path / "out", formats=["onnx"])


def test_layers_without_a_translation(tmp_path):
    def connect(x):
        local = L.LocallyConnected1D(3, 1, name="local")
        y = local(x) + local(2 * x)
        return BN()(L.Dense(2)(tf.reshape(y, (tf.shape(y)[0], 12))))

    old = graph((4, 3), connect)
    path = save_as("m.h5", old, tmp_path)
    assert not export(path, tmp_path / "out").fold.kept
    assert_files_match(old, tmp_path / "out", sample(old).numpy())
    assert "local" in open_model(path).notes[0]
    with pytest.raises(InputError, match="Keras 2 layer"):
        export(path, tmp_path / "out", formats=["keras"])


class Net(tf_keras.Model):
    def __init__(self):
        super().__init__()
        self.dense, self.norm = L.Dense(3), BN()

    def call(self, x, training=False):
        return {"y": self.norm(self.dense(x["a"]), training=training) + x["b"]}


def test_a_subclassed_saved_model_needs_no_class(tmp_path):
    old, x = Net(), {"a": np.ones((2, 4), "float32"), "b": np.ones((2, 3), "float32")}
    old(x, training=True)
    export(save_as("folder", old, tmp_path), tmp_path / "out")
    assert_files_match(old, tmp_path / "out", x)


def test_channels_first():
    first = {"data_format": "channels_first"}
    old = graph((2, 6, 6), stack(L.Conv2D(3, 3, **first), BN(1), L.MaxPooling2D(**first)))
    original, x = open_model(old), sample(old)
    assert_same_outputs(original.truth(x, training=False), original.model(x))


def test_mixed_precision():
    half = {"dtype": "mixed_float16"}
    old = graph((4,), stack(L.Dense(3, **half), BN(**half), L.Softmax(dtype="float32")))
    assert assert_translates(old, tolerance=5e-3).layers[1].dtype_policy.name == "mixed_float16"


CUSTOM = """import {library} as keras
class Gain(keras.layers.Layer):
    def build(self, shape):
        self.gain = self.add_weight(name="gain", shape=shape[-1:])
    def call(self, x):
        return self.gain * x
"""


@pytest.mark.parametrize("library", ["tf_keras", "keras"])
def test_custom_layers(library, tmp_path, monkeypatch, command, refused):
    monkeypatch.setattr(sys, "path", sys.path.copy())
    exec(CUSTOM.format(library="tf_keras"), scope := {"__name__": "__main__"})
    old = graph((4,), stack(scope["Gain"](), L.Dense(2), BN()))
    (module := tmp_path / "gains.py").write_text(CUSTOM.format(library=library))
    paths = [save_as(name, old, tmp_path) for name in ("m.h5", "m.keras")]
    for path in paths:
        refused(path, says=["'Gain'", "--import MODULE"])
    exec(module.read_text(), scope)
    with keras.saving.custom_object_scope({"Gain": scope["Gain"]}):
        assert_translates(old, paths[1])
    try:
        assert command("inspect", paths[0], "--import", module)[0] in (0, 1)
        for path in paths:
            assert_translates(old, path)
    finally:
        keras.saving.get_custom_objects().pop("Gain")
        del sys.modules["gains"]


CALLS = []


def counted(x):
    CALLS.append(x)
    return 2 * x


@pytest.mark.parametrize("container", ["m.h5", "m.keras", "folder", "json and m.h5"])
def test_lambdas_need_a_flag(container, tmp_path, monkeypatch):
    """A JSON file's lambda loads only inside tf-keras's private `SafeModeScope`."""
    inner = tf_keras.Sequential([L.Lambda(lambda x: counted(x))])
    old = graph((4,), stack(L.Dense(2), inner))
    path = save_as(container, old, tmp_path)
    monkeypatch.setitem(keras.saving.get_custom_objects(), "counted", counted)
    CALLS.clear()
    with pytest.raises(InputError, match="Python lambda.*--unsafe"):
        open_model(path)
    assert not CALLS
    assert_translates(old, path, safe_mode=False)


def test_functions_that_do_more_than_compute_need_the_flag(tmp_path):
    path = save_as("json and m.h5", graph((4,), tf.tanh), tmp_path)
    path.write_text(path.read_text().replace('"math.tanh"', '"print"'))
    with pytest.raises(InputError, match="tf.print.*--unsafe"):
        open_model(path)


def test_a_checkpoint_that_lacks_weights(tmp_path):
    graph((4,), L.Dense(4)).save_weights(str(tmp_path / "m"))
    (tmp_path / "m.json").write_text(graph((4,), stack(L.Dense(4), BN())).to_json())
    with pytest.raises(InputError, match="with the weights in m.index"):
        open_model(tmp_path / "m.json")


def test_a_lambda_from_another_python(tmp_path):
    path = save_as("json and m.h5", graph((4,), L.Lambda(lambda x: x)), tmp_path)
    config = json.loads(path.read_text())
    config["config"]["layers"][1]["config"]["function"][0] = "AQID"
    path.write_text(json.dumps(config))
    with pytest.raises(InputError, match="another Python version"):
        open_model(path, safe_mode=False)
