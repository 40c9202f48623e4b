"""Exact rewrites of a folded graph that skip work, for every runtime at once."""

from typing import Any

import keras
from keras import layers

from keras_bn.folding.rules.batch_norms import as_affine
from keras_bn.folding.rules.step import channel_axis, current
from keras_bn.folding.search import runs_in_training_mode
from keras_bn.graph.ir import Edit, Graph, Node, Slot, Value
from keras_bn.layer import BN_TYPES

_AVERAGE_POOLS = (layers.AveragePooling1D, layers.AveragePooling2D, layers.AveragePooling3D)
_MAX_POOLS = (layers.MaxPooling1D, layers.MaxPooling2D, layers.MaxPooling3D)
_CONVS = (layers.Conv1D, layers.Conv2D, layers.Conv3D)


def speed_up(graph: Graph) -> None:
    for node in graph:
        _pool_first(node)
    for node in graph:
        _stride_earlier(graph, node.outputs[0])


def _pointwise(node: Node, stride: int = 1) -> bool:
    layer = node.operation
    if type(layer) not in _CONVS or set(layer.kernel_size) != {1}:
        return False
    return set(_strides(node)) == {stride}


def _strides(node: Node) -> tuple[int, ...]:
    edited = node.edit.config if node.edit else {}
    return tuple(edited.get("strides", node.operation.strides))


def _per_channel_bn(node: Node, axis: int) -> bool:
    if type(node.operation) not in BN_TYPES or len(node.inputs) > 1:
        return False
    rank = len(node.inputs[0].shape)
    return not runs_in_training_mode(node) and node.operation.axis % rank == axis % rank


def _pool_first(pool: Node) -> None:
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
        linear = _pointwise(before) and before.operation.activation is keras.activations.linear
        commutes = linear and kind in _AVERAGE_POOLS and channel_axis(before) == axis
    if commutes and before.inputs[0].dtype == middle.dtype == pool.outputs[0].dtype:
        for field in ("operation", "path", "args", "kwargs", "edit"):
            first, second = getattr(before, field), getattr(pool, field)
            setattr(before, field, second)
            setattr(pool, field, first)
        shape = list(pool.outputs[0].shape)
        shape[axis] = before.inputs[0].shape[axis]
        middle.shape = tuple(shape)


def _plain_conv(node: Node) -> bool:
    layer = node.operation
    if type(layer) is not layers.Conv2D or channel_axis(node) != -1 or layer.lora_enabled:
        return False
    return layer.dilation_rate == (1, 1) and not isinstance(layer.activation, keras.Layer)


def _set(node: Node, **config: object) -> None:
    edit = current(node)
    node.edit = Edit(edit.config | config, edit.groups)


def _stride_earlier(graph: Graph, value: Value) -> None:
    """Where only 1 x 1 convolutions with stride 2 read a tensor, compute only what they read.

    In a ResNet that drops three quarters of the last block of each stage.
    """
    readers = list(value.uses)
    if not readers or not all(_plain_conv(r) and _pointwise(r, 2) for r in readers):
        return
    # The nodes that can work on every second position, and the inputs that must be thinned.
    inside: list[Node] = []
    thinned: list[tuple[Node, int]] = []
    stack = [value.producer]
    while stack:
        node = stack.pop()
        if node is None or not (_positionwise(node) or _can_stride(node)):
            return
        inside.append(node)
        for index, x in enumerate(node.inputs if _positionwise(node) else ()):
            source = x.producer
            if source and len(x.uses) == 1 and (_positionwise(source) or _can_stride(source)):
                stack.append(source)
            else:
                thinned.append((node, index))
    if not any(map(_plain_conv, inside)):
        return
    strided = [node for node in inside if not _positionwise(node)]
    for reader in readers:
        _set(reader, strides=(1, 1))
    for node, index in thinned:
        _insert(graph, node, index, layers.MaxPooling2D, pool_size=1, strides=2)
    for node in strided:
        if node.operation.padding == "same":
            sides = [((k - 1) // 2, k // 2) for k in node.operation.kernel_size]
            _insert(graph, node, 0, layers.ZeroPadding2D, padding=sides)
        _set(node, strides=(2, 2), padding="valid")
    for node in inside:
        batch, *sizes, channels = node.outputs[0].shape
        node.outputs[0].shape = (batch, *(size and (size + 1) // 2 for size in sizes), channels)


def _positionwise(node: Node) -> bool:
    kind = type(node.operation)
    if kind is layers.Activation:
        return node.operation.activation is keras.activations.relu
    if kind is layers.Add:
        return all(x.shape == node.outputs[0].shape and all(x.shape[1:]) for x in node.inputs)
    return kind is layers.ReLU or (_can_stride(node) and _pointwise(node))


def _can_stride(node: Node) -> bool:
    simple = (keras.activations.linear, keras.activations.relu)
    return _plain_conv(node) and _strides(node) == (1, 1) and node.operation.activation in simple


def _insert(graph: Graph, user: Node, index: int, kind: type, **options: object) -> None:
    """Put a new layer on one input of `user`."""
    old = user.inputs[index]
    name = f"{user.operation.name}_{kind.__name__.lower()}"
    layer = kind(name=name, data_format="channels_last", dtype=old.dtype, **options)
    node = Node(layer, user.path, user.order, (Slot(0),), {}, [old])
    node.outputs = [Value(layer.compute_output_shape(old.shape), old.dtype, node, [user])]
    old.uses[old.uses.index(user)] = node
    user.inputs[index] = node.outputs[0]
    graph.insert_before(user, node)
