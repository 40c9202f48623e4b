"""Right files pass however badly a model rounds, and a layer that is 1% off never does."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L
from keras import ops

from keras_bn import BatchNorm
from keras_bn_export import CheckFailed, export, verify
from keras_bn_export.check import ops as watched
from tests.support import chain, graph, lifelike


def stack(shape, *layers, dtype=None):
    return keras.Sequential([keras.Input(shape, dtype=dtype), *layers])


def blocks(count, make, activation="relu"):
    return [x for _ in range(count) for x in (make(), BatchNorm(), L.Activation(activation))]


def rare_classes(rng):
    x = rng.normal(size=(2048, 10))
    model = stack((10,), *blocks(rng.integers(1, 3), lambda: L.Dense(32)), L.Dense(1, "sigmoid"))
    model.layers[-1].bias.assign([-rng.uniform(4, 12)])
    return model, x, x[:, 0] > 2.6, "binary_crossentropy"


def deep(rng):
    x, layers = rng.normal(size=(256, 16)), blocks(rng.integers(15, 40), lambda: L.Dense(16))
    return stack((16,), *layers, L.Dense(3)), x, x[:, :3], "mse"


def classifier(model, x, rng):
    return model, x, rng.integers(0, 4, len(x)), "sparse_categorical_crossentropy"


def convolutional(rng):
    activation = rng.choice(["relu", "relu6", "silu", "gelu", "hard_silu", "elu"])
    layers = [L.Rescaling(1 / 255), *blocks(2, lambda: L.Conv2D(8, 3), activation)]
    layers += [*blocks(1, lambda: L.DepthwiseConv2D(3), activation), L.GlobalAveragePooling2D()]
    model = stack((12, 12, 3), *layers, L.Dense(4, "softmax"))
    return classifier(model, rng.uniform(0, 255, (128, 12, 12, 3)), rng)


def recurrent(rng):
    kind = [L.LSTM, L.GRU, L.SimpleRNN][rng.integers(3)]
    model = stack((8, 3), L.Masking(), BatchNorm(), kind(8), BatchNorm(), L.Dense(4, "softmax"))
    return classifier(model, rng.normal(2, 3, (128, 8, 3)), rng)


def attention(rng):
    tokens = keras.Input((6,), dtype="int32")
    x = L.Embedding(50, 8, mask_zero=True)(tokens)
    # On raw, barely trained embeddings attention is uniform, and its keys change no output.
    x = L.LayerNormalization()(x)
    x = x + L.MultiHeadAttention(2, 4)(x, x)
    scores = L.Dense(4, "softmax")(BatchNorm()(L.GlobalAveragePooling1D()(x)))
    return classifier(keras.Model(tokens, scores), rng.integers(1, 50, (128, 6)), rng)


def unlike_units(rng):
    units = 10.0 ** rng.integers(-2, 5, 6)
    x = rng.normal(3, 1, (512, 6)) * units
    layers = [BatchNorm(), L.Dense(16, "tanh"), L.Dense(3), L.Rescaling(units[:3].tolist())]
    return stack((6,), *layers), x, x[:, :3], "mae"


def image_to_image(rng):
    x = rng.random((64, 8, 8, 3))
    layers = [*blocks(1, lambda: L.Conv2D(8, 3, 2, "same")), L.Conv2DTranspose(3, 2, 2)]
    return stack((8, 8, 3), *layers, L.Activation("sigmoid")), x, x, "mse"


KINDS = [rare_classes, deep, convolutional, recurrent, attention, unlike_units, image_to_image]
# A tenth of the models compute in each half type.
HALF = [(convolutional, "mixed_bfloat16"), (convolutional, "mixed_float16")]
RECIPES = [*((kind, "float32") for kind in (*KINDS, rare_classes)), *HALF]


def briefly_trained(seed):
    keras.utils.set_random_seed(seed)
    rng, (make, policy) = np.random.default_rng(seed), RECIPES[seed % len(RECIPES)]
    if policy != "float32":
        make = [convolutional, rare_classes, recurrent, image_to_image][seed // len(RECIPES) % 4]
    keras.config.set_dtype_policy(policy)
    model, x, y, loss = make(rng)
    # Tracing a deep model's training step would take longer than these few steps do.
    model.compile(keras.optimizers.Adam(0.01), loss, run_eagerly=make is deep)
    model.fit(x, y.astype("float32"), batch_size=len(x) // 4, verbose=0)
    return model, x, rng


@pytest.mark.parametrize(
    "seed", [0, 2, 8, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(10, 510))]
)
def test_trained_models_pass_and_a_layer_one_percent_off_does_not(seed, tmp_path):
    model, x, rng = briefly_trained(seed)
    data = x if rng.random() < 0.5 else None
    export(model, tmp_path, data=data)
    if keras.config.dtype_policy().name == "float32":
        kernels = [weight for weight in model.weights if weight.name in ("kernel", "embeddings")]
        kernel = kernels[rng.integers(len(kernels))]
        kernel.assign(kernel * 1.01)
        with pytest.raises(CheckFailed, match="is off by"):
            verify(model, tmp_path / rng.choice(["model.onnx", "saved_model"]), data=data)


class RareAlarm(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense = L.Dense(1, bias_initializer=keras.initializers.Constant(-14))

    def call(self, x):
        return tf.sigmoid(self.dense(x))


def image(head):
    def connect(x):
        return head(L.Conv2D(3, 1, activation="sigmoid")(L.ReLU()(BatchNorm()(L.Conv2D(8, 3)(x)))))

    return graph((64, 64, 3), connect)


def long_sum():
    return L.Conv2D(8, 1, activation="relu"), L.GlobalAveragePooling2D(), L.Dense(3)


def very_deep(x):
    return lifelike(stack((16,), *blocks(50, lambda: L.Dense(16)), L.Dense(2)), x)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda x: [model := RareAlarm(), model(x)][0], (4,)),
        (lambda _: image(lambda y: ops.cast(y * 255, "uint8")), (64, 64, 3)),
        (lambda _: image(lambda y: ops.round(y * 1000)), (64, 64, 3)),
        (lambda _: image(lambda y: ops.argmax(y, -1)), (64, 64, 3)),
        (lambda _: chain((400, 400, 1), *long_sum()), (400, 400, 1)),
        pytest.param(very_deep, (16,), marks=pytest.mark.thorough),
    ],
    ids=["tiny probabilities", "bytes", "rounded", "classes", "a long sum", "deep"],
)
def test_what_rounding_explains_passes_and_no_more(make, shape, tmp_path, rng):
    x = rng.normal(size=(64 if len(shape) == 1 else 4, *shape)).astype("float32")
    model = make(x)
    report = export(model, tmp_path, data=x)
    assert all(file.error <= file.tolerance == 1e-4 for file in report.files)
    model.weights[0].assign(model.weights[0] * 1.01)
    with pytest.raises(CheckFailed):
        verify(model, tmp_path / "model.onnx", data=x)


def test_an_integer_that_no_rounding_moves_must_be_exact(tmp_path):
    export(graph((4,), lambda x: ops.cast(ops.tanh(x) * 100, "int32") + 1), tmp_path)
    with pytest.raises(CheckFailed, match="where the model gives"):
        verify(graph((4,), lambda x: ops.cast(ops.tanh(x) * 100, "int32")), tmp_path)


def test_a_class_name_may_flip_only_at_a_tie(tmp_path):
    def named(bias):
        keras.utils.set_random_seed(0)
        scores = L.Dense(2, bias_initializer=keras.initializers.Constant([bias, 0]))
        names = L.StringLookup(vocabulary=["no", "yes"], invert=True, num_oov_indices=0)
        x = keras.Input((4,))
        return keras.Model(x, names(ops.argmax(scores(x), 1)))

    export(named(0), tmp_path)
    with pytest.raises(CheckFailed, match="is '(no|yes)' where the model gives"):
        verify(named(1), tmp_path)


def test_a_tolerance_of_zero_excuses_nothing(tmp_path):
    with pytest.raises(CheckFailed):
        export(chain((40,), L.Dense(40), BatchNorm()), tmp_path, tolerance=0)


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["mixed_bfloat16", "mixed_float16"])
@pytest.mark.parametrize("name", ["MobileNet", "MobileNetV2"])
def test_half_precision_mobilenets(name, policy, tmp_path, rng):
    keras.config.set_dtype_policy(policy)
    model = getattr(keras.applications, name)(weights=None, input_shape=(64, 64, 3), classes=10)
    assert export(lifelike(model, rng.uniform(-1, 1, (16, 96, 96, 3))), tmp_path).ok


def test_tensorflow_still_shows_its_ops_and_lets_us_replace_their_results():
    """The check relies on tensorflow.python.framework.op_callbacks, which is private."""
    seen = []
    with watched.watching(lambda kind, *_: seen.append(kind), eager=True):
        tf.tanh(tf.constant(1.0))
    assert seen == ["Tanh"]

    @tf.function
    def doubled(x):
        with watched.watching(lambda _, __, results: [results[0] * 2], eager=False):
            return tf.negative(x)

    assert doubled(tf.constant(1.0)) == -2
