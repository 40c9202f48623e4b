"""onnxruntime's static quantiser, set up for a folded model."""

import contextlib
import logging
from collections.abc import Collection, Iterator
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType, quantize_static

from . import passes

WEIGHTED = ("Conv", "Gemm", "MatMul")
# Ops with an int8 kernel, or that only move values. Softmax stays float32: 8 bits make ties.
_OPS = [
    *(*WEIGHTED, "Relu", "Clip", "Add", "Mul", "Concat", "Sigmoid", "Pad", "Resize"),
    *("MaxPool", "AveragePool", "GlobalAveragePool", "Transpose", "Reshape", "Flatten"),
]

Feed = dict[str, np.ndarray]


class Reader(CalibrationDataReader):
    def __init__(self, feeds: list[Feed]) -> None:
        self.feeds = iter(feeds)

    def get_next(self) -> Feed | None:
        return next(self.feeds, None)


class Quantizer:
    """Calibrates once, then writes int8 files with any choice of layers left in float32."""

    def __init__(self, source: Path, scratch: Path, feeds: list[Feed]) -> None:
        self.feeds, self.prepared, self.ranges = (
            feeds,
            scratch / "float.onnx",
            scratch / "ranges.json",
        )
        model = ir.load(source)
        passes.prepare(model)
        common.NameFixPass()(model)
        ir.save(model, self.prepared)
        # Each layer is a node with weights, and the nodes after it up to the next such node.
        self.layers: dict[str, list[str]] = {}
        owners: dict[ir.Node | None, str] = {}
        self.preprocessing = []
        for node in model.graph:
            sources = [owners[x.producer()] for x in node.inputs if x and x.producer() in owners]
            weights = (
                node.op_type in WEIGHTED and node.inputs[1] and node.inputs[1].is_initializer()
            )
            if weights or sources:
                owners[node] = str(node.name) if weights else sources[0]
                self.layers.setdefault(owners[node], []).append(str(node.name))
            else:
                self.preprocessing.append(str(node.name))

    def write(self, path: Path, float32_layers: Collection[str]) -> None:
        kept = [name for layer in float32_layers for name in self.layers[layer]]
        with _no_advice():
            quantize_static(
                self.prepared,
                path,
                Reader(self.feeds),
                quant_format=QuantFormat.QDQ,
                op_types_to_quantize=_OPS,
                per_channel=True,
                activation_type=QuantType.QUInt8,
                weight_type=QuantType.QInt8,
                # Without VNNI, x86 adds two products in 16 bits and saturates. With 7-bit weights
                # that sum always fits: 2 * 255 * 64 < 2^15.
                reduce_range=True,
                nodes_to_exclude=kept + self.preprocessing,
                calibration_cache_path=self.ranges,
                # A nearly dead channel would get a scale so small that its bias overflows int32.
                extra_options={"MinimumRealRange": 1e-4},
            )
        model = ir.load(path)
        passes.finish(model, float32_layers)
        ir.save(model, path)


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
