"""Rewrites before and after quantisation that keep the graph on int8 kernels."""

from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript.rewriter.pattern import RewriteRule

from ..formats.onnx.passes import rewrite
from ..formats.onnx.passes.constants import array, rank
from .layers import is_layer, reads_rounded


def _initializer(op: Any, value: Any, name: str) -> Any:
    return op.initializer(ir.tensor(np.asarray(value, "float32")), name=name)


def _batch_norm(op: Any, x: Any, gamma: Any, beta: Any, mean: Any, variance: Any) -> Any:
    return op.BatchNormalization(x, gamma, beta, mean, variance, _outputs=["y"])


def _depthwise(op: Any, x: Any, y: Any, **state: Any) -> Any:
    """BatchNormalization has no int8 kernel, and a 1 x 1 depthwise convolution has."""
    gamma, beta, mean, variance = (
        np.asarray(array(state[k])) for k in ("gamma", "beta", "mean", "variance")
    )
    scale = gamma / np.sqrt(variance + y.producer().attributes.get_float("epsilon", 1e-5))
    kernel = _initializer(op, scale.reshape(-1, 1, 1, 1), f"{y.name}/kernel")
    bias = _initializer(op, beta - mean * scale, f"{y.name}/bias")
    return op.Conv(x, kernel, bias, group=len(scale), kernel_shape=[1, 1])


def _hard_sigmoid(op: Any, x: Any) -> Any:
    return op.HardSigmoid(x, _outputs=["y"])


def _clipped(op: Any, x: Any, y: Any) -> Any:
    """Nor has HardSigmoid. Add has, the output's range clips, and the Mul becomes a scale."""
    options = y.producer().attributes
    alpha, beta = options.get_float("alpha", 0.2), options.get_float("beta", 0.5)
    numbers = enumerate((beta / alpha, 0, 1 / alpha, alpha))
    shift, low, high, factor = (_initializer(op, n, f"{y.name}/{i}") for i, n in numbers)
    return op.Mul(op.Clip(op.Add(x, shift) if beta else x, low, high), factor)


def prepare(model: ir.Model) -> None:
    rules = [
        RewriteRule(_batch_norm, _depthwise, lambda _, x, **__: rank(x) == 4),
        RewriteRule(_hard_sigmoid, _clipped),
    ]
    rewrite(model, rules)
    for pool in [node for node in model.graph if node.op_type == "AveragePool"]:
        uses, copy = pool.outputs[0].uses(), ir.node("Identity", pool.outputs)
        pool.append(copy)
        for reader, index in uses:
            reader.replace_input_with(index, copy.outputs[0])
    for node in model.graph:
        # Values keep the name of the Keras layer that they came from; new nodes have none.
        if "/" not in (node.name or ""):
            node.name = node.outputs[0].name
    common.NameFixPass()(model)
    common.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    # Inference may have stopped short, and the quantiser skips a tensor of unknown type.
    for layer in filter(is_layer, model.graph):
        for value in filter(None, (layer.inputs[0], layer.outputs[0])):
            value.dtype = ir.DataType.FLOAT


def finish(model: ir.Model, unrounded: Collection[str | None]) -> None:
    """Tidy the quantiser's graph. The nodes named in `unrounded` keep their exact results."""
    for node in list(model.graph):
        if node.name in unrounded:
            _unround(node)
        if node.op_type == "Mul":
            _skip_rescaling(node)
        if is_layer(node) and reads_rounded(node):
            # onnxruntime quantises the weights of any layer that sits between int8 tensors when
            # it loads the file. A Sum of one input hides that from it.
            barrier = ir.node("Sum", [node.inputs[0]])
            node.prepend(barrier)
            node.replace_input_with(0, barrier.outputs[0])
    common.RemoveUnusedNodesPass()(model)
    common.NameFixPass()(model)


def _skip_rescaling(mul: ir.Node) -> None:
    """Where a constant factor only changes the scale, the integers are already right."""
    before, factor = (value.producer() if value else None for value in mul.inputs)
    after = next(iter(mul.outputs[0].consumers()), None)
    nodes = [node for node in (before, factor, after) if node]
    if [node.op_type for node in nodes] != ["DequantizeLinear"] * 2 + ["QuantizeLinear"]:
        return
    _, old, zero, code, step, origin, _, new, new_zero = (array(x) for n in nodes for x in n.inputs)
    if code is None or code.size != 1 or zero != new_zero or old is None or new is None:
        return
    integers = nodes[0].inputs[0]
    if integers and np.isclose(old * (code.astype(float) - origin) * step, new, 1e-4, 0):
        nodes[2].outputs[0].replace_all_uses_with(integers)


def _unround(node: ir.Node) -> None:
    for quantize in node.successors():
        for dequantize in quantize.successors():
            dequantize.resize_inputs(1)
            dequantize.replace_input_with(0, node.outputs[0])
            dequantize.op_type = "Identity"
