"""Random graphs in which every axis has size 4, so that a wrong axis keeps the right shape."""

import functools
import random

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

from keras_bn import BatchNorm, fold
from keras_bn.folding import Folding
from keras_bn.graph.structure import is_operation, replay
from keras_bn.rewrites import REWRITES
from tests.support import assert_same_outputs, randomised, sample

pytestmark = pytest.mark.filterwarnings("ignore:.*mask")


def branches(pick, x, other):
    """A sum of convolutions, BNs and plain tensors, which may or may not fit one kernel."""
    stride = pick([1, 1, 2])

    def conv():
        size, options = pick([1, 2, 3, 3, (1, 3)]), {"padding": "same", "strides": stride}
        options["dilation_rate"] = pick([1, 1, 2]) if stride == 1 else 1
        kinds = [
            lambda: L.Conv2D(4, size, groups=pick([1, 1, 2]), **options)(x),
            lambda: L.DepthwiseConv2D(size, **options)(x),
            lambda: L.Conv2D(4, 3, stride, use_bias=False)(L.ZeroPadding2D()(x)),
        ]
        return pick([BatchNorm(), L.Identity(), lambda y: y])(pick(kinds)())

    terms = [conv() for _ in range(pick([2, 3]))]
    if stride == 1:
        terms.insert(pick([0, 2]), pick([BatchNorm(axis=pick([-1, -1, 1]))(x), x, other]))
    total = pick([L.Add(), lambda parts: functools.reduce(ops.add, parts)])(terms)
    return total if stride == 1 else L.UpSampling2D()(total)


def grow(pick, x, others, shared):
    """One more step on a tensor of shape (batch, 4, 4, 4)."""
    other, axis = pick(others), pick([1, 2, 3])
    form = pick(["channels_last", "channels_last", "channels_first"])
    conv = {"use_bias": pick([True, False]), "activation": pick([None, None, "tanh"])}
    window = {"kernel_size": pick([1, 1, 3]), "padding": "same", **conv}
    up = L.UpSampling2D(data_format=form)
    steps = [
        lambda: L.Dense(4, **conv)(x),
        lambda: L.Conv2D(4, **window)(x),
        lambda: L.DepthwiseConv2D(data_format=form, **window)(x),
        lambda: L.SeparableConv2D(4, depth_multiplier=2, data_format=form, **window)(x),
        lambda: L.Conv2DTranspose(4, **window)(x),
        lambda: L.Conv2D(4, 3, **conv)(L.ZeroPadding2D()(x)),
        lambda: L.Conv2D(4, 2, 2, pick(["same", "valid"]))(L.UpSampling2D()(x)),
        lambda: L.EinsumDense(pick(["abcd,be->aecd", "abcd,cde->abce"]), (4, 4, 4))(x),
        lambda: pick(shared)(x),
        lambda: pick([L.ReLU(), L.Dropout(0.5), L.Activation("tanh"), L.Rescaling(-0.5, 1)])(x),
        lambda: up(pick([L.MaxPooling2D, L.AveragePooling2D])(2, data_format=form)(x)),
        lambda: L.Cropping2D(2, data_format=form)(up(x)),
        lambda: L.Permute(pick([(2, 3, 1), (3, 1, 2), (2, 1, 3), (1, 3, 2)]))(x),
        lambda: L.Reshape((4, 4, 4))(pick([L.Flatten(form), L.Reshape((2, 32))])(x)),
        lambda: pick([L.Add, L.Subtract, L.Average, L.Maximum])()([x, other]),
        lambda: x - ops.mean(other, axis, keepdims=True),
        lambda: ops.concatenate([x, other], axis)[(slice(None),) * axis + (slice(2, 6),)],
        lambda: L.Dense(4)(L.Concatenate()([other, x])),
        lambda: L.TimeDistributed(pick([L.Dense(4), BatchNorm(axis=pick([1, 2]))]))(x),
        lambda: keras.Sequential([L.BatchNormalization(), L.Dense(4, **conv)])(x),
        lambda: branches(pick, x, other),
        lambda: branches(pick, x, other),
    ]
    name = pick([None, f"positive{len(others)}"])
    norm = [lambda: BatchNorm(axis=pick([-1, -1, axis]), center=pick([True, False]), name=name)(x)]
    return pick(steps + norm * 10)()


def grow_sequence(pick, x, others, shared):
    """One more step on a padded tensor of shape (batch, 4, 4). Some steps drop its mask."""
    other = pick(others)
    steps = [
        lambda: L.Dense(4, pick([None, "tanh"]))(x),
        lambda: pick(shared)(x),
        lambda: L.Conv1D(4, pick([1, 3]), padding=pick(["same", "causal"]))(x),
        lambda: pick([L.LSTM, L.GRU, L.SimpleRNN])(4, return_sequences=True, unroll=True)(x),
        lambda: L.TimeDistributed(pick([L.Dense(4), BatchNorm(), BatchNorm()]))(x),
        lambda: L.Add()([x, L.MultiHeadAttention(2, 2)(y := BatchNorm()(x), y)]),
        lambda: pick([L.Add, L.Average, L.Multiply, L.Maximum])()([x, other]),
        lambda: L.Dense(4)(L.Concatenate()([other, x])),
        lambda: pick([L.ReLU(), L.Dropout(0.5), L.Rescaling(-0.5, 1), L.Masking()])(x),
        lambda: L.UpSampling1D()(pick([L.MaxPooling1D, L.AveragePooling1D])(2)(x)),
        lambda: L.RepeatVector(4)(L.GlobalAveragePooling1D()(x)),
        lambda: pick([x + other, x @ np.tri(4, dtype="float32")]),
        lambda: keras.Sequential([L.BatchNormalization(), L.Dense(4)])(x),
    ]
    return pick(steps + [lambda: BatchNorm()(x)] * 7)()


def random_model(seed):
    """Every third one takes padded sequences."""
    keras.utils.set_random_seed(seed)
    pick = random.Random(seed).choice
    if seed % 3:
        x, step = keras.Input((4, 4, 4)), grow
        tensors, ends = [x], [L.Flatten(), L.GlobalMaxPooling2D(), L.GlobalAveragePooling2D()]
    else:
        x, step = keras.Input((4, 4)), grow_sequence
        tensors, ends = [L.Masking()(x)], [L.GlobalAveragePooling1D(), L.GRU(4, unroll=True)]
    shared = [L.Dense(4), BatchNorm()]
    for _ in range(pick(range(3, 11))):
        tensors.append(step(pick, pick(tensors[-1:] * 5 + tensors[-3:]), tensors, shared))
    head = L.Dense(2)(pick(ends)(tensors[-1]))
    outputs = pick([head, head, tensors[-1], [head, pick(tensors[1:])]])
    return randomised(keras.Model(x, outputs), seed)


def subclassed(base, model):
    """The same layers, called one by one from the `call` of a subclass of `base`."""

    class Wrapped(base):
        def __init__(self):
            super().__init__()
            self.parts = {layer.name: layer for layer in model.layers[1:]}

        def call(self, x):
            return replay(model, [x], lambda step, *args, **kwargs: step(*args, **kwargs))

    return Wrapped()


def check(seed):
    """Return how many BNs were folded and kept."""
    model = random_model(seed)
    x = sample(model)
    if x.ndim == 3:
        x[0, 2:] = x[1, 1] = 0
    wanted, once = model(x), fold(model)
    got = once.model(x)
    assert_same_outputs(wanted, got, 2e-5)
    if seed % 4 == 0:
        twice = fold(once.model)
        assert not twice.report.folded
        assert len(twice.report.kept) == len(once.report.kept)
        assert_same_outputs(got, twice.model(x), 0)
    elif seed % 4 == 1:
        folding = Folding(model)
        folding.rewrite(REWRITES)
        assert_same_outputs(wanted, folding.result().model(x), 2e-5)
    else:
        wrapped = subclassed(keras.Model if seed % 4 == 2 else keras.Layer, model)
        if isinstance(wrapped, keras.Model):
            wrapped(x)
        else:
            wrapped = keras.Model(model.input, wrapped(model.input))
        result = fold(wrapped, model.input)
        assert_same_outputs(wanted, result.model(x), 2e-5)
        # Inside a `call`, TensorFlow spells this product as ops that have no rule.
        if not any(is_operation(step, "Matmul") for step in model.operations):
            assert len(result.report.folded) == len(once.report.folded)
    return len(once.report.folded), len(once.report.kept)


def check_all(seeds):
    counts = []
    for seed in seeds:
        try:
            counts.append(check(seed))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    folded, kept = map(sum, zip(*counts, strict=True))
    assert min(folded, kept) > len(seeds) / 4, "the graphs should exercise both results"


def test_sample():
    check_all(range(40))


@pytest.mark.slow
@pytest.mark.parametrize("start", range(0, 2000, 100))
def test_two_thousand(start):
    check_all(range(start, start + 100))
