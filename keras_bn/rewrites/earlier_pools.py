"""Pool first, so that the layer before the pool has less to do."""

import copy
from typing import Any

import keras
from keras import layers

from ..folding.rules.batch_norms import as_affine
from ..folding.search import runs_in_training_mode
from ..graph import BN_TYPES, Graph, Node, channel_axis
from .convolutions import pointwise

_AVERAGE_POOLS = (layers.AveragePooling1D, layers.AveragePooling2D, layers.AveragePooling3D)
_MAX_POOLS = (layers.MaxPooling1D, layers.MaxPooling2D, layers.MaxPooling3D)


def earlier_pools(graph: Graph) -> None:
    for node in graph:
        _pool_first(graph, node)


def _per_channel_bn(node: Node, axis: int) -> bool:
    if type(node.operation) not in BN_TYPES or len(node.inputs) > 1:
        return False
    rank = len(node.inputs[0].shape)
    return not runs_in_training_mode(node) and node.operation.axis % rank == axis % rank


def _pool_first(graph: Graph, pool: Node) -> None:
    """Run a pool before the kept BN or linear 1 x 1 convolution that it follows."""
    kind = type(pool.operation)
    if kind not in _AVERAGE_POOLS + _MAX_POOLS:
        return
    middle, axis = pool.inputs[0], channel_axis(pool)
    before = middle.producer
    if before is None or len(middle.uses) > 1:
        return
    commutes: Any
    if _per_channel_bn(before, axis):
        commutes = kind in _AVERAGE_POOLS or as_affine(before).scale.min() >= 0
    else:
        linear = pointwise(before) and before.operation.activation is keras.activations.linear
        commutes = linear and kind in _AVERAGE_POOLS and channel_axis(before) == axis
    if commutes and before.inputs[0].dtype == middle.dtype == pool.outputs[0].dtype:
        first = copy.copy(before)
        graph.replace(before, pool)
        graph.replace(pool, first)
        shape = list(pool.outputs[0].shape)
        shape[axis] = before.inputs[0].shape[axis]
        middle.shape = tuple(shape)
