"""Write a QDQ file from a calibrated graph. onnxruntime's quantiser places the Q and DQ nodes."""

from collections.abc import Collection
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common
from onnxruntime.quantization import QDQQuantizer, QuantType
from onnxruntime.quantization.calibrate import TensorData

from . import layers, passes
from .calibration import Calibration
from .rounding import Rounded


def write_qdq(
    calibrated: ir.Model, calibration: Calibration, int8_layers: Collection[str], path: Path
) -> None:
    """Write the file in which, of all layers, just those named are int8."""
    model = calibrated.clone()
    chosen = [node for node in model.graph if node.name in int8_layers]
    nodes = layers.int8_nodes(model.graph, chosen)
    unrounded = [node.name for node in layers.unrounded(nodes)]
    stored: dict[str, ir.Value] = {}
    for node in chosen:
        name = layers.input_name(node, 1)
        kernel = calibration.kernels[name]
        if name not in stored:
            stored[name] = _dequantized(node, name, kernel)
        node.replace_input_with(1, stored[name])
        if node.op_type != "MatMul":
            layers.set_constant(node, 2, layers.bias(node) + kernel.shift)
    common.RemoveUnusedNodesPass()(model)
    quantizer = QDQQuantizer(
        ir.to_proto(model),
        per_channel=True,
        reduce_range=False,
        weight_qType=QuantType.QInt8,
        activation_qType=QuantType.QUInt8,
        tensors_range={
            name: TensorData(lowest=np.float32(low), highest=np.float32(high))
            for name, (low, high) in calibration.ranges.items()
        },
        nodes_to_quantize=[node.name for node in nodes],
        nodes_to_exclude=[],
        op_types_to_quantize={node.op_type for node in nodes},
        extra_options={},
    )
    model = ir.from_proto(quantizer.quantize_model())
    model.graph.sort()
    passes.finish(model, unrounded)
    ir.save(model, path)


def _dequantized(reader: ir.Node, name: str, kernel: Rounded) -> ir.Value:
    """Put a rounded kernel into the graph. The quantiser leaves such weights as they are."""
    result = ir.val(f"{name}/rounded", ir.DataType.FLOAT, kernel.codes.shape)
    node = ir.node(
        "DequantizeLinear", [], {"axis": kernel.axis}, outputs=[result], name=result.name
    )
    reader.prepend(node)
    for index, part in enumerate((kernel.codes, kernel.scale, np.zeros_like(kernel.scale, "int8"))):
        layers.set_constant(node, index, part)
    return result
