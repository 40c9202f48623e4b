"""Write QDQ files with our ranges and rounded weights, through onnxruntime's quantiser."""

import contextlib
import logging
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes import common
from onnxruntime.quantization import QDQQuantizer, QuantType, TensorData

from ..formats.onnx.passes.constants import array
from ..formats.onnx.runtime import session
from ..progress import Progress
from . import layers, passes
from .ranges import Histogram
from .rounding import Rounding

Feed = dict[str, np.ndarray]

# A bias is stored in 32 bits, in steps of the input's scale times the weights'.
_LARGEST_BIAS = 2**27
# Moving one value takes about as long as this many multiplications.
_TIME_PER_VALUE = 32


class Quantizer:
    """Calibrates once, then writes int8 files with any choice of the layers in int8.

    Attributes:
        times: For each layer that can be int8, by node name, an estimate of its float32 time.
        last: The layers that always stay float32.
    """

    def __init__(self, source: Path, feeds: list[Feed], progress: Progress) -> None:
        self.model = ir.load(source)
        passes.prepare(self.model)
        graph = self.model.graph
        last = layers.last_convolutions(graph)
        found = [node for node in graph if layers.is_layer(node) and node not in last]
        self.last = [str(node.name) for node in last]
        self.times = {str(node.name): 0.0 for node in found}
        self.ranges: dict[str, tuple[float, float]] = {}
        self.weights: dict[str, tuple[np.ndarray, np.ndarray, int]] = {}
        if found:
            self._calibrate(found, feeds, progress)

    def _calibrate(self, found: list[ir.Node], feeds: list[Feed], progress: Progress) -> None:
        nodes = layers.int8_nodes(self.model.graph, found)
        ends = (value for node in nodes for value in (*node.inputs, *node.outputs))
        activations = [v for v in ends if v and v.dtype == ir.DataType.FLOAT and array(v) is None]
        histograms = {str(value.name): Histogram() for value in activations}
        roundings = {_input(n, 1): Rounding(n, array(n.inputs[1]), len(feeds)) for n in found}
        run = _tapped(self.model, list(histograms))
        progress("Measuring activations for int8")
        for tensors in map(run, feeds):
            for name, histogram in histograms.items():
                histogram.widen(tensors[name])
            for node in found:
                rounding, given = roundings[_input(node, 1)], tensors[_input(node, 0)]
                rounding.observe(given)
                made = tensors[str(node.outputs[0].name)].size
                moved = _TIME_PER_VALUE * (given.size + made)
                self.times[str(node.name)] += made * rounding.width + moved
        progress("Choosing int8 ranges")
        for tensors in map(run, feeds):
            for name, histogram in histograms.items():
                histogram.count(tensors[name])
        self.ranges = {name: histogram.best_range() for name, histogram in histograms.items()}
        progress("Rounding weights for int8")
        for name, rounding in roundings.items():
            least = np.float32(1e-20)
            for node in found:
                if _input(node, 1) == name and len(node.inputs) > 2:
                    low, high = self.ranges[_input(node, 0)]
                    bias = np.abs(array(node.inputs[2])).ravel()
                    least = np.maximum(least, bias / _LARGEST_BIAS * 255 / (high - low))
            self.weights[name] = (*rounding.rounded(least), rounding.axis)

    def write(self, path: Path, int8_layers: Collection[str]) -> None:
        """Write the file in which, of all layers, just these are int8."""
        model = self.model.clone()
        chosen = [node for node in model.graph if node.name in int8_layers]
        nodes = layers.int8_nodes(model.graph, chosen)
        unrounded = [node.name for node in layers.float32_products(nodes)]
        stored: dict[str, ir.Value] = {}
        for node in chosen:
            name = _input(node, 1)
            if name not in stored:
                stored[name] = _dequantized(node, name, *self.weights[name])
            node.replace_input_with(1, stored[name])
        common.RemoveUnusedNodesPass()(model)
        ranges = {
            name: TensorData(lowest=np.float32(low), highest=np.float32(high))
            for name, (low, high) in self.ranges.items()
        }
        with _no_advice():
            quantized = QDQQuantizer(
                ir.to_proto(model),
                per_channel=True,
                reduce_range=False,
                weight_qType=QuantType.QInt8,
                activation_qType=QuantType.QUInt8,
                tensors_range=ranges,
                nodes_to_quantize=[node.name for node in nodes],
                nodes_to_exclude=[],
                op_types_to_quantize={node.op_type for node in nodes},
                extra_options={},
            ).quantize_model()
        model = ir.from_proto(quantized)
        model.graph.sort()
        passes.finish(model, unrounded)
        ir.save(model, path)


def _input(node: ir.Node, index: int) -> str:
    value = node.inputs[index]
    return str(value and value.name)


def _tapped(model: ir.Model, names: list[str]) -> Callable[[Feed], Feed]:
    """A function that runs the model and returns these tensors."""
    proto = ir.to_proto(model)
    del proto.graph.output[:]
    proto.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    runtime = session(proto.SerializeToString())
    return lambda feed: dict(zip(names, runtime.run(names, feed), strict=True))


def _dequantized(
    reader: ir.Node, name: str, codes: np.ndarray, scale: np.ndarray, axis: int
) -> ir.Value:
    """Put rounded weights into the graph. The quantiser leaves such weights as they are."""
    parts = {"codes": codes, "scale": scale, "zero": np.zeros(len(scale), "int8")}
    values = [ir.val(f"{name}/{k}", const_value=ir.tensor(part)) for k, part in parts.items()]
    result = ir.val(f"{name}/rounded", ir.DataType.FLOAT, codes.shape)
    node = ir.node("DequantizeLinear", values, {"axis": axis}, outputs=[result], name=result.name)
    reader.prepend(node)
    for value in values:
        node.graph.register_initializer(value)
    return result


@contextlib.contextmanager
def _no_advice() -> Iterator[None]:
    """The quantiser logs advice on the root logger, and sets up a handler if there is none."""
    root, handler, before = logging.getLogger(), logging.NullHandler(), logging.root.manager.disable
    root.addHandler(handler)
    logging.disable(logging.WARNING)
    try:
        yield
    finally:
        logging.disable(before)
        root.removeHandler(handler)
