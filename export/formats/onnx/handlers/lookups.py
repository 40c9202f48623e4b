"""Lookup tables."""

import numpy as np
from onnx import TensorProto

from ..graph_edits import Tables
from .tensors import Builder, Call, Tensor, op


def positions(x: Tensor, keys: np.ndarray) -> Tensor:
    """Where each string or integer stands in `keys`, or `len(keys)` if it is not there."""
    if not len(keys):
        return op("Expand", np.int64(0), op("Shape", x))
    kind = "string" if keys.dtype == object else "int64"
    attributes = {
        f"keys_{kind}s": keys.tolist(),
        "values_int64s": list(range(len(keys))),
        "default_int64": len(keys),
    }
    node = x.graph.make_node(
        "LabelEncoder",
        [x.name if kind == "string" else x.cast("int64").name],
        attributes,
        domain="ai.onnx.ml",
        dtypes=[TensorProto.INT64],
        shapes=[x.graph.get_shape(x.name)],
    )
    return Tensor(x.graph, node.output[0])


def builders(tables: Tables) -> dict[str, Builder]:
    def find(call: Call, _: Tensor, x: Tensor, default: Tensor) -> Tensor:
        keys, values = tables[call.node.inputs[0].name]
        return default.constant([*values, default.fixed("default value")]).at(positions(x, keys))

    return {"LookupTableFindV2": find}
