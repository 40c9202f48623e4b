"""Any library's array, tensor or table column as a NumPy array."""

import sys
from typing import Any, TypeAlias

import numpy as np
from keras import tree

from ..errors import InputError
from .sources import Nest

ArrayLike: TypeAlias = Any


def is_frame(data: object) -> bool:
    """Whether this is a pandas DataFrame. Nobody has one unless pandas is loaded."""
    return "pandas" in sys.modules and isinstance(data, sys.modules["pandas"].DataFrame)


def is_text(array: np.ndarray) -> bool:
    return array.dtype == object


def to_array(values: ArrayLike) -> np.ndarray:
    """Numbers in a numeric dtype, and text as objects."""
    # Attributes tell the kinds apart, so that no library is imported only to ask.
    if hasattr(values, "row_splits"):
        raise InputError("The data is ragged. Pad it, as with dataset.padded_batch.")
    if hasattr(values, "dense_shape"):
        values = sys.modules["tensorflow"].sparse.to_dense(values)
    elif hasattr(values, "toarray"):
        values = values.toarray()
    elif hasattr(values, "detach"):
        values = values.detach().cpu()
        # NumPy cannot take PyTorch's bfloat16.
        values = values.float() if str(values.dtype) == "torch.bfloat16" else values
    array = np.asarray(values)
    if array.dtype.name == "bfloat16":
        return array.astype("float32")
    if array.dtype.kind not in "OSUT":
        return array
    if hasattr(values, "isna"):
        array = np.where(values.isna(), np.nan, array)
    return _objects(array.astype(object))


def _objects(array: np.ndarray) -> np.ndarray:
    others = [item for item in array.flat if not isinstance(item, str | bytes)]
    if not others:
        return np.array([_decoded(item) for item in array.flat], object).reshape(array.shape)
    if len(others) < array.size:
        raise InputError(
            f"The data has {others[0]!r} among text. Fill missing text, as with fillna(''), and "
            "give numbers and text to separate inputs."
        )
    try:
        return array.astype("float64")
    except (TypeError, ValueError) as error:
        raise InputError(
            f"The data holds {type(others[0]).__name__} objects. Pass numbers or text."
        ) from error


def _decoded(item: str | bytes) -> str | bytes:
    try:
        return item.decode() if isinstance(item, bytes) else item
    except UnicodeDecodeError:
        # Not text: a string input may also take an encoded image.
        return item


def indexable(values: ArrayLike) -> ArrayLike:
    """`values` in a form that `take` can read. Tables, sparse matrices and files stay unread."""
    if not hasattr(values, "shape") or len(values.shape) == 0:
        raise InputError(
            f"Expected an array with one row for each example. Received: {type(values).__name__}"
        )
    if hasattr(values, "tocsr"):
        return values.tocsr()
    # Of the things with a shape, only tensors do not all take an array of row numbers.
    is_tensor = hasattr(values, "numpy") or not hasattr(values, "__getitem__")
    return to_array(values) if is_tensor and not hasattr(values, "iloc") else values


def take(values: ArrayLike, rows: np.ndarray) -> np.ndarray:
    return to_array(values.iloc[rows] if hasattr(values, "iloc") else values[rows])


def with_arrays(data: Nest) -> Nest:
    """`data`, with its plain lists of numbers or text as arrays."""

    def as_array(node: Nest) -> np.ndarray | None:
        return np.asarray(node) if isinstance(node, list) and not _holds_arrays(node) else None

    try:
        return tree.traverse(as_array, data)
    except ValueError as error:
        raise InputError("The data's lists differ in length. Pad them.") from error


def _holds_arrays(data: Nest) -> bool:
    if isinstance(data, list | tuple):
        return any(map(_holds_arrays, data[:1]))
    return isinstance(data, dict) or len(getattr(data, "shape", ())) > 0
