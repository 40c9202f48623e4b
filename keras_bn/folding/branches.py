"""Merge parallel branches that end in a sum into one convolution, as RepVGG does for inference.

A branch is a convolution, a BN or nothing at all. Each is a grouped kernel over the same input,
so one kernel can take in another that reads no position or channel beyond its own.
"""

import math
from dataclasses import dataclass

import keras
import numpy as np
from keras import layers
from numpy.typing import NDArray

from ..graph.ir import Array, Edit, Graph, Node, Slot, Value, channel_axis
from ..graph.structure import is_operation
from ..layer import BN_TYPES
from . import limits
from .affine import Affine
from .reasons import Refusal
from .rules.batch_norms import as_affine
from .rules.projections import add_bias
from .rules.step import current, only_group
from .search import runs_in_training_mode

_DEPTHWISE = (layers.DepthwiseConv1D, layers.DepthwiseConv2D)
_CONVOLUTIONS = (layers.Conv1D, layers.Conv2D, layers.Conv3D, *_DEPTHWISE)
_PADDINGS = (layers.ZeroPadding1D, layers.ZeroPadding2D, layers.ZeroPadding3D)
# Stands for a free size. Padding depends only on a size's remainder by the stride.
_LARGE = 2**20


@dataclass(frozen=True)
class _Window:
    """What a branch reads along one axis. `zeros` are those of a ZeroPadding before it."""

    size: int = 1
    stride: int = 1
    dilation: int = 1
    padding: str = "valid"
    zeros: tuple[int, int] = (0, 0)

    def taps(self, length: int) -> tuple[int, range]:
        """The number of outputs, and the input positions that the first of them reads."""
        length, span = length + sum(self.zeros), (self.size - 1) * self.dilation + 1
        if self.padding == "valid":
            count, before = (length - span) // self.stride + 1, 0
        else:
            count = math.ceil(length / self.stride)
            missing = max((count - 1) * self.stride + span - length, 0)
            before = span - 1 if self.padding == "causal" else missing // 2
        start = -before - self.zeros[0]
        return count, range(start, start + span, self.dilation)

    def place(self, other: "_Window", length: int | None) -> tuple[int, ...] | None:
        """Which of our taps those of `other` are; None unless that holds at every length."""
        places = set()
        for size in [length] if length else range(_LARGE, _LARGE + self.stride):
            (count, taps), (other_count, other_taps) = self.taps(size), other.taps(size)
            if (count, self.stride) != (other_count, other.stride) or {*other_taps} - {*taps}:
                return None
            places.add(tuple(map(taps.index, other_taps)))
        return places.pop() if len(places) == 1 else None


@dataclass(frozen=True, eq=False)
class _Branch:
    """From `source` to a `term` of the sum, through a convolution, a BN or no `node`."""

    source: Value
    term: Value
    node: Node | None = None
    windows: tuple[_Window, ...] = ()  # empty unless it is a convolution


def is_sum(node: Node) -> bool:
    """Whether the node adds tensors that are all like its output, and nothing else."""
    if type(node.operation) is not layers.Add and not is_operation(node.operation, "Add"):
        return False
    if node.kwargs or len(keras.tree.flatten(node.args)) != len(node.inputs):
        return False
    y = node.outputs[0]
    return all(
        (x.shape[1:], x.dtype, x.masked) == (y.shape[1:], y.dtype, False) for x in node.inputs
    )


def merge_branches(graph: Graph) -> dict[Node, Node]:
    """Merge in place. The result maps each layer that is gone to the convolution that took it."""
    merged: dict[Node, Node] = {}
    sums = {node for node in graph if is_sum(node)}
    for root in [node for node in graph if node in sums and not _is_partial(node, sums)]:
        tree, by_source = _gather(root, sums)
        for branches in by_source.values():
            for host, branch in _merge(branches):
                _drop_term(graph, tree, branch.term)
                if branch.node:
                    merged[branch.node] = host
    graph.prune()
    return merged


def _is_partial(node: Node, sums: set[Node]) -> bool:
    """Whether the node is a sum that only another sum reads."""
    return node in sums and len(node.outputs[0].uses) == 1 and node.outputs[0].uses[0] in sums


def _gather(root: Node, sums: set[Node]) -> tuple[set[Node], dict[Value, list[_Branch]]]:
    """The sums that make up `root`, as in a + b + c, and their branches."""
    tree = [root]
    by_source: dict[Value, list[_Branch]] = {}
    for node in tree:
        for term in node.inputs:
            if term.producer and _is_partial(term.producer, sums):
                tree.append(term.producer)
            else:
                branch = _branch(term)
                by_source.setdefault(branch.source, []).append(branch)
    return set(tree), by_source


def _branch(term: Value) -> _Branch:
    node = term.producer
    if node is None or len(term.uses) > 1 or [x.dtype for x in node.inputs] != [term.dtype]:
        return _Branch(term, term)
    layer, source = node.operation, node.inputs[0]
    if type(layer) in BN_TYPES and not runs_in_training_mode(node):
        return _Branch(source, term, node)
    if type(layer) not in _CONVOLUTIONS or layer.activation is not keras.activations.linear:
        return _Branch(term, term)
    zeros, pad = [(0, 0)] * layer.rank, source.producer
    padded = pad and type(pad.operation) in _PADDINGS and channel_axis(pad) == channel_axis(node)
    if pad and padded and pad.inputs[0].dtype == term.dtype:
        zeros, source = np.reshape(pad.operation.padding, (-1, 2)).tolist(), pad.inputs[0]
    settings = zip(layer.kernel_size, layer.strides, layer.dilation_rate, zeros, strict=True)
    windows = [
        _Window(size, stride, dilation, layer.padding, (before, after))
        for size, stride, dilation, (before, after) in settings
    ]
    return _Branch(source, term, node, tuple(windows))


def _merge(branches: list[_Branch]) -> list[tuple[Node, _Branch]]:
    """Edit the widest convolutions to take in what they can, and say which took what."""
    hosts: list[_Branch] = []
    taken = []
    for branch in sorted(branches, key=_weight_count, reverse=True):
        for host in hosts:
            if host.node and (edit := _absorb(host.node, host, branch)):
                host.node.edit = edit
                taken.append((host.node, branch))
                break
        else:
            if branch.windows:
                hosts.append(branch)
    return taken


def _weight_count(branch: _Branch) -> int:
    return math.prod(branch.node.operation.kernel.shape) if branch.node and branch.windows else 0


def _absorb(node: Node, host: _Branch, branch: _Branch) -> Edit | None:
    """The host's edit with the branch added, or None if that cannot be exact."""
    axis, shape = channel_axis(node), host.source.shape
    channels, lengths = shape[axis], shape[2:] if axis == 1 else shape[1:-1]
    if not channels or (branch.node and branch.windows and channel_axis(branch.node) != axis):
        return None
    windows = branch.windows or [_Window()] * len(lengths)
    places = list(map(_Window.place, host.windows, windows, lengths))
    if None in places:
        return None
    try:
        kernel, bias = _weights(branch, axis, channels)
        edit = current(node)
        group = only_group(edit)
        total = _grouped(node, group["kernel"]).copy()
        if total.shape[-2] % kernel.shape[-2]:
            return None
        _add_kernel(total, kernel, [place for place in places if place], channels)
        group["kernel"] = total.reshape(group["kernel"].shape)
        add_bias(edit, group, bias)
        limits.check_weights(node, edit)
    except Refusal:
        return None
    return edit


def _grouped(node: Node, kernel: Array) -> Array:
    """The kernel as (*window, inputs of each group, filters)."""
    depthwise = type(node.operation) in _DEPTHWISE
    return kernel.reshape(*kernel.shape[:-2], 1, -1) if depthwise else kernel


def _weights(branch: _Branch, axis: int, channels: int) -> tuple[Array, Array]:
    """The branch as a grouped kernel and a bias."""
    node, rank = branch.node, len(branch.source.shape)
    if node and branch.windows:
        group = only_group(current(node))
        kernel = _grouped(node, group["kernel"])
        return kernel, group.get("bias", np.zeros(kernel.shape[-1])).astype("float64")
    if node:
        limits.check_statistics(node, {branch.term.dtype}, forward=True)
    scale, shift = (as_affine(node) if node else Affine.identity(rank)).vectors(axis, channels)
    return scale.reshape(*[1] * (rank - 1), channels), shift


def _add_kernel(total: Array, kernel: Array, places: list[tuple[int, ...]], channels: int) -> None:
    """Add `kernel`, whose groups lie within those of `total`, at these places in the window."""
    filters = np.arange(total.shape[-1])

    def first_input(width: int) -> NDArray[np.int_]:
        """The first input channel of each filter, where a group has `width` of them."""
        return filters // (len(filters) * width // channels) * width

    width = kernel.shape[-2]
    rows = first_input(width) - first_input(total.shape[-2]) + np.arange(width)[:, None]
    for tap in np.ndindex(kernel.shape[:-2]):
        place = tuple(along[index] for along, index in zip(places, tap, strict=True))
        total[place][rows, filters] += kernel[tap]


def _drop_term(graph: Graph, tree: set[Node], term: Value) -> None:
    node = next(user for user in term.uses if user in tree)
    node.inputs.remove(term)
    term.uses.remove(node)
    if len(node.inputs) == 1:
        graph.bypass(node)
    else:
        node.args = ([Slot(index) for index in range(len(node.inputs))],)
