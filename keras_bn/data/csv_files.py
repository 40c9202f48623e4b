"""CSV files. Every cell is read as text, and becomes a number only where the model takes one."""

import array
import itertools
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..errors import InputError
from . import tables
from .csv_records import Record, Records
from .fitting import Signature
from .sources import Indexed, Nest

# The header, the decimal mark and the empty columns are judged by this many rows.
_HEAD_ROWS = 200
_MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none")
_WORDS = {"true": 1.0, "false": 0.0, **dict.fromkeys(_MISSING, np.nan)}
# A decimal comma that cannot be a thousands mark, as that of 1,234 can.
_DECIMAL_COMMA = re.compile(r"[-+]?((0|\d{4,}),\d+|[\d.]*\d,(\d\d?|\d{4,})|\d,\d+[eE][-+]?\d+)")
_SWAP_MARKS = str.maketrans(",.", ".,")


class _Cells(NamedTuple):
    """A table of text, with the line of each row and the name of each column."""

    text: np.ndarray
    lines: np.ndarray
    names: np.ndarray

    def columns(self, chosen: int | list[int]) -> "_Cells":
        at = np.atleast_1d(chosen)
        return _Cells(self.text[:, at], self.lines, self.names[at])


def open_csv(path: Path, signature: Signature, label: str | None) -> Indexed:
    """One pass finds the rows and keeps their labels. Afterwards any row can be read alone."""
    table = _Table(path, {*signature.names, label or ""})
    layout = tables.layout(table.head.names.tolist(), signature, label, str(path))
    dtypes = [
        wanted.dtype or table.likely_dtype(columns)
        for wanted, columns in zip(signature.inputs, layout.inputs, strict=True)
    ]

    def inputs(cells: _Cells) -> Nest:
        pairs = zip(layout.inputs, dtypes, strict=True)
        return signature.pack([table.values(cells, columns, dtype) for columns, dtype in pairs])

    # A second header, or a row of units, is reported whichever rows are drawn.
    inputs(table.head)
    places, names = array.array("q"), []
    for record in table.rows():
        places.extend((record.line, record.start, record.stop))
        if layout.label is not None:
            names.append(record.cells[table.used[layout.label]])
    found = np.reshape(places, (-1, 3))
    lines, spans = found[:, 0], found[:, 1:]

    def read(rows: np.ndarray) -> Nest:
        text = table.records.cells(spans[rows].tolist())[:, table.used]
        return inputs(_Cells(text, lines[rows], table.head.names))

    if layout.label is None:
        return Indexed(len(lines), read)
    column = _Cells(np.array(names, object)[:, None], lines, np.array([label], object))
    return Indexed(len(lines), read, table.labels(column))


class _Table:
    """What a file's first rows show: its header, its columns and its decimal mark.

    A first row that holds one of the `expected` names is a header, whatever else it holds.
    """

    def __init__(self, path: Path, expected: set[str]) -> None:
        self.path, self.records = path, Records(path)
        first = list(itertools.islice(self.records, _HEAD_ROWS))
        text = np.array([record.cells for record in first], object)
        self.decimal_comma = self.records.separator != "," and any(
            _DECIMAL_COMMA.fullmatch(cell.strip()) for cell in text.flat
        )
        self.header_rows = skip = int(self._has_header(text, expected))
        if len(first) == skip:
            raise InputError(f"{path} has a header, but no rows of data.")
        filled = [at for at, column in enumerate(text.T) if any(map(str.strip, column))]
        names = [cell.strip() if skip else str(at) for at, cell in enumerate(text[0])]
        if nameless := [at for at in filled if at and not names[at]]:
            raise InputError(
                f"Line {first[0].line} of {path} gives column {nameless[0] + 1} no name. The first "
                "row must name each column: remove any title or row of groups above it."
            )
        # A nameless first column is the index that pandas writes.
        self.used = [at for at in range(filled[-1] + 1) if names[at]]
        lines = np.array([record.line for record in first[skip:]])
        self.head = _Cells(text[skip:], lines, np.array(names, object)).columns(self.used)

    def rows(self) -> Iterator[Record]:
        return itertools.islice(self.records, self.header_rows, None)

    def _has_header(self, text: np.ndarray, expected: set[str]) -> bool:
        """Yes, unless the first row looks like data: mostly numbers where the second has them."""
        names = [cell.strip() for cell in text[0]]
        filled = np.array([bool(name) for name in names])
        _, numeric = self._parse(text[:2])
        numbers, words = numeric[0] & filled, ~numeric[0] & numeric[-1]
        known = any(name in expected for name in itertools.compress(names, ~numeric[0]))
        # pandas numbers the columns of a bare array.
        counted = len(names) > 1 and list(filter(None, names)) == list(map(str, range(sum(filled))))
        return known or counted or bool(words.sum() >= numbers.sum())

    def _parse(self, text: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The cells as numbers, and which of them were numbers, truth values or missing."""
        cells = pd.Series(text.ravel(), dtype=object)
        if self.decimal_comma:
            cells = cells.str.translate(_SWAP_MARKS)
        numbers = pd.to_numeric(cells, errors="coerce").to_numpy(copy=True)
        understood = ~np.isnan(numbers)
        if not understood.all():
            words = cells[~understood].str.strip().str.lower()
            numbers[words.index], understood[words.index] = words.map(_WORDS), words.isin(_WORDS)
        return numbers.reshape(text.shape), understood.reshape(text.shape)

    def _mostly_numbers(self, text: np.ndarray) -> bool:
        return bool(self._parse(text)[1].mean() > 0.5)

    def likely_dtype(self, columns: int | list[int]) -> str:
        """For a model that declares none: a single column of words, or of codes as 007, is text."""
        text = self.head.columns(columns).text
        codes = any(re.match(r"0\d", cell) for cell in text[:, 0])
        is_text = text.shape[1] == 1 and (codes or not self._mostly_numbers(text))
        return "string" if is_text else "float64"

    def values(self, cells: _Cells, columns: int | list[int], dtype: str) -> np.ndarray:
        chosen = cells.columns(columns)
        values = chosen.text if dtype == "string" else self._numbers(chosen, whole="int" in dtype)
        return values if isinstance(columns, list) else values[:, 0]

    def labels(self, column: _Cells) -> np.ndarray:
        text = pd.Series(column.text[:, 0]).str.strip().str.normalize("NFC").to_numpy(object)
        self._require(text[:, None] != "", column, "a label")
        return self._numbers(column, whole=False)[:, 0] if self._mostly_numbers(text) else text

    def _numbers(self, cells: _Cells, *, whole: bool) -> np.ndarray:
        numbers, understood = self._parse(cells.text)
        mark = "comma" if self.decimal_comma else "point"
        self._require(understood, cells, f"a number, with a decimal {mark} and no thousands mark")
        if whole:
            self._require(numbers == np.trunc(numbers), cells, "a whole number")
        return numbers

    def _require(self, good: np.ndarray, cells: _Cells, expected: str) -> None:
        if not good.all():
            row, column = np.argwhere(~good)[0]
            raise InputError(
                f"Line {cells.lines[row]} of {self.path} has {cells.text[row, column][:40]!r} in "
                f"column {cells.names[column]!r}. Remove the line, or write {expected}."
            )
