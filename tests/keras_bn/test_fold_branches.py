"""Parallel branches become one convolution where that is exact, and only there."""

import keras
import pytest
from keras import layers as L

from keras_bn import BatchNorm, fold
from tests.support import assert_same_outputs, graph, sample

IMAGE, EVEN, FREE = (7, 7, 4), (6, 6, 4), (None, None, 4)


def conv(x, size, kind=L.Conv2D, filters=(4,), **options):
    options = {"padding": "same", "use_bias": False} | options
    axis = 1 if options.get("data_format") == "channels_first" else -1
    return BatchNorm(axis=axis)(kind(*filters, size, **options)(x))


def depthwise(x, size, **options):
    return conv(x, size, L.DepthwiseConv2D, (), **options)


def bare(x, **options):
    return BatchNorm(**options)(x)


def padded(x):
    return conv(L.ZeroPadding2D()(x), 3, strides=2, padding="valid")


FIRST = {"data_format": "channels_first"}
# name: (input shape, the branches, how many convolutions and BNs are left)
CASES = {
    "RepVGG": (FREE, lambda x: [conv(x, 3), conv(x, 1), bare(x)], 1),
    "narrowest first": (IMAGE, lambda x: [bare(x), conv(x, 1), conv(x, 3), x], 1),
    "MobileOne": (IMAGE, lambda x: [depthwise(x, 3), depthwise(x, 3), depthwise(x, 1), bare(x)], 1),
    "multiplier": (IMAGE, lambda x: [depthwise(x, k, depth_multiplier=2) for k in (3, 1)], 1),
    "groups": (IMAGE, lambda x: [conv(x, 3, groups=2), depthwise(x, 1), bare(x)], 1),
    "more filters": (IMAGE, lambda x: [conv(x, 1, filters=[8], groups=g) for g in (1, 2, 4)], 1),
    "ACNet": (IMAGE, lambda x: [conv(x, size) for size in ((1, 3), (3, 1), 3)], 1),
    "even window": (IMAGE, lambda x: [conv(x, 4), conv(x, 2), bare(x)], 1),
    "dilated": (IMAGE, lambda x: [conv(x, 5), conv(x, 3, dilation_rate=2)], 1),
    "strided, odd": (IMAGE, lambda x: [conv(x, k, strides=2) for k in (3, 1)], 1),
    "strided, even": (EVEN, lambda x: [conv(x, k, strides=2) for k in (3, 1)], 1),
    "strided, padded": (FREE, lambda x: [padded(x), conv(x, 1, strides=2)], 1),
    "causal": ((7, 4), lambda x: [conv(x, 3, L.Conv1D, padding="causal"), bare(x)], 1),
    "volume": ((3, 3, 3, 4), lambda x: [conv(x, 3, L.Conv3D), conv(x, 1, L.Conv3D)], 1),
    "channels first": ((4, 4, 4), lambda x: [depthwise(x, 3, **FIRST), bare(x, axis=1)], 1),
    "another source": (IMAGE, lambda x: [conv(x, 3), conv(x * x, 1), bare(x)], 2),
    # The place of the 1 x 1 tap depends on whether the size is even.
    "strided, free": (FREE, lambda x: [conv(x, k, strides=2) for k in (3, 1)], 2),
    "no kernel holds the other": (IMAGE, lambda x: [conv(x, (1, 3)), conv(x, (3, 1))], 2),
    "wider but depthwise": (IMAGE, lambda x: [depthwise(x, 3), conv(x, 1)], 2),
    "activation": (IMAGE, lambda x: [L.Conv2D(4, 1, activation="relu")(x), conv(x, 3)], 2),
    "wrong axis": ((4, 4, 4), lambda x: [conv(x, 3), bare(x, axis=1)], 2),
    "second reader": (IMAGE, lambda x: [y := conv(x, 1), conv(x, 3), L.ReLU()(y)], 2),
}


@pytest.mark.parametrize("name", CASES)
def test_branches(name):
    shape, branches, left = CASES[name]
    model = graph(shape, lambda x: L.Add()(branches(x)))
    folded = fold(model).model
    assert sum(bool(layer.weights) for layer in folded.layers) == left
    for size in (6, 7):
        x = sample(model, free=size)
        assert_same_outputs(model(x), folded(x))


class RepVGG(keras.Layer):
    def __init__(self):
        super().__init__(name="block")
        self.convs = [L.Conv2D(4, k, padding="same", name=f"conv{k}") for k in (1, 3)]
        self.norms = [BatchNorm() for _ in range(3)]

    def call(self, x):
        inputs = [*(layer(x) for layer in self.convs), x]
        first, second, third = (norm(y) for norm, y in zip(self.norms, inputs, strict=True))
        return first + second + third


def test_a_custom_block_and_the_bn_after_it_become_one_layer():
    model = graph(IMAGE, lambda x: L.ReLU()(bare(RepVGG()(x))))
    result = fold(model)
    assert [outcome.into for outcome in result.report.batch_norms] == [("block/conv3",)] * 4
    assert [type(step) for step in result.model.operations] == [L.InputLayer, L.Conv2D, L.ReLU]
    assert_same_outputs(model(sample(model)), result.model(sample(model)))


def test_a_bn_folds_once_the_plain_term_before_it_has_merged():
    def connect(x):
        return bare(
            L.Add()([L.Conv2D(4, size, padding="same")(x) for size in ((1, 3), (3, 1))] + [x])
        )

    model = graph(IMAGE, connect)
    result = fold(model)
    assert not result.report.kept
    assert_same_outputs(model(sample(model)), result.model(sample(model)))
