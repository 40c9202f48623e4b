"""Which columns of a table feed which input."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from ..errors import InputError
from .fitting import Input, Signature
from .sources import Nest
from .tensors import is_text, to_array

if TYPE_CHECKING:
    from pandas import DataFrame

_NAMES_SHOWN = 12


@dataclass(frozen=True)
class Layout:
    """Column positions: one for an input that is matched by name, a list for a vector."""

    inputs: list[int | list[int]]
    label: int | None


def layout(names: Sequence[str], signature: Signature, label: str | None, table: str) -> Layout:
    """Match the columns `names` to the inputs. `table` is what a message calls them."""
    label_at = None if label is None else _find(label, names, table)
    if label is not None and label_at is None:
        raise InputError(f"{table} has no column {label!r} for the labels: {_listed(names)}.")
    found = [_find(name, names, table) for name in signature.names]
    first, *others = signature.inputs
    if not others and (found == [None] or _width(first) != 1):
        return Layout([_vector(names, label_at, first, table)], label_at)
    if missing := [name for name, at in zip(signature.names, found, strict=True) if at is None]:
        raise InputError(
            f"{table} has no column for the input(s) {missing}: {_listed(names)}. "
            "Its first row must name the columns after the model's inputs."
        )
    if wide := [wanted for wanted in signature.inputs if _width(wanted) not in (1, None)]:
        raise InputError(
            f"Input {wide[0].name!r} takes the shape {wide[0].shape}, which one column of a table "
            "cannot fill. Pass arrays, or an .npz file."
        )
    # A subclassed model may have been built on columns of shape (rows, 1).
    columns: list[int | list[int]] = [
        [at] if len(wanted.shape or ()) > 1 else at
        for wanted, at in zip(signature.inputs, found, strict=True)
        if at is not None
    ]
    return Layout(columns, label_at)


def _width(wanted: Input) -> int | None:
    """How many values a row of this input has, if that is known."""
    if wanted.shape is None or None in wanted.shape[1:]:
        return None
    return int(np.prod([size or 1 for size in wanted.shape[1:]]))


def _find(name: str, names: Sequence[str], table: str) -> int | None:
    """The column of exactly this name, else the one that differs in case or outer spaces."""
    exact = [at for at, other in enumerate(names) if other == name]
    alike = [at for at, other in enumerate(names) if other.strip().lower() == name.lower()]
    found = exact or alike
    if len(found) > 1:
        raise InputError(f"{table} has {len(found)} columns named {name!r}. Keep one.")
    return found[0] if found else None


def _vector(names: Sequence[str], label_at: int | None, wanted: Input, table: str) -> list[int]:
    columns = [at for at in range(len(names)) if at != label_at]
    width = _width(wanted) or len(columns)
    if len(columns) == width > 0:
        return columns
    if len(columns) > width:
        fix = "Name the label column with --labels (labels=), and remove any other extra one."
    else:
        fix = f"Add the missing {max(width - len(columns), 1)}, in the order of training."
    raise InputError(
        f"Input {wanted.name!r} takes {width} column(s), but {table} has {len(columns)}: "
        f"{_listed([names[at] for at in columns])}. {fix}"
    )


def _listed(names: Sequence[str]) -> str:
    """An id or a label is usually at one end of a wide table."""
    shown = [repr(name[:40]) for name in names]
    if len(shown) > _NAMES_SHOWN:
        shown[_NAMES_SHOWN // 2 : -_NAMES_SHOWN // 2] = ["..."]
    return f"its columns are {', '.join(shown)}"


def split_frame(frame: "DataFrame", signature: Signature, label: str | None) -> tuple[Nest, Nest]:
    """The columns that the model takes, nested as it takes them, and the label column."""
    found = layout([str(name) for name in frame.columns], signature, label, "the DataFrame")
    for wanted, columns in zip(signature.inputs, found.inputs, strict=True):
        for at in np.atleast_1d(columns):
            _check_column(frame.iloc[:, at], wanted)
    inputs = signature.pack([frame.iloc[:, columns] for columns in found.inputs])
    return inputs, None if found.label is None else frame.iloc[:, found.label]


def _check_column(column: Nest, wanted: Input) -> None:
    example = to_array(column.iloc[np.flatnonzero(column.notna())[:1]])
    text = is_text(example)
    if len(example) and wanted.dtype and text != (wanted.dtype == "string"):
        fix = "Encode it as in training" if text else "Read it with dtype=str"
        raise InputError(
            f"Input {wanted.name!r} takes {wanted.dtype}, but the column {column.name!r} holds "
            f"{example.tolist()[0]!r}. {fix}."
        )
    if text and column.hasnans:
        raise InputError(
            f"The text column {column.name!r} has missing values. Fill them as in training, or "
            "read the table with keep_default_na=False."
        )
