"""Each rule folds, and each refusal has its reason. Axes have equal sizes to expose mix-ups."""

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

from keras_bn import BatchNorm, fold
from keras_bn.graph.structure import batch_norms
from tests.support import assert_same_outputs, graph, sample

VECTOR, SEQUENCE, IMAGE, VOLUME = (4,), (4, 4), (4, 4, 4), (4, 4, 4, 4)
SHAPES = {1: SEQUENCE, 2: IMAGE, 3: VOLUME}


def bn(x, **options):
    return BatchNorm(name="bn", **options)(x)


def positive(x, **options):
    return BatchNorm(name="positive", **options)(x)


def dense(x, **options):
    return L.Dense(4, **options)(x)


def tanh(x):
    return L.Activation("tanh", name="tanh")(x)


def constant(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


def assert_folds(model, direction, tolerance=1e-5):
    before = model.get_weights()
    result = fold(model)
    assert {outcome.direction for outcome in result.report.batch_norms} == {direction}
    assert not batch_norms(result.model)
    assert_same_outputs(model(sample(model)), result.model(sample(model)), tolerance)
    np.testing.assert_equal(model.get_weights(), before)


def convolutions():
    for rank in (1, 2, 3):
        for form in ("channels_last", "channels_first"):
            kinds = [("Conv{}D", (4, 2), {"groups": g}) for g in (1, 2)]
            kinds += [("DepthwiseConv{}D", (2,), {"depth_multiplier": 2})] * (rank < 3)
            kinds += [("SeparableConv{}D", (4, 2), {"depth_multiplier": 2})] * (rank < 3)
            for name, args, options in [*kinds, ("Conv{}DTranspose", (4, 2), {})]:
                options = options | {"data_format": form, "use_bias": rank == 2}
                yield pytest.param(
                    name.format(rank), rank, args, options, id=f"{name.format(rank)}{options}"
                )


@pytest.mark.parametrize(("name", "rank", "args", "options"), list(convolutions()))
def test_convolutions(name, rank, args, options):
    axis = 1 if options["data_format"] == "channels_first" else -1

    def conv(x):
        return getattr(L, name)(*args, **options)(x)

    model = graph(SHAPES[rank], lambda x: bn(conv(x), axis=axis))
    try:
        model(sample(model))
    except Exception as error:
        if "Backprop" not in str(error):
            raise
        pytest.skip("without oneDNN, TensorFlow cannot transpose channels first on a CPU")
    assert_folds(model, "backward")
    if "Transpose" not in name:
        assert_folds(graph(SHAPES[rank], lambda x: conv(bn(x, axis=axis))), "forward")


# name: (input shape, what lies between the BN and the Dense). The BN is on the last axis.
PASSES = {
    "nothing": (VECTOR, lambda x: x),
    "identities": (VECTOR, lambda x: L.Identity()(L.Activation("linear")(ops.copy(x)))),
    "dropout": (IMAGE, lambda x: L.SpatialDropout2D(0.5)(L.Dropout(0.5)(L.AlphaDropout(0.5)(x)))),
    "noise": (VECTOR, lambda x: L.GaussianNoise(1)(L.GaussianDropout(0.5)(x))),
    "average pool 1D": (SEQUENCE, L.AveragePooling1D(2)),
    "average pool, same": (IMAGE, L.AveragePooling2D(3, 1, "same")),
    "average pool 3D": (VOLUME, L.AveragePooling3D(2)),
    "ops.average_pool": (IMAGE, lambda x: ops.average_pool(x, 2, 2)),
    "global pool": (VOLUME, L.GlobalAveragePooling3D()),
    "global pool, keepdims": (IMAGE, L.GlobalAveragePooling2D(keepdims=True)),
    "ops.mean": (IMAGE, lambda x: ops.mean(x, (1, -2))),
    "cropping": (IMAGE, L.Cropping2D(1)),
    "upsampling": (IMAGE, L.UpSampling2D(interpolation="bilinear")),
    "upsampling 1D": (SEQUENCE, L.UpSampling1D()),
    "ops.repeat": (SEQUENCE, lambda x: ops.repeat(x, 2, 1)),
    "ops.image.resize": (IMAGE, lambda x: ops.image.resize(x, (5, 5))),
    "repeat vector": (VECTOR, L.RepeatVector(4)),
    "reshape": (IMAGE, L.Reshape((16, 4))),
    "reshape, free size": ((None, None, 4), L.Reshape((-1, 4))),
    "ops.reshape": (IMAGE, lambda x: ops.reshape(x, (-1, 4))),
    "permute": (IMAGE, lambda x: L.Permute((3, 1, 2))(L.Permute((2, 3, 1))(x))),
    "ops moves": (IMAGE, lambda x: ops.moveaxis(ops.swapaxes(x, 1, 3), 1, -1)),
    "ops.transpose": (IMAGE, lambda x: ops.transpose(x, (0, 2, 1, 3))),
    "expand and squeeze": (SEQUENCE, lambda x: ops.squeeze(ops.expand_dims(x, -1), -1)),
    "slices": (IMAGE, lambda x: x[:, 1, None, ::2][..., 1:3]),
    "constants": (VECTOR, lambda x: -(3 - x * constant(4)) / 2 + 1),
    "rescaling": (VECTOR, L.Rescaling(0.5, 2)),
    "with itself": (SEQUENCE, lambda x: L.Concatenate(1)([x, L.Dropout(0.1)(x)])),
    "time distributed": (VOLUME, L.TimeDistributed(L.AveragePooling2D(2))),
}
ORDERED = {
    "max pool": (IMAGE, L.MaxPooling2D(3, 2, "same")),
    "global max pool": (SEQUENCE, L.GlobalMaxPooling1D()),
    "ops.max_pool": (VOLUME, lambda x: ops.max_pool(x, 2, 2)),
    "ops.max and min": (IMAGE, lambda x: ops.min(ops.max(x, 1), 1)),
}


@pytest.mark.parametrize("name", [*PASSES, *ORDERED])
def test_passes_both_ways(name):
    shape, between = (PASSES | ORDERED)[name]
    norm = bn if name in PASSES else positive
    assert_folds(graph(shape, lambda x: norm(between(dense(x)))), "backward")
    assert_folds(graph(shape, lambda x: dense(between(norm(x)))), "forward")


BACKWARD = {
    "no center, no scale": (VECTOR, lambda x: bn(dense(x), center=False, scale=False)),
    "renorm": (VECTOR, lambda x: bn(dense(x, use_bias=False), renorm=True)),
    "two BNs": (VECTOR, lambda x: positive(bn(dense(x)))),
    "einsum": (SEQUENCE, lambda x: bn(L.EinsumDense("abc,cde->abde", (4, 4, 4))(x), axis=2)),
    "einsum, ellipsis": (IMAGE, lambda x: bn(L.EinsumDense("...a,ab->...b", 4, bias_axes="b")(x))),
    "einsum, bias over time": (
        SEQUENCE,
        lambda x: bn(L.EinsumDense("abc,cd->abd", (4, 4), bias_axes="bd")(x)),
    ),
    "embedding": (VECTOR, lambda x: bn(L.Embedding(9, 4)(ops.cast(ops.abs(x), "int32")))),
    "add": (VECTOR, lambda x: bn(L.Add()([dense(x), dense(x), dense(x)]))),
    "subtract": (VECTOR, lambda x: bn(L.Subtract()([dense(x), dense(x) - dense(x)]))),
    "average": (VECTOR, lambda x: bn(L.Average()([dense(x), dense(x) + dense(x)]))),
    "concatenate": (VECTOR, lambda x: bn(ops.concatenate([dense(x), L.Dense(1)(x)], -1))),
    "reshape splits channels": (VECTOR, lambda x: bn(L.Reshape((4, 4))(L.Dense(16)(x)), axis=1)),
    "ops.matmul": (VECTOR, lambda x: bn(ops.matmul(x, constant(4, 4)))),
    "ops.conv": (IMAGE, lambda x: bn(ops.conv(x, constant(2, 2, 4, 4), padding="same"))),
    "ops.depthwise_conv": (IMAGE, lambda x: bn(ops.depthwise_conv(x, constant(2, 2, 4, 2)))),
    "ops.separable_conv": (
        IMAGE,
        lambda x: bn(ops.separable_conv(x, constant(2, 2, 4, 1), constant(1, 1, 4, 3))),
    ),
    "ops.conv_transpose": (IMAGE, lambda x: bn(ops.conv_transpose(x, constant(2, 2, 3, 4), 2))),
}
FORWARD = {
    "flatten": (IMAGE, lambda x: dense(L.Flatten()(bn(x, axis=2)))),
    "flatten, channels first": (IMAGE, lambda x: dense(L.Flatten("channels_first")(bn(x, axis=1)))),
    "concatenate": (VECTOR, lambda x: dense(L.Concatenate()([x, bn(x)]))),
    "two consumers": (VECTOR, lambda x: [dense(y := bn(x)), dense(y, use_bias=False)]),
    "sum with one scale": (VECTOR, lambda x: dense((y := bn(x)) + L.Dropout(0.1)(y) * 2)),
    "one BN on two branches": (VECTOR, lambda x: dense((b := BatchNorm())(x) - b(tanh(x)))),
    "einsum": (IMAGE, lambda x: L.EinsumDense("abcd,cde->abe", (4, 4))(bn(x, axis=2))),
    "same padding that adds none": (IMAGE, lambda x: L.Conv2D(4, 2, 2, "same")(bn(x))),
    "dilated": (IMAGE, lambda x: L.Conv2D(4, 2, dilation_rate=2, activation="relu")(bn(x))),
    "integer input": (IMAGE, lambda x: L.Conv2D(4, 2)(bn(ops.cast(x * 3, "int32")))),
    "LSTM": (SEQUENCE, lambda x: L.LSTM(4, return_state=True)(bn(x))),
    "GRU": (SEQUENCE, lambda x: L.GRU(4, use_bias=False)(bn(x), initial_state=x[:, 0])),
    "GRU, reset before": (SEQUENCE, lambda x: L.GRU(4, reset_after=False)(bn(x))),
    "SimpleRNN": (SEQUENCE, lambda x: L.SimpleRNN(4)(bn(x))),
    "bidirectional": (SEQUENCE, lambda x: L.Bidirectional(L.LSTM(4, use_bias=False))(bn(x))),
    "self-attention": (
        SEQUENCE,
        lambda x: L.MultiHeadAttention(4, 4, use_gate=True)(y := bn(x), y),
    ),
    "attention by keyword": (
        SEQUENCE,
        lambda x: L.MultiHeadAttention(2, 4, use_bias=False)(value=bn(x), query=x, key=x),
    ),
    "grouped attention": (SEQUENCE, lambda x: L.GroupQueryAttention(4, 4, 2)(x, bn(x))),
}


@pytest.mark.parametrize("name", BACKWARD)
def test_backward(name):
    assert_folds(graph(*BACKWARD[name]), "backward")


@pytest.mark.parametrize("name", FORWARD)
def test_forward(name):
    assert_folds(graph(*FORWARD[name]), "forward")


class Squared(L.Dense):
    def call(self, inputs):
        return ops.square(super().call(inputs))


def at(kind, *args, **options):
    return kind(*args, name="here", **options)


# (reason, direction, input shape, model); the layer named "here" gets the blame.
REFUSALS = [
    ("activation", "backward", VECTOR, lambda x: bn(at(L.Dense, 4, "relu")(x))),
    ("activation", "forward", VECTOR, lambda x: dense(at(L.ReLU)(bn(x)))),
    ("zero_padding", "forward", IMAGE, lambda x: at(L.Conv2D, 4, 3, padding="same")(bn(x))),
    ("zero_padding", "forward", (None, 4), lambda x: at(L.Conv1D, 4, 2, 2, "same")(bn(x))),
    ("zero_padding", "forward", SEQUENCE, lambda x: at(L.Conv1D, 4, 2, 2, "causal")(bn(x))),
    ("zero_padding", "forward", IMAGE, lambda x: at(L.DepthwiseConv2D, 2, 1, "same")(bn(x))),
    ("zero_padding", "forward", IMAGE, lambda x: at(L.Conv2DTranspose, 4, 3)(bn(x))),
    ("zero_padding", "forward", IMAGE, lambda x: dense(at(L.ZeroPadding2D)(bn(x)))),
    ("zero_padding", "backward", IMAGE, lambda x: bn(at(L.ZeroPadding2D)(dense(x)))),
    ("negative_scale", "forward", IMAGE, lambda x: dense(at(L.MaxPooling2D)(bn(x)))),
    ("negative_scale", "backward", IMAGE, lambda x: bn(at(L.GlobalMaxPooling2D)(dense(x)))),
    ("wrong_axis", "backward", IMAGE, lambda x: bn(at(L.Conv2D, 4, 1)(x), axis=1)),
    ("wrong_axis", "backward", IMAGE, lambda x: bn(L.Flatten()(at(L.Dense, 4)(x)))),
    ("wrong_axis", "forward", SEQUENCE, lambda x: at(L.Dense, 4)(L.Permute((2, 1))(bn(x)))),
    ("wrong_axis", "forward", IMAGE, lambda x: dense(at(L.AveragePooling2D, 2)(bn(x, axis=1)))),
    ("wrong_axis", "forward", SEQUENCE, lambda x: at(L.Dense, 4)(L.Concatenate(1)([x, bn(x)]))),
    ("wrong_axis", "backward", VECTOR, lambda x: bn(at(L.Add)([dense(x), L.Dense(1)(x)]))),
    ("wrong_axis", "forward", SEQUENCE, lambda x: at(L.EinsumDense, "abc,cd->ad", 4)(bn(x))),
    ("shared_output", "backward", VECTOR, lambda x: [y := at(L.Dense, 4)(x), bn(y)]),
    ("unequal_scales", "forward", VECTOR, lambda x: dense(at(L.Add)([x, bn(x)]))),
    ("no_rule", "backward", VECTOR, lambda x: bn(at(Squared, 4)(x))),
    ("no_rule", "forward", VECTOR, lambda x: dense(at(L.Multiply)([x, bn(x)]))),
    ("no_rule", "forward", SEQUENCE, lambda x: at(L.GRU, 4)(x, initial_state=bn(x[:, 0]))),
    ("no_rule", "backward", SEQUENCE, lambda x: bn(at(L.LSTM, 4)(x))),
    ("training_mode", "both", VECTOR, lambda x: at(BatchNorm)(dense(x), training=True)),
    (
        "training_mode",
        "backward",
        VECTOR,
        lambda x: BatchNorm()(at(L.Dropout, 0)(dense(x), training=True), training=False),
    ),
    ("lora", "backward", VECTOR, lambda x: bn(at(L.Dense, 4, lora_rank=2)(x))),
    (
        "mask",
        "both",
        SEQUENCE,
        lambda x: at(L.GlobalAveragePooling1D)(BatchNorm()(dense(x), mask=x[..., 0] > -1)),
    ),
]


def assert_kept(model, reason, direction, layer="here"):
    result = fold(model)
    (outcome,) = result.report.kept
    (block,) = (block for block in outcome.blocks if block.direction == direction)
    assert (block.reason, block.layer) == (reason, layer)
    assert block.remedy in str(result.report)
    assert [type(b) for b in batch_norms(result.model).values()] == [L.BatchNormalization]
    assert_same_outputs(model(sample(model)), result.model(sample(model)))


@pytest.mark.parametrize(("reason", "direction", "shape", "connect"), REFUSALS)
def test_refusals(reason, direction, shape, connect):
    assert_kept(graph(shape, connect), reason, direction)


def test_the_ends_of_the_model():
    assert_kept(graph(VECTOR, bn), "model_input", "backward", "input")
    assert_kept(graph(VECTOR, bn), "model_output", "forward", "output")


def test_quantized_layer():
    model = graph(VECTOR, lambda x: bn(at(L.Dense, 4)(x)))
    model.get_layer("here").quantize("int8")
    assert_kept(model, "quantized", "backward")


@pytest.mark.parametrize(("gamma", "variance"), [(1e4, 0), (1, 1e12)])
def test_weights_beyond_the_range_of_float16(gamma, variance):
    keras.config.set_dtype_policy("mixed_float16")
    model = graph(VECTOR, lambda x: bn(at(L.Dense, 4)(x * 1e-3)))
    model.get_layer("here").bias.assign(np.zeros(4))
    model.get_layer("bn").set_weights([np.full(4, v) for v in (gamma, 0, 0, variance)])
    assert_kept(model, "overflow", "backward")


def test_a_mean_far_above_the_spread():
    model = graph(VECTOR, lambda x: dense(bn(x)))
    model.get_layer("bn").moving_mean.assign(np.full(4, 1e5))
    assert_kept(model, "cancellation", "forward", "bn")


def test_a_scale_alone_passes_zero_padding():
    model = graph(
        IMAGE, lambda x: L.Conv2D(4, 3, 1, "same")(L.ZeroPadding2D()(bn(x, center=False)))
    )
    model.get_layer("bn").moving_mean.assign(np.zeros(4))
    assert_folds(model, "forward")
