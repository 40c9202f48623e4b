"""Round a layer's weights so that its outputs change least, rather than each weight.

Each rounding error is made up for in the weights still to be rounded (Frantar et al., 2022). With
the inputs' covariance H = L Lᵀ, a weight error E changes the outputs by |E L|², and shifts them by
E times the inputs' mean, which the bias takes back. Column j of E L holds only the errors from j
on, so going backwards each weight can cancel what came before it.
"""

import math
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

from . import layers

# Without VNNI, x86 adds two products in 16 bits and saturates. With weights within ±64 that sum
# always fits: 2 * 255 * 64 < 2^15.
LARGEST = 64
# Inputs make up for each other within blocks. These bound a block, and all moments of a layer.
_BLOCK, _MOMENTS = 2304, 2**24
_SAMPLES = 16384
# A channel with few weights has few to make up with, but some scales happen to suit it.
_MAX_SCALES, _WEIGHTS_TRIED = 64, 2**19
_SCALE_SPAN = (1.0, 1.25)
# What is added to the covariance's diagonal: of its mean, and of itself at one sample an input.
_DAMPING, _SHRINKING = 1e-3, 0.5
# Errors are passed on by one matrix product for this many inputs.
_PANEL = 64


@dataclass(frozen=True)
class Rounded:
    """The int8 `codes`, and for each output channel along `axis` its scale and its bias's shift."""

    codes: np.ndarray
    scale: np.ndarray
    shift: np.ndarray
    axis: int


class Rounding:
    """One layer's weights: `centre` on every batch of its inputs, then `observe` every batch."""

    def __init__(self, node: ir.Node, batch_count: int) -> None:
        self.node, self.weights = node, layers.weights(node)
        transposed = node.attributes.get_int("transB", 0)
        self.axis = 0 if node.op_type == "Conv" or transposed else 1
        self.groups = node.attributes.get_int("group", 1)
        self.width = self.weights.size // self.weights.shape[self.axis]
        most = min(_BLOCK, max(_MOMENTS // (self.groups * self.width), 1))
        self.blocks = math.ceil(self.width / most)
        size = math.ceil(self.width / self.blocks)
        self.moments = np.zeros((self.groups * self.blocks, size, size), "float32")
        self.mean = np.zeros((self.groups, 1, self.width), "float32")
        self.samples, self.per_batch = 0, math.ceil(min(_SAMPLES, 512 * size) / batch_count)
        self.random = np.random.default_rng(0)

    def centre(self, inputs: np.ndarray) -> None:
        samples = self._samples(inputs)
        self.samples += samples.shape[1]
        # A MatMul has no bias to take a shift, so its weights have to avoid one.
        if self.node.op_type != "MatMul":
            self.mean += (samples - self.mean).sum(1, keepdims=True) / self.samples

    def observe(self, inputs: np.ndarray) -> None:
        x = self._in_blocks(self._samples(inputs) - self.mean)
        self.moments += x.swapaxes(1, 2) @ x

    def _samples(self, inputs: np.ndarray) -> np.ndarray:
        """(groups, n, width): what the weights multiply at some random places."""
        convolves = self.node.op_type == "Conv"
        windows = self._windows(inputs) if convolves else np.atleast_2d(inputs)
        places = windows.shape[: max(inputs.ndim - 1, 1)]
        count = math.prod(places)
        chosen = self.random.choice(count, min(count, self.per_batch), replace=False)
        samples = windows[np.unravel_index(chosen, places)]
        return np.asarray(samples.reshape(-1, self.groups, self.width).swapaxes(0, 1))

    def _windows(self, inputs: np.ndarray) -> np.ndarray:
        """(rows, *places, channels, *kernel), as a view of the padded inputs."""
        options, kernel = self.node.attributes, self.weights.shape[2:]
        rank = len(kernel)
        strides, dilations = (options.get_ints(k, [1] * rank) for k in ("strides", "dilations"))
        spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
        pads = list(options.get_ints("pads", [0] * 2 * rank))
        if options.get_string("auto_pad", "").startswith("SAME"):
            sides = zip(inputs.shape[2:], spans, strides, strict=True)
            totals = [max(span - 1 - (side - 1) % stride, 0) for side, span, stride in sides]
            pads = [total // 2 for total in totals] + [total - total // 2 for total in totals]
        if any(pads):
            inputs = np.pad(inputs, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
        windows = sliding_window_view(inputs, spans, tuple(range(2, 2 + rank)))
        steps = [slice(None, None, step) for step in (1, 1, *strides, *dilations)]
        return np.moveaxis(windows[tuple(steps)], 1, 1 + rank)

    def _in_blocks(self, array: np.ndarray) -> np.ndarray:
        """(groups, n, width) as (groups * blocks, n, size), filled up with zeros."""
        size = self.moments.shape[1]
        filled = np.pad(array, [(0, 0), (0, 0), (0, self.blocks * size - self.width)])
        split = filled.reshape(self.groups, -1, self.blocks, size).swapaxes(1, 2)
        return np.ascontiguousarray(split).reshape(len(self.moments), -1, size)

    def rounded(self, least_scale: np.ndarray) -> Rounded:
        """Round at several scales, none under `least_scale`, and keep each channel's best."""
        by_channel = np.moveaxis(self.weights, self.axis, 0)
        exact = by_channel.reshape(-1, self.width)
        tries = int(np.clip(_WEIGHTS_TRIED // exact.size, 1, _MAX_SCALES))
        finest = np.maximum(np.abs(exact).max(1) / LARGEST, least_scale)
        scales = (finest[:, None] * np.linspace(*_SCALE_SPAN, tries)).astype("float32")
        steps = (exact[:, None] / scales[..., None]).reshape(self.groups, -1, self.width)
        codes, losses = _compensated(self._in_blocks(steps), self.moments, self.samples)
        losses = losses.reshape(self.groups, self.blocks, -1).sum(1).reshape(scales.shape)
        best = np.arange(len(exact)), (losses * np.square(scales, dtype="float64")).argmin(1)
        codes = codes.reshape(self.groups, self.blocks, *codes.shape[1:]).swapaxes(1, 2)
        codes, scale = codes.reshape(*scales.shape, -1)[best][:, : self.width], scales[best]
        errors = (exact - codes * scale[:, None]).reshape(self.groups, -1, self.width)
        codes = np.moveaxis(codes.reshape(by_channel.shape), 0, self.axis)
        shift = (errors * self.mean).sum(2).ravel()
        return Rounded(np.ascontiguousarray(codes, "int8"), scale, shift, self.axis)


def _compensated(
    weights: np.ndarray, moments: np.ndarray, samples: int
) -> tuple[np.ndarray, np.ndarray]:
    """Integers for `weights`, (blocks, outputs, size), and each output's squared error."""
    size = moments.shape[1]
    # The strongest inputs come last, so they are rounded first, with most left to make up for them.
    order = np.argsort(np.diagonal(moments, 0, 1, 2), 1)[:, :, None]
    blocks = np.arange(len(moments))[:, None, None]
    lower, power = _factored(moments[blocks, order, order.swapaxes(1, 2)], samples)
    exact = np.take_along_axis(weights.swapaxes(1, 2), order, 1)
    errors, losses = np.zeros_like(exact), np.zeros(weights.shape[:2])
    for stop in range(size, 0, -_PANEL):
        start = max(stop - _PANEL, 0)
        owed = lower[:, stop:, start:stop].swapaxes(1, 2) @ errors[:, stop:]
        for j in range(stop - 1, start - 1, -1):
            recent = lower[:, None, j + 1 : stop, j] @ errors[:, j + 1 : stop]
            target = exact[:, j] + owed[:, j - start] + recent[:, 0]
            code = np.rint(target).clip(-LARGEST, LARGEST)
            errors[:, j] = exact[:, j] - code
            losses += power[:, j, None] * np.square(target - code)
    codes = np.empty_like(weights)
    np.put_along_axis(codes.swapaxes(1, 2), order, np.rint(exact - errors), 1)
    return codes, losses


def _factored(moments: np.ndarray, samples: int) -> tuple[np.ndarray, np.ndarray]:
    """L and D of the damped moments, L D Lᵀ, where L has ones on its diagonal."""
    size = moments.shape[1]
    damped, diagonal = moments.astype("float64"), np.arange(size)
    power = damped[:, diagonal, diagonal]
    # Few samples show correlations that new inputs lack, so the diagonal then counts for more.
    extra = _SHRINKING * size / samples * power + _DAMPING * power.mean(1, keepdims=True)
    damped[:, diagonal, diagonal] += extra + np.finfo("float32").tiny
    lower = np.linalg.cholesky(damped)
    roots = lower[:, diagonal, diagonal]
    return (lower / roots[:, None]).astype("float32"), np.square(roots)
