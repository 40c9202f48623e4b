"""Round a layer's weights so that its outputs change least, rather than each weight.

Each rounding error is made up for in the weights still to be rounded (Frantar et al., 2022). With
the inputs' second moments H = L Lᵀ, a weight error E changes the outputs by |E L|². Column j of
E L holds only the errors from j on, so going backwards each weight can cancel what came before.
"""

import math

import numpy as np
import onnx_ir as ir
from numpy.lib.stride_tricks import sliding_window_view

# Without VNNI, x86 adds two products in 16 bits and saturates. With weights within ±64 that sum
# always fits: 2 * 255 * 64 < 2^15.
LARGEST = 64
# Inputs make up for each other within blocks. These bound a block, and all moments of a layer.
_BLOCK, _MOMENTS = 2304, 2**24
_SAMPLES = 16384
_DAMPING = 0.01
_SHRINK = 0.1
_PANEL = 64


class Rounding:
    """One layer's weights, and the second moments of the inputs that they multiply."""

    def __init__(self, node: ir.Node, weights: np.ndarray, batch_count: int) -> None:
        self.node, self.weights = node, weights
        transposed = node.op_type == "Conv" or node.attributes.get_int("transB", 0)
        self.axis = 0 if transposed else 1
        self.groups = node.attributes.get_int("group", 1)
        self.width = weights.size // weights.shape[self.axis]
        most = min(_BLOCK, max(_MOMENTS // (self.groups * self.width), 1))
        self.blocks = math.ceil(self.width / most)
        size = math.ceil(self.width / self.blocks)
        self.moments = np.zeros((self.groups * self.blocks, size, size), "float32")
        self.samples, self.per_batch = 0, math.ceil(min(_SAMPLES, 256 * size) / batch_count)
        self.random = np.random.default_rng(0)

    def observe(self, inputs: np.ndarray) -> None:
        """Add a batch of the layer's inputs."""
        if self.node.op_type == "Conv":
            windows = self._windows(inputs)
            places = windows.shape[: inputs.ndim - 1]
        else:
            windows, places = inputs, inputs.shape[:-1]
        count = math.prod(places)
        chosen = self.random.choice(count, min(count, self.per_batch), replace=False)
        samples = windows[np.unravel_index(chosen, places or (1,))]
        x = self._in_blocks(samples.reshape(-1, self.groups, self.width).swapaxes(0, 1))
        self.moments += x.swapaxes(1, 2) @ x
        self.samples += len(chosen)

    def _windows(self, inputs: np.ndarray) -> np.ndarray:
        """(rows, *places, channels, *kernel), as a view of the padded inputs."""
        options, kernel = self.node.attributes, self.weights.shape[2:]
        rank = len(kernel)
        strides, dilations = (options.get_ints(k, [1] * rank) for k in ("strides", "dilations"))
        spans = [(size - 1) * step + 1 for size, step in zip(kernel, dilations, strict=True)]
        pads = options.get_ints("pads", [0] * 2 * rank)
        if options.get_string("auto_pad", "").startswith("SAME"):
            pads = [(span - 1) // 2 for span in spans] + [span // 2 for span in spans]
        padded = np.pad(inputs, [(0, 0), (0, 0), *zip(pads[:rank], pads[rank:], strict=True)])
        windows = sliding_window_view(padded, spans, tuple(range(2, 2 + rank)))
        steps = [slice(None, None, step) for step in (1, 1, *strides, *dilations)]
        return np.moveaxis(windows[tuple(steps)], 1, 1 + rank)

    def _in_blocks(self, array: np.ndarray) -> np.ndarray:
        """(groups, n, width) as (groups * blocks, n, size), filled up with zeros."""
        size = self.moments.shape[1]
        filled = np.pad(array, [(0, 0), (0, 0), (0, self.blocks * size - self.width)])
        split = filled.reshape(self.groups, -1, self.blocks, size).swapaxes(1, 2)
        return np.ascontiguousarray(split).reshape(len(self.moments), -1, size)

    def rounded(self, least_scale: np.ndarray | float) -> tuple[np.ndarray, np.ndarray]:
        """The int8 weights, and the scale of each output channel."""
        by_channel = np.moveaxis(self.weights, self.axis, 0)
        matrix = by_channel.reshape(-1, self.width)
        scale = np.maximum(np.abs(matrix).max(1) / LARGEST, least_scale).astype("float32")
        steps = (matrix / scale[:, None]).reshape(self.groups, -1, self.width)
        codes = _compensated(self._in_blocks(steps), self.moments, self.samples)
        joined = codes.reshape(self.groups, self.blocks, *codes.shape[1:]).swapaxes(1, 2)
        kept = joined.reshape(len(matrix), -1)[:, : self.width].reshape(by_channel.shape)
        return np.ascontiguousarray(np.moveaxis(kept, 0, self.axis), "int8"), scale


def _compensated(weights: np.ndarray, moments: np.ndarray, samples: int) -> np.ndarray:
    """Integers for `weights`, (blocks, outputs, size), given `moments`, (blocks, size, size)."""
    codes = np.empty_like(weights)
    size = moments.shape[1]
    # The strongest inputs come last, so they are rounded first, with most left to make up for them.
    order = np.argsort(np.diagonal(moments, 0, 1, 2), 1)
    blocks = np.arange(len(moments))[:, None, None]
    lower = _cholesky(moments[blocks, order[:, :, None], order[:, None, :]], samples)
    exact = np.take_along_axis(weights.swapaxes(1, 2), order[:, :, None], 1)
    errors = np.zeros_like(exact)
    for stop in range(size, 0, -_PANEL):
        start = max(stop - _PANEL, 0)
        owed = lower[:, stop:, start:stop].swapaxes(1, 2) @ errors[:, stop:]
        for j in range(stop - 1, start - 1, -1):
            recent = lower[:, None, j + 1 : stop, j] @ errors[:, j + 1 : stop]
            target = exact[:, j] + owed[:, j - start] + recent[:, 0]
            errors[:, j] = exact[:, j] - np.rint(target).clip(-LARGEST, LARGEST)
    np.put_along_axis(codes.swapaxes(1, 2), order[:, :, None], np.rint(exact - errors), 1)
    return codes


def _cholesky(moments: np.ndarray, samples: int) -> np.ndarray:
    """The damped moments' lower factor, each column divided by its diagonal entry."""
    size = moments.shape[1]
    damped, diagonal = moments.astype("float64"), np.arange(size)
    power = damped[:, diagonal, diagonal]
    # Few samples show correlations that new inputs lack, so the diagonal then counts for more.
    extra = _SHRINK * size / samples * power + _DAMPING * power.mean(1, keepdims=True)
    damped[:, diagonal, diagonal] += extra + np.finfo("float32").tiny
    lower = np.linalg.cholesky(damped)
    return np.asarray(lower / lower[:, None, diagonal, diagonal], "float32")
