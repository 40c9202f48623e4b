"""Rules for convolutions.

Forward, the shift becomes a bias only if every window sees it in full: padded zeros are not
shifted, and a transposed convolution's windows overlap unevenly.
"""

import numpy as np

from ...graph.ir import Array, Edit, Node, channel_axis
from ..affine import Affine
from ..reasons import Reason, Refusal
from .projections import add_bias, scale_outputs
from .step import Carried, Rule, current, first, refuse, scaled


def _pads(node: Node) -> bool:
    layer, shape = node.operation, node.inputs[0].shape
    if layer.padding == "valid":
        return False
    sizes = shape[2:] if channel_axis(node) == 1 else shape[1:-1]
    for size, kernel, stride, dilation in zip(
        sizes, layer.kernel_size, layer.strides, layer.dilation_rate, strict=True
    ):
        # The last window starts this many values before the end; 1 is the worst case.
        room = (size - 1) % stride + 1 if size and layer.padding == "same" else 1
        if (kernel - 1) * dilation + 1 > room:
            return True
    return False


def _input_vectors(node: Node, carried: Carried) -> tuple[Array, Array]:
    axis = channel_axis(node)
    scale, shift = first(carried).vectors(axis, node.inputs[0].shape[axis])
    if shift.any() and _pads(node):
        raise Refusal(Reason.ZERO_PADDING)
    return scale, shift


def _window_sum(kernel: Array) -> Array:
    return np.asarray(kernel.sum(tuple(range(kernel.ndim - 2)), "float64"))


def _conv_forward(node: Node, carried: Carried) -> Edit:
    vectors, edit = _input_vectors(node, carried), current(node)
    group, groups = next(iter(edit.groups.values())), node.operation.groups
    kernel = group["kernel"]  # (*window, inputs / groups, filters)
    by_group = kernel.reshape(-1, kernel.shape[-2], groups, kernel.shape[-1] // groups)
    scale, shift = (v.reshape(groups, -1).T for v in vectors)  # (inputs / groups, groups)
    group["kernel"] = scaled(by_group, scale[..., None]).reshape(kernel.shape)
    add_bias(edit, group, np.einsum("wigf,ig->gf", by_group, shift).ravel())
    return edit


def _depthwise_forward(node: Node, carried: Carried) -> Edit:
    (scale, shift), edit = _input_vectors(node, carried), current(node)
    group = next(iter(edit.groups.values()))
    name = next(iter(group))
    kernel = group[name]  # (*window, inputs, multiplier)
    group[name] = scaled(kernel, scale[:, None])
    bias = (_window_sum(kernel) * shift[:, None]).ravel()
    if "pointwise_kernel" in group:
        bias = bias @ _window_sum(group["pointwise_kernel"])
    add_bias(edit, group, bias)
    return edit


def _depthwise_backward(node: Node, affine: Affine) -> Edit:
    return scale_outputs(node, affine, "kernel", (-1, node.operation.depth_multiplier))


CONV = Rule(lambda node, affine: scale_outputs(node, affine, "kernel", (-1,)), _conv_forward)
DEPTHWISE = Rule(_depthwise_backward, _depthwise_forward)
SEPARABLE = Rule(
    lambda node, affine: scale_outputs(node, affine, "pointwise_kernel", (-1,)), _depthwise_forward
)
TRANSPOSED = Rule(
    lambda node, affine: scale_outputs(node, affine, "kernel", (-1, 1)),
    refuse(Reason.ZERO_PADDING),
)
