"""Turn `keras.ops` calls with a constant kernel into the layers that mean the same."""

from typing import Any

import keras
from keras import layers, ops

from ..graph.ir import Node, Slot, channel_axis
from ..graph.structure import is_standard


def lift(node: Node) -> None:
    """Give the node a layer for its operation, if there is one, so that it can absorb a BN."""
    operation = node.operation
    if isinstance(operation, keras.Layer) or not is_standard(operation) or node.kwargs:
        return
    if len(node.inputs) != 1 or len(node.args) < 2 or not isinstance(node.args[0], Slot):
        return
    # A Dense layer would hand on a mask that the operation drops.
    if node.inputs[0].masked or not keras.backend.is_float_dtype(node.inputs[0].dtype):
        return
    if node.inputs[0].shape[channel_axis(node)] is None:
        return
    if not all(hasattr(kernel, "shape") for kernel in node.args[1:]):
        return
    kernels = [ops.convert_to_numpy(kernel) for kernel in node.args[1:]]
    if layer := _layer(node, kernels[0].shape, kernels[-1].shape):
        layer.build(node.inputs[0].shape)
        layer.set_weights(kernels)
        node.operation, node.args = layer, node.args[:1]


def _layer(node: Node, kernel: tuple[int, ...], last: tuple[int, ...]) -> Any:
    kind, config = type(node.operation).__name__, node.operation.get_config()
    config |= {"dtype": node.outputs[0].dtype}
    if kind in ("Matmul", "Dot") and len(kernel) == 2 and len(node.inputs[0].shape) > 1:
        return layers.Dense(kernel[1], use_bias=False, **config)
    if kind not in ("Conv", "DepthwiseConv", "SeparableConv", "ConvTranspose"):
        return None
    rank = f"{len(kernel) - 2}D"
    config |= {"kernel_size": kernel[:-2], "use_bias": False}
    channels = node.inputs[0].shape[channel_axis(node)] or 0
    name, extra = {
        "Conv": (f"Conv{rank}", {"filters": kernel[-1], "groups": channels // kernel[-2]}),
        "DepthwiseConv": (f"DepthwiseConv{rank}", {"depth_multiplier": kernel[-1]}),
        "SeparableConv": (
            f"SeparableConv{rank}",
            {"depth_multiplier": kernel[-1], "filters": last[-1]},
        ),
        "ConvTranspose": (f"Conv{rank}Transpose", {"filters": kernel[-2]}),
    }[kind]
    try:
        return getattr(layers, name)(**config, **extra)
    except ValueError:
        # The operation allows settings that the layer does not, such as stride with dilation.
        return None
