"""What rewrites ask about a convolution, with its edits so far."""

from keras import layers

from ..graph import Node

_CONVS = (layers.Conv1D, layers.Conv2D, layers.Conv3D)


def pointwise(node: Node, stride: int = 1) -> bool:
    layer = node.operation
    if type(layer) not in _CONVS or set(layer.kernel_size) != {1}:
        return False
    return set(strides(node)) == {stride}


def strides(node: Node) -> tuple[int, ...]:
    edited = node.edit.config if node.edit else {}
    return tuple(edited.get("strides", node.operation.strides))
