"""Say which layer ONNX cannot express, why, and what to do about it."""

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import onnx
import onnx_ir as ir
import tensorflow as tf

from keras_bn import InputError

from ...errors import gist
from ...model import Inputs
from ..origins import origins
from ..tracing import inner_functions_inlined, run_with
from .runtime import RUNTIME_ERRORS

# The type of a node whose conversion failed. Its attributes give the `op` and the `cause`.
REFUSED = "Refused"
NO_COMPLEX = "ONNX has no complex numbers"
NO_STRING_HASH = "ONNX cannot hash strings"
_OTHER_FORMAT = "Export with --format saved_model (formats=['saved_model']), or {}."
_REPLACE = _OTHER_FORMAT.format("replace that layer")
_PYTHON = "Write that layer with keras.ops or TensorFlow's ops, since no format stores Python code."
_TEXT = _OTHER_FORMAT.format("apply that layer before the model, and feed the model its integers")


class Inexpressible(Exception):
    """`node`, if known, has no right form in ONNX."""

    def __init__(self, node: ir.Node | None, cause: str, remedy: str = _REPLACE) -> None:
        super().__init__(cause)
        self.node, self.remedy = node, remedy


def _refusal(node: ir.Node) -> Inexpressible:
    kind = node.attributes.get_string("op", node.op_type)
    if "PyFunc" in kind:
        return Inexpressible(node, f"it calls back into Python ({kind}).", _PYTHON)
    if kind == "Complex":
        return Inexpressible(node, f"{NO_COMPLEX}. Return the real and imaginary parts instead.")
    remedy = _TEXT if "String" in kind or "Regex" in kind or kind == "SparseCross" else _REPLACE
    if cause := node.attributes.get_string("cause", ""):
        return Inexpressible(node, f"it uses {kind}, and {cause}.", remedy)
    return Inexpressible(node, f"it uses {kind}, for which ONNX has no op.", remedy)


def refuse_unconverted(graph: ir.Graph) -> None:
    """Raise `Inexpressible` for the first node that is no ONNX op."""
    nodes = ir.traversal.RecursiveGraphIterator(graph)
    left = [node for node in nodes if not onnx.defs.has(node.op_type, node.domain)]
    # These only hold data for a later node, which says better what the layer does.
    left.sort(key=lambda node: node.op_type in ("Complex", "HashTableV2", "TensorListReserve"))
    if left:
        raise _refusal(left[0])


def _makers(model: keras.Model, inputs: Inputs) -> dict[str, str]:
    """The layer behind each op's name, from another trace."""

    def function(*x: tf.Tensor) -> Any:
        return run_with(model, inputs.pack(x), lambda variable: variable.value)

    with inner_functions_inlined():
        return origins(model, function, *(port.spec for port in inputs.ports)).ops


def _downstream(node: ir.Node | None) -> Iterator[str]:
    """tf2onnx names its own nodes freely. The last one made for an op carries that op's name."""
    while node is not None:
        yield node.name or ""
        node = next(iter(node.successors()), None)


@contextlib.contextmanager
def explained(model: keras.Model, inputs: Inputs) -> Iterator[None]:
    """Turn a failure to convert into an `InputError` with the layer, the cause and a remedy."""
    try:
        yield
    except (Inexpressible, *RUNTIME_ERRORS) as error:
        refusal = error if isinstance(error, Inexpressible) else Inexpressible(None, gist(error))
        makers, culprit = _makers(model, inputs), f"Model {model.name!r}"
        for text in (*_downstream(refusal.node), str(error)):
            if names := [name for name in makers if name in text]:
                culprit = makers[max(names, key=len)]
                break
        raise InputError(
            f"{culprit} cannot be written as ONNX: {refusal}\n{refusal.remedy}"
        ) from error
