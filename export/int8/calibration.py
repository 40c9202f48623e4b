"""Run the float32 graph on the calibration rows, to learn its ranges and round its weights."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from ..formats.onnx.passes.constants import array
from ..formats.onnx.runtime import session
from ..progress import Progress
from . import channels, layers
from .layers import input_name
from .ranges import Histogram
from .rounding import Rounded, Rounding

Tensors = dict[str, np.ndarray]

_TENSOR_BYTES = 2**27
# A bias is stored in 32 bits, in steps of the input's scale times the weights'.
_LARGEST_BIAS, _LEAST_SCALE = 2**27, 1e-20
# Moving one value takes about as long as this many multiplications.
_TIME_PER_VALUE = 32


@dataclass(frozen=True)
class Calibration:
    """By name: each activation's range, each kernel rounded, and each layer's float32 time.

    The times are estimates, so that the same data always gives the same file.
    """

    ranges: dict[str, tuple[float, float]]
    kernels: dict[str, Rounded]
    times: dict[str, float]


def calibrate(
    model: ir.Model, found: list[ir.Node], feeds: list[Tensors], progress: Progress
) -> Calibration:
    """Calibrate the layers `found`. Some weights of `model` are rescaled, to the same effect."""
    progress("Measuring activations for int8")
    _balance_channels(model, found, feeds)
    nodes = layers.int8_nodes(model.graph, found)
    ends = (value for node in nodes for value in (*node.inputs, *node.outputs))
    activations = [v for v in ends if v and v.dtype == ir.DataType.FLOAT and array(v) is None]
    histograms = {str(value.name): Histogram() for value in activations}
    batches = _Tapped(model, histograms, feeds)
    # Layers that share a kernel share its rounding.
    roundings = {input_name(node, 1): Rounding(node, len(batches.feeds)) for node in found}
    times = {str(node.name): 0.0 for node in found}
    for tensors in batches:
        for name, histogram in histograms.items():
            histogram.widen(tensors[name])
        for node in found:
            rounding, given = roundings[input_name(node, 1)], tensors[input_name(node, 0)]
            rounding.centre(given)
            made = tensors[str(node.outputs[0].name)].size
            times[str(node.name)] += made * rounding.width + _TIME_PER_VALUE * (given.size + made)
    progress("Choosing int8 ranges")
    for tensors in batches:
        for name, histogram in histograms.items():
            histogram.count(tensors[name])
        for node in found:
            roundings[input_name(node, 1)].observe(tensors[input_name(node, 0)])
    ranges = {name: histogram.best_range() for name, histogram in histograms.items()}
    progress("Rounding weights for int8")
    least = dict.fromkeys(roundings, np.array(_LEAST_SCALE))
    for node in found:
        (low, high), name = ranges[input_name(node, 0)], input_name(node, 1)
        fitting = np.abs(layers.bias(node)) / _LARGEST_BIAS * 255 / (high - low)
        least[name] = np.maximum(least[name], fitting)
    kernels = {name: roundings.pop(name).rounded(scale) for name, scale in least.items()}
    return Calibration(ranges, kernels, times)


def _balance_channels(model: ir.Model, found: list[ir.Node], feeds: list[Tensors]) -> None:
    pairs = {input_name(pair[1], 0): pair for pair in channels.pairs(found)}
    peaks = dict.fromkeys(pairs, np.zeros(1))
    for tensors in _Tapped(model, pairs, feeds) if pairs else ():
        for name, x in tensors.items():
            peaks[name] = np.maximum(peaks[name], np.abs(x).max((0, *range(2, x.ndim))))
    for name, pair in pairs.items():
        channels.balance(*pair, peaks[name])


class _Tapped:
    """Yields the tensors of these names, for a few rows at a time. It can be read many times."""

    def __init__(self, model: ir.Model, names: Iterable[str], feeds: list[Tensors]) -> None:
        proto, self.names = ir.to_proto(model), list(names)
        del proto.graph.output[:]
        proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self.names)
        self.runtime, self.feeds = session(proto.SerializeToString()), feeds
        if not isinstance(self.runtime.get_inputs()[0].shape[0], int):
            one_row = self._run(_cut(feeds[0], 1)[0])
            rows = max(_TENSOR_BYTES // sum(x.nbytes for x in one_row.values()), 1)
            self.feeds = [part for feed in feeds for part in _cut(feed, rows)]

    def __iter__(self) -> Iterator[Tensors]:
        return map(self._run, self.feeds)

    def _run(self, feed: Tensors) -> Tensors:
        # A model may mask missing values only after its first layer.
        found = (
            x if np.isfinite(x.sum()) else np.nan_to_num(x, posinf=0, neginf=0)
            for x in self.runtime.run(self.names, feed)
        )
        return dict(zip(self.names, found, strict=True))


def _cut(feed: Tensors, rows: int) -> list[Tensors]:
    starts = range(0, len(next(iter(feed.values()))), rows)
    return [{name: x[start : start + rows] for name, x in feed.items()} for start in starts]
