"""Each rewrite happens where it should, and changes no output."""

import pytest
from keras import layers as L
from keras import ops

from keras_bn import BatchNorm
from keras_bn.folding import Folding
from keras_bn.graph.ir import BrokenGraph
from keras_bn.rewrites import REWRITES
from tests.support import assert_same_outputs, chain, graph, sample

IMAGE = (8, 8, 4)


def rewritten(model):
    folding = Folding(model)
    folding.rewrite(REWRITES)
    result = folding.result().model
    assert_same_outputs(model(sample(model)), result(sample(model)))
    return result


@pytest.mark.parametrize(
    ("make", "pool", "swaps"),
    [
        (lambda: L.Conv2D(2, 1), L.AveragePooling2D, True),
        (lambda: L.Conv2D(2, 1), L.MaxPooling2D, False),
        (lambda: L.Conv2D(2, 1, activation="relu"), L.AveragePooling2D, False),
        (lambda: L.Conv2D(2, 3), L.AveragePooling2D, False),
        (lambda: BatchNorm(name="positive"), L.MaxPooling2D, True),
        (BatchNorm, L.MaxPooling2D, False),
        (lambda: BatchNorm(axis=1), L.AveragePooling2D, False),
    ],
)
def test_pools_move_ahead_where_they_commute(make, pool, swaps):
    result = rewritten(chain(IMAGE, make(), pool(2), L.ReLU()))
    assert isinstance(result.layers[0], pool) == swaps


@pytest.mark.parametrize("size", [7, 8])
@pytest.mark.parametrize("window", [2, 3])
@pytest.mark.parametrize("other_reader", [False, True])
@pytest.mark.parametrize(
    "join", [lambda x, y: L.ReLU()(L.Add()([x, y])), lambda x, y: ops.relu(x + y)]
)
def test_strides_move_up_a_residual_block(size, window, other_reader, join):
    def connect(x):
        y = L.Conv2D(4, window, padding="same", activation="relu", name="wide")(x)
        y = join(x, BatchNorm()(L.Conv2D(4, 1)(y)))
        return [L.Conv2D(2, 1, 2)(y), L.Conv2D(3, 1, 1 if other_reader else 2, "same")(y)]

    result = rewritten(graph((size, size, 4), connect))
    assert result.get_layer("wide").strides == ((1, 1) if other_reader else (2, 2))


def test_a_rewrite_that_breaks_the_graph_is_named():
    def forgetful(graph):
        graph.inputs[0].uses.clear()

    with pytest.raises(BrokenGraph, match="(?s)readers of 'an input'.*rewrite forgetful"):
        Folding(chain((4,), L.Dense(2))).rewrite([forgetful])
