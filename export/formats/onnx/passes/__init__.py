"""Rewrite tf2onnx's output into the standard ops that onnxruntime runs fastest.

onnxruntime's own basic level does the general work: it folds constants, cancels transposes and
fuses biases. tf2onnx's optimiser is slower at that, and crashes on some graphs.
"""

import tempfile
from pathlib import Path

import onnx
import onnx_ir as ir
from onnx_ir.passes import common
from onnxscript.optimizer import fold_constants
from onnxscript.rewriter import RewriteRuleSet
from onnxscript.rewriter.pattern import RewriteRule

from ..runtime import OUTSIDE_BYTES, Level, session
from . import activations, einsums, gathers, normalization, pooling, transposes
from .constants import array
from .names import name_apart
from .squeezes import sink_squeezes
from .windows import mend_windows


def rewrite(model: ir.Model, rules: list[RewriteRule]) -> None:
    RewriteRuleSet(rules, commute=True).apply_to_model(model)
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.RemoveUnusedNodesPass()(model)
    name_apart(model.graph)


def _makes_integers(node: ir.Node) -> bool:
    integers = (ir.DataType.INT32, ir.DataType.INT64)
    return all(value is None or value.dtype in integers for value in node.inputs)


def _constants_last(graph: ir.Graph) -> None:
    """onnxruntime fuses a constant into a convolution only if it is the second operand."""
    for node in graph:
        if node.op_type in ("Add", "Mul") and array(node.inputs[0]) is not None:
            for index, value in enumerate(node.inputs[::-1]):
                node.replace_input_with(index, value)


def _simplified(model: ir.Model, scratch: Path) -> ir.Model:
    """The weights go to onnxruntime and back in files of their own, which spares four copies."""
    before, after = scratch / "before.onnx", scratch / "after.onnx"
    ir.save(model, before, external_data="before.data", size_threshold_bytes=OUTSIDE_BYTES)
    session(before, Level.ORT_ENABLE_BASIC, save_to=after, weights_to="after.data")
    return ir.load(after, format="protobuf")


def optimise(model: ir.Model, path: Path) -> None:
    """Write the optimised `model` to `path`."""
    common.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    common.IdentityEliminationPass()(model)
    # Axes and pads arrive as casts of constants, which hide them from the patterns below.
    fold_constants(model, should_fold=_makes_integers)
    common.ShapeInferencePass(check_type=False, strict_mode=False)(model)
    mend_windows(model.graph)
    _constants_last(model.graph)
    sink_squeezes(model.graph)
    rewrite(model, [*activations.RULES, *einsums.RULES, *pooling.EARLY_RULES])
    # Windows cannot delete a file that is still mapped; it then goes with the staging folder.
    with tempfile.TemporaryDirectory(dir=path.parent, ignore_cleanup_errors=True) as scratch:
        model = _simplified(model, Path(scratch))
        common.ShapeInferencePass(check_type=False, strict_mode=False)(model)
        rewrite(model, [*gathers.RULES, *normalization.RULES, *pooling.RULES, *transposes.RULES])
        # onnxruntime lists all its own domains, used or not.
        common.RemoveUnusedOpsetsPass()(model)
        proto = ir.to_proto(model)
        onnx.load_external_data_for_model(proto, scratch)
    onnx.save(proto, path, format="protobuf")
