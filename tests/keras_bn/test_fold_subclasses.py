"""Subclassed models and custom blocks, written as tutorials write them."""

import random

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

from keras_bn import InputError, fold
from keras_bn.graph import batch_norms, is_standard, walk
from tests.support import assert_same_outputs, chain, graph, randomised, tensorflow_only

if keras.config.backend() == "tensorflow":
    import tensorflow as tf


def images(batch=3, size=6):
    return np.random.default_rng(0).normal(size=(batch, size, size, 4)).astype("float32")


def custom(base, forward, **parts):
    """A layer or model whose `call` is `forward`. No config could make it again."""

    class Custom(base):
        def __init__(self, forward):
            super().__init__(name="net")
            self.conv, self.bn = L.Conv2D(4, 1, use_bias=False), L.BatchNormalization(name="bn")
            for name, part in parts.items():
                setattr(self, name, part)

        def call(self, x, training=False):
            return forward(self, x)

    return Custom(forward)


def net(forward, x=None, **parts):
    model = custom(keras.Model, forward, **parts)
    model(images() if x is None else x)
    return randomised(model)


def pair(self, x):
    return self.bn(self.conv(x))


def assert_exact(model, result, *inputs):
    for x in inputs or (images(), images(1, 8)):
        assert_same_outputs(model(x), result.model(x))


def reloaded(model, tmp_path):
    model.save(tmp_path / "folded.keras")
    return keras.saving.load_model(tmp_path / "folded.keras")


class Residual(keras.Model):
    def __init__(self, filters):
        super().__init__(name="")
        self.convs = [L.Conv2D(filters, size, padding="same") for size in (1, 3)]
        self.norms = {key: L.BatchNormalization() for key in "ab"}
        self.shortcut = keras.Sequential([L.Conv2D(filters, 1), L.BatchNormalization()])

    def call(self, inputs, training=False, mask=None):
        x = inputs
        for conv, norm in zip(self.convs, self.norms.values(), strict=True):
            x = norm(conv(ops.relu(x)), training=training)
        if x.shape[-1] != inputs.shape[-1]:
            inputs = self.shortcut(inputs, training=training)
        self.last = x
        x += inputs
        return ops.relu(x)


@pytest.mark.parametrize("whole", [False, True])
def test_a_tutorial_network_becomes_standard_layers(whole, tmp_path):
    blocks = [Residual(6), L.GlobalAveragePooling2D()]
    if whole:
        model = net(lambda s, x: {"y": s.blocks[1](s.blocks[0](pair(s, x)))}, blocks=blocks)
    else:
        model = chain((None, None, 4), *blocks)
    before, attributes = model.get_weights(), dict(vars(blocks[0]))
    result = fold(model)
    assert all(value is vars(blocks[0])[name] for name, value in attributes.items())
    assert (len(result.report.folded), result.report.kept) == (3 + whole, ())
    assert all(is_standard(layer) for _, layer in walk(result.model))
    assert not batch_norms(result.model)
    assert_exact(model, result)
    assert_same_outputs(model(images()), reloaded(result.model, tmp_path)(images()))
    np.testing.assert_equal(model.get_weights(), before)


def test_sizes_that_the_weights_need_stay_fixed():
    model = net(
        lambda s, x: s.head(s.bn(s.flat(ops.relu(s.conv(x))))), flat=L.Flatten(), head=L.Dense(2)
    )
    result = fold(model)
    assert (result.model.input_shape, result.report.kept) == ((None, 6, 6, 4), ())
    assert_exact(model, result, images(5))


def test_a_sequential_model_takes_batches_that_it_was_not_built_on():
    model = keras.Sequential([custom(keras.Layer, lambda s, x: pair(s, x) / ops.shape(x)[-1])])
    model(images())
    assert_exact(randomised(model), fold(model), images(5))


@pytest.mark.parametrize("policy", ["float32", "mixed_float16"])
def test_token_inputs_stay_integers_and_keep_their_mask(policy):
    keras.config.set_dtype_policy(policy)
    ids = np.array([[4099, 2, 0, 0], [1, 4097, 3, 0]])
    parts = {"table": L.Embedding(4100, 4, "he_normal", mask_zero=True), "rnn": L.GRU(3)}
    model = net(lambda s, x: s.rnn(s.bn(s.table(x))), ids, **parts)
    result = fold(model)
    assert (result.model.input_shape, result.report.kept) == ((None, None), ())
    assert_same_outputs(model(ids), result.model(ids), 1e-5 if policy == "float32" else 5e-3)


def test_several_inputs():
    x = {"image": images(), "gain": images()[:, 0, 0]}
    model = net(lambda s, x: (pair(s, x["image"]) * x["gain"][:, None, None], -x["gain"]), x)
    result = fold(model)
    assert not result.report.kept
    assert_exact(model, result, x)


def test_weights_that_call_reads_keep_the_values_of_the_source():
    model = net(lambda s, x: ops.matmul(pair(s, x), s.conv.kernel[0, 0]) * s.bn.gamma)
    result = fold(model)
    assert not result.report.kept
    assert_exact(model, result)


def test_a_result_that_is_dropped_is_no_second_reader():
    model = net(lambda s, x: [s.bn(y := s.conv(x)), ops.relu(y)][0])
    assert not fold(model).report.kept


def second_reader(self, x):
    y = self.conv(x)
    return ops.relu(self.bn(y)) + y


def either(test):
    """A `call` that has a second reader only where `test(self, x)` holds."""

    def forward(self, x):
        y = self.conv(x)
        return self.bn(y) + y if test(self, x) else self.bn(y)

    return forward


def counted(self, x):
    self.count += 1
    return self.count > 100


def noisy(self, x):
    return pair(self, x) + 0 * keras.random.normal((4,), seed=self.seed)


KEPT = {
    "second reader": (second_reader, "shared_output"),
    "size": (either(lambda s, x: x.shape[1] == 8), "branch"),
    "size, if known": (either(lambda s, x: (x.shape[1] or 6) != 6), "branch"),
    "batch size": (either(lambda s, x: x.shape[0] == 1), "branch"),
    "chance": (either(lambda s, x: random.random() > 1), "branch"),
    "counter": (either(counted), "branch"),
    "noise": (noisy, "opaque"),
}


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("name", KEPT)
def test_what_one_trace_does_not_show_keeps_the_bn(name, whole):
    forward, reason = KEPT[name]
    parts = {"count": 0, "seed": keras.random.SeedGenerator(0)}
    if whole:
        model = net(forward, **parts)
    else:
        model = graph((None, None, 4), custom(keras.Layer, forward, **parts))
    result = fold(model)
    assert result.report.kept[0].blocks[0].reason == reason
    assert not result.report.shared_layers
    assert not {id(w) for w in model.weights} & {id(w) for w in result.model.weights}
    assert_exact(model, result)


@pytest.mark.filterwarnings("ignore:.*unbuilt state")
def test_a_branch_on_the_data_keeps_the_bn():
    model = net(either(lambda s, x: ops.mean(x) > 1))
    # Where Keras could not trace it either, it has recorded no shape.
    reason = "branch" if model.get_build_config() else "unknown_inputs"
    assert fold(model).report.kept[0].blocks[0].reason == reason
    result = fold(model, keras.Input((6, 6, 4)))
    assert [str(outcome) for outcome in result.report.kept] == ["kept: branch at net"]
    assert type(result.model) is type(model)
    assert_exact(model, result, images(), images() + 5)


def test_given_inputs_settle_a_branch_on_their_size():
    model = net(either(lambda s, x: x.shape[1] == 8))
    result = fold(model, keras.Input((5, 5, 4)))
    assert not result.report.kept
    assert_exact(model, result, images(2, 5))
    with pytest.raises(InputError, match="must be a keras.Input"):
        fold(model, (5, 5, 4))


def test_a_block_at_the_end_keeps_the_nesting_of_its_output():
    model = chain((6, 6, 4), custom(keras.Layer, lambda s, x: {"y": pair(s, x)}))
    assert list(fold(model).model(images())) == ["y"]


def test_a_list_of_one_output_stays_a_list():
    model = net(lambda self, x: [pair(self, x)])
    assert isinstance(fold(model).model(images()), list)


def test_an_option_of_call_keeps_the_bn():
    class Features(Residual):
        def call(self, inputs, features=False):
            return self.convs[0](inputs) if features else super().call(inputs)

    model = Features(6)
    model(images())
    result = fold(randomised(model))
    assert len(result.report.kept) == 3
    assert_same_outputs(model(images(), features=True), result.model(images(), features=True))
    assert not fold(model, keras.Input((6, 6, 4))).report.kept


def test_one_closed_block_leaves_the_rest_to_fold():
    inner = custom(keras.Layer, KEPT["batch size"][0])
    model = net(lambda s, x: s.inner(pair(s, x)), inner=inner)
    result = fold(model)
    assert [(o.name, o.folded) for o in result.report.batch_norms] == [
        ("bn", True),
        ("net/bn", False),
    ]
    assert_exact(model, result)


@pytest.mark.filterwarnings("ignore:.*mask")
@pytest.mark.parametrize("use", ["implicit", "explicit", "hands on"])
def test_a_block_that_handles_its_mask_stays_closed(use):
    class Steps(keras.Layer):
        def __init__(self):
            super().__init__()
            self.dense, self.bn, self.mean = L.Dense(4), L.BatchNormalization(), L.GRU(4)
            self.supports_masking = use == "hands on"

        def call(self, x, mask=None):
            y = self.bn(self.dense(x))
            last = self.mean(ops.tanh(y), mask=mask) if use == "explicit" else self.mean(y)
            return y + last[:, None]

    model, x = chain((6, 4), L.Masking(), Steps(), L.GlobalAveragePooling1D()), images()[:, 0]
    x[:, 3:] = 0
    result = fold(model)
    assert [o.blocks[0].reason for o in result.report.kept] == ["mask"] * (use != "implicit")
    assert_exact(model, result, x)


def test_a_bn_that_is_run_past_keras_is_still_reported():
    block = custom(keras.Layer, lambda s, x: s.bn.call(s.conv(x)))
    block.bn.build((None, None, None, 4))
    model = graph((None, None, 4), block)
    result = fold(model)
    assert [str(outcome) for outcome in result.report.batch_norms] == ["kept: opaque at net"]
    assert_exact(model, result)


def test_a_subclass_of_the_bn_is_not_looked_into():
    class Frozen(L.BatchNormalization):
        def call(self, inputs, training=None, mask=None):
            return super().call(inputs, training=False)

    model = net(lambda s, x: s.frozen(pair(s, x)), frozen=Frozen(name="frozen"))
    result = fold(model)
    assert [str(outcome) for outcome in result.report.kept] == ["kept: opaque at frozen"]
    assert_exact(model, result)


class Scale(keras.Layer):
    def __init__(self, width):
        super().__init__()
        self.kernel = self.add_weight(shape=(4, width), initializer="uniform")

    def call(self, x):
        return tf.einsum("...c,cd->...d", x, self.kernel)


def squeeze_and_excite(self, x):
    y = pair(self, x)
    gate = tf.sigmoid(tf.reduce_mean(y, [1, 2]))
    return tf.nn.gelu(y * tf.reshape(gate, [tf.shape(x)[0], 1, 1, -1]))


def flattened(self, x):
    batch, height, width, _ = x.shape
    return tf.reshape(pair(self, x), [batch, height * width, 4])


TENSORFLOW = {
    "activations": lambda s, x: tf.nn.leaky_relu(tf.nn.swish(tf.nn.relu6(pair(s, x))), 0.3),
    "through ops": lambda s, x: s.bn(tf.nn.avg_pool(s.conv(x)[:, 1:, ::2] * 2, 2, 1, "SAME")),
    "concat": lambda s, x: s.conv(tf.concat([s.bn(tf.tanh(x)), tf.identity(x)], -1)),
    "layouts": lambda s, x: s.bn(tf.squeeze(tf.transpose(s.conv(x), [0, 2, 1, 3])[:, None], 1)),
    "split and pad": lambda s, x: tf.pad(tf.split(pair(s, x), 2, -1)[1], [[0, 1]] * 4),
    "resize": lambda s, x: tf.image.resize(pair(s, x), tf.shape(x)[1:3] * 2),
    "shape of the BN's input": lambda s, x: tf.reshape(s.bn(y := s.conv(x)), tf.shape(y)),
    "classes": lambda s, x: tf.argmax(pair(s, x), -1),
    "dynamic batch": squeeze_and_excite,
    "free sizes as numbers": flattened,
    "tf.function": lambda s, x: tf.function(lambda x: pair(s, x) + 1)(x),
    "layer without a config": lambda s, x: s.scale(pair(s, x)),
    "Lambda": lambda s, x: s.square(pair(s, x)),
}


@tensorflow_only
@pytest.mark.parametrize("name", TENSORFLOW)
def test_tensorflow_ops_fold_and_reload(name, tmp_path):
    model = net(TENSORFLOW[name], scale=Scale(20), square=L.Lambda(lambda x: tf.square(x)))
    result = fold(model)
    assert (len(result.report.folded), result.report.kept) == (1, ())
    assert_exact(model, result)
    again = reloaded(result.model, tmp_path)
    assert_same_outputs(model(images()), again.predict(images(), verbose=0))


@tensorflow_only
def test_a_dtype_that_matters_is_not_guessed():
    x = np.random.default_rng(0).integers(0, 256, (3, 6, 6, 4), "uint8")
    model = net(lambda s, x: pair(s, tf.image.convert_image_dtype(x, tf.float32)), x)
    assert fold(model).report.kept[0].blocks[0].reason == "unknown_inputs"
    result = fold(model, tf.TensorSpec((None, 6, 6, 4), tf.uint8))
    assert not result.report.kept
    assert_exact(model, result, x)


@tensorflow_only
def test_the_older_way_to_read_a_size_is_seen_too():
    model = net(either(lambda s, x: x.get_shape().as_list()[1] == 8))
    assert fold(model).report.kept[0].blocks[0].reason == "branch"


@tensorflow_only
def test_layers_inside_a_tensorflow_branch_stay():
    def forward(self, x):
        y = self.conv(x)
        return tf.cond(tf.reduce_mean(x) > 1, lambda: y, lambda: self.bn(y))

    assert fold(net(forward)).report.kept[0].blocks[0].reason == "branch"


@tensorflow_only
@pytest.mark.parametrize("op", ["RandomUniform", "DebugIdentity"])
def test_a_stored_op_may_only_compute(op):
    from keras_bn.graph.tracing.tensorflow_op import TensorFlowOp

    attributes = {"T": {"type": "DT_INT32"}}
    if op == "RandomUniform":
        attributes["dtype"] = {"type": "DT_FLOAT"}
    else:
        attributes["tensor_name"] = {"s": "YS9i"}  # "a/b"
    results = [{"shape": [None], "dtype": "float32"}]
    layer = TensorFlowOp(
        {"node": {"op": op, "attr": attributes}, "operands": [None], "results": results}
    )
    with pytest.raises(ValueError, match="does more than compute"):
        layer(tf.constant([2]))
