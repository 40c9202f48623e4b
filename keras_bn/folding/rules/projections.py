"""Rules for Dense, EinsumDense, Embedding, recurrent layers and attention.

Backward:  scale * (x W + b) + shift  =  x (W scale) + (b scale + shift)
Forward:   (scale * x + shift) W + b  =  x (scale W) + (shift W + b)
"""

import string

import keras
import numpy as np

from ...graph.ir import Array, Edit, Group, Node, channel_axis
from ..affine import Affine
from ..reasons import Reason, Refusal
from .step import Carried, Rule, current, first, only_group, scaled


def require_linear(node: Node) -> None:
    if node.operation.activation not in (None, keras.activations.linear):
        raise Refusal(Reason.ACTIVATION)


def add_bias(edit: Edit, group: Group, bias: Array) -> None:
    """Add to the group's bias. A layer without one gets one, unless it would be zero."""
    if "bias" in group or bias.any():
        group["bias"] = group.get("bias", 0) + bias
        edit.config["use_bias"] = True


def scale_outputs(node: Node, affine: Affine, kernel: str, shape: tuple[int, ...]) -> Edit:
    """Absorb backward; `shape` lines the output channels up with the weight named `kernel`."""
    require_linear(node)
    axis = channel_axis(node)
    scale, shift = affine.vectors(axis, node.outputs[0].shape[axis])
    edit = current(node)
    group = only_group(edit)
    group[kernel] = scaled(group[kernel], scale.reshape(shape))
    if "bias" in group:
        group["bias"] = group["bias"] * scale
    add_bias(edit, group, shift)
    return edit


def _scale_rows(group: Group, affine: Affine) -> Array:
    """Scale a kernel whose first axis takes the input's last; return the shift's image."""
    kernel = group["kernel"]
    scale, shift = affine.vectors(-1, len(kernel))
    group["kernel"] = scaled(kernel, scale.reshape(-1, *[1] * (kernel.ndim - 1)))
    # Unlike `tensordot`, this sums in float64 without converting the whole kernel first.
    return np.asarray(np.einsum("i,i...->...", shift, kernel))


def _dense_forward(node: Node, carried: Carried) -> Edit:
    edit = current(node)
    group = next(iter(edit.groups.values()))
    add_bias(edit, group, _scale_rows(group, first(carried)))
    return edit


def _embedding_backward(node: Node, affine: Affine) -> Edit:
    edit = current(node)
    group = only_group(edit)
    scale, shift = affine.vectors(-1, node.outputs[0].shape[-1])
    group["embeddings"] = scaled(group["embeddings"], scale)
    group["embeddings"] += shift
    return edit


def _recurrent_forward(node: Node, carried: Carried) -> Edit:
    layer, edit = node.operation, current(node)
    both_ways = type(layer) is keras.layers.Bidirectional
    cells = [layer.forward_layer, layer.backward_layer] if both_ways else [layer]
    known = (keras.layers.LSTM, keras.layers.GRU, keras.layers.SimpleRNN)
    if len(cells) != len(edit.groups) or any(type(c) not in known or c.stateful for c in cells):
        raise Refusal(Reason.NO_RULE)
    for cell, group in zip(cells, edit.groups.values(), strict=True):
        bias = _scale_rows(group, first(carried))
        if getattr(cell, "reset_after", False):
            # Such a GRU has one bias for its input and one for its state.
            bias = np.stack([bias, np.zeros_like(bias)])
        group["bias"] = group.get("bias", 0) + bias
    if not both_ways:
        edit.config["use_bias"] = True
        return edit
    config = layer.get_config()
    for key in ("layer", "backward_layer"):
        edit.config[key] = config[key] | {"config": config[key]["config"] | {"use_bias": True}}
    return edit


def _attention_forward(node: Node, carried: Carried) -> Edit:
    # Attention strips the mask off the tensor that it is given. Without the BN, that would be a
    # tensor which other layers read too.
    if any(value.masked and affine for value, affine in zip(node.inputs, carried, strict=True)):
        raise Refusal(Reason.MASK)
    args, kwargs = node.arguments(carried)
    given = dict(zip(("query", "value", "key"), args, strict=False)) | kwargs
    slots = dict(zip(("query", "value", "key"), node.args, strict=False)) | node.kwargs
    key = given["value" if slots.get("key") is None else "key"]
    feeds = {"query": given["query"], "gate": given["query"], "value": given["value"], "key": key}
    if any(isinstance(v, Affine) for v in (*args[3:], *(given[k] for k in given.keys() - feeds))):
        raise Refusal(Reason.NO_RULE)
    edit = current(node)
    for owner, group in edit.groups.items():
        name, kernel = owner.split("/")[-1], group["kernel"]
        if name not in (*feeds, "attention_output"):
            raise Refusal(Reason.NO_RULE)
        # One switch gives all projections a bias. The output's kernel starts (heads, size).
        group.setdefault("bias", np.zeros(kernel.shape[1 if name in feeds else 2 :]))
        if affine := feeds.get(name):
            group["bias"] = group["bias"] + _scale_rows(group, affine)
    edit.config["use_bias"] = True
    return edit


class _Einsum:
    """An EinsumDense node's equation, with the ellipsis spelled out."""

    def __init__(self, node: Node) -> None:
        self.node, self.edit = node, current(node)
        self.group = only_group(self.edit)
        equation = node.operation.equation
        inputs, self.kernel, output = equation.replace("->", ",").split(",")
        unused = "".join(c for c in string.ascii_letters if c not in equation)
        elided = unused[: len(node.inputs[0].shape) - len(inputs.replace("...", ""))]
        self.input, self.output = inputs.replace("...", elided), output.replace("...", elided)
        self.named = output.replace("...", "")
        bias = self.group.get("bias", np.zeros(()))
        self.bias = bias.reshape((1,) * (len(self.output) - bias.ndim) + bias.shape)

    def scale_kernel(self, affine: Affine, labels: str) -> None:
        affine.require_only([i for i, label in enumerate(labels) if label in self.kernel])
        kept = "".join(label for label in labels if label in self.kernel)
        scale = affine.scale.squeeze(tuple(i for i, c in enumerate(labels) if c not in kept))
        equation = f"{self.kernel},{kept}->{self.kernel}"
        old = self.group["kernel"]
        new = np.einsum(equation, old, scale, out=np.empty_like(old), casting="same_kind")
        self.group["kernel"] = new

    def with_bias(self, bias: Array) -> Edit:
        """Keras shapes the bias as the output from the first bias axis on, with 1 elsewhere."""
        old = self.node.operation.bias_axes or ""
        axes = "".join(c for c in self.named if c in self.kernel or c in old)
        if not axes:
            raise Refusal(Reason.WRONG_AXIS)
        sizes = zip(self.output, self.node.outputs[0].shape, strict=True)
        full = np.broadcast_to(bias, [size or 1 if c in axes else 1 for c, size in sizes])
        self.group["bias"] = full.reshape(full.shape[self.output.index(axes[0]) :])
        self.edit.config["bias_axes"] = axes
        return self.edit


def _einsum_backward(node: Node, affine: Affine) -> Edit:
    require_linear(node)
    layer = _Einsum(node)
    layer.scale_kernel(affine, layer.output)
    return layer.with_bias(layer.bias * affine.scale + affine.shift)


def _einsum_forward(node: Node, carried: Carried) -> Edit:
    layer, affine = _Einsum(node), first(carried)
    if set(layer.input) - set(layer.kernel + layer.output):
        # That axis is summed without weights, so the shift would count once per position.
        raise Refusal(Reason.WRONG_AXIS)
    kernel = layer.group["kernel"]
    layer.scale_kernel(affine, layer.input)
    image = np.einsum(f"{layer.input},{layer.kernel}->{layer.output}", affine.shift, kernel)
    return layer.with_bias(layer.bias + image)


DENSE = Rule(lambda node, affine: scale_outputs(node, affine, "kernel", (-1,)), _dense_forward)
EINSUM = Rule(_einsum_backward, _einsum_forward)
EMBEDDING = Rule(backward=_embedding_backward)
RECURRENT = Rule(forward=_recurrent_forward)
ATTENTION = Rule(forward=_attention_forward)
