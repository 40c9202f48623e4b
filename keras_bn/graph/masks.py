"""Which tensors may carry a Keras mask, the marker of padded steps.

A mask is attached to a tensor, not passed, so taking a layer out can change who sees it.
"""

import keras
from keras import layers

from .ir import Node, SingleOp, Value
from .structure import is_operation, is_standard, walk


def may_be_masked(node: Node, output: Value) -> bool:
    """False only where this output of the node certainly has no mask."""
    operation = node.operation
    inherits = any(value.masked for value in node.inputs)
    if isinstance(operation, SingleOp) or not isinstance(operation, keras.Layer):
        # Only an operation that may return its very input keeps a mask.
        return inherits and is_operation(operation, "Cast", "ConvertToTensor")
    if any(_makes_mask(part) for _, part in walk(operation)):
        return True
    given = len(node.args) > 1 or any(
        name.endswith("mask") and value is not None for name, value in node.kwargs.items()
    )
    return (inherits or given) and not _drops_mask(node, output)


def _makes_mask(layer: keras.Layer) -> bool:
    if not is_standard(layer):
        return type(layer).compute_mask is not keras.Layer.compute_mask
    if isinstance(layer, layers.Lambda):
        return layer.mask is not None
    return isinstance(layer, layers.Masking) or bool(getattr(layer, "mask_zero", False))


def _drops_mask(node: Node, output: Value) -> bool:
    """A layer without mask support still keeps one if it returns its input or an inner layer's."""
    layer = node.operation
    if not is_standard(layer) or isinstance(layer, keras.Model):
        return False
    if len(output.shape) < len(node.inputs[0].shape):
        return True
    return bool(layer.weights) and not layer.supports_masking
