"""Give the weak channels before a depthwise convolution more of their tensor's 256 levels.

A depthwise convolution never sums over channels, so a weak channel's rounding does not average
out. Scaling that channel up in the layer before, and down in the depthwise weights, changes nothing
else: a ReLU lets the factor through, and each channel's weights get a scale of their own.
"""

from collections.abc import Collection, Iterator

import numpy as np
import onnx_ir as ir

from . import layers

# A channel goes only part of the way to the top, which leaves room for inputs not yet seen.
_EXPONENT, _LARGEST_FACTOR = 0.75, 16


def pairs(found: Collection[ir.Node]) -> Iterator[tuple[ir.Node, ir.Node]]:
    """Each convolution among these layers that only a depthwise one reads, with that one."""
    for first in (node for node in found if node.op_type == "Conv"):
        reader = _sole_reader(first)
        while reader and (reader.op_type == "Relu" or _pads_with_zeros(reader)):
            reader = _sole_reader(reader)
        if reader and reader in found and reader.attributes.get_int("group", 1) > 1:
            channels = len(layers.weights(first))
            if reader.attributes.get_int("group") == channels:
                yield first, reader


def _sole_reader(node: ir.Node) -> ir.Node | None:
    result = node.outputs[0]
    return (
        node.successors()[0] if len(result.uses()) == 1 and not result.is_graph_output() else None
    )


def _pads_with_zeros(node: ir.Node) -> bool:
    return node.op_type == "Pad" and not any(node.inputs[2:3])


def balance(first: ir.Node, depthwise: ir.Node, peaks: np.ndarray) -> None:
    """Rescale a pair, given the largest magnitude in each channel between them."""
    room = peaks.max() / np.where(peaks > 0, peaks, np.inf)
    factors = np.clip(room**_EXPONENT, 1, _LARGEST_FACTOR)
    layers.set_constant(first, 2, layers.bias(first) * factors)
    for node, by in ((first, factors), (depthwise, 1 / factors)):
        weights = layers.weights(node)
        scaled = weights.reshape(len(by), -1) * by[:, None]
        layers.set_constant(node, 1, scaled.reshape(weights.shape))
