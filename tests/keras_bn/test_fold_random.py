"""Random graphs in which every axis has size 4, so that a wrong axis keeps the right shape."""

import random

import keras
import pytest
from keras import layers as L
from keras import ops

from keras_bn import BatchNorm, fold
from tests.support import assert_same_outputs, randomised, sample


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
    ]
    name = pick([None, f"positive{len(others)}"])
    norm = [lambda: BatchNorm(axis=pick([-1, -1, axis]), center=pick([True, False]), name=name)(x)]
    return pick(steps + norm * 10)()


def random_model(seed):
    keras.utils.set_random_seed(seed)
    pick = random.Random(seed).choice
    tensors, shared = [keras.Input((4, 4, 4))], [L.Dense(4), BatchNorm()]
    for _ in range(pick(range(3, 11))):
        tensors.append(grow(pick, pick(tensors[-1:] * 5 + tensors[-3:]), tensors, shared))
    head = L.Dense(2)(
        pick([L.Flatten(), L.GlobalMaxPooling2D(), L.GlobalAveragePooling2D()])(tensors[-1])
    )
    outputs = pick([head, head, tensors[-1], [head, pick(tensors[1:])]])
    return randomised(keras.Model(tensors[0], outputs), seed)


def check(seed):
    """Return how many BNs were folded and kept."""
    model = random_model(seed)
    once = fold(model)
    twice, x = fold(once.model), sample(model)
    assert_same_outputs(model(x), once.model(x), 2e-5)
    assert not twice.report.folded
    assert len(twice.report.kept) == len(once.report.kept)
    assert_same_outputs(once.model(x), twice.model(x), 0)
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
