"""CSV files. Every cell is read as text, and becomes a number only where the model takes one."""

import contextlib
import csv
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from ..errors import InputError
from . import tables
from .fitting import Signature
from .sources import Indexed, Nest

_CHUNK_CELLS = 2**18
_LINES_FOR_SEPARATOR = 50
# Commas come last, because they may also be decimal marks.
_SEPARATORS = "\t;,"
_MISSING = ("", "na", "n/a", "#n/a", "<na>", "nan", "-nan", "null", "none")
_WORDS = {"true": 1.0, "false": 0.0, **dict.fromkeys(_MISSING, np.nan)}
# A decimal comma that cannot be a thousands mark, as that of 1,234 can.
_DECIMAL_COMMA = r"\s*[-+]?(0,\d+|\d{4,},\d+|[\d.]*\d,(\d{1,2}|\d{4,})|\d,\d+[eE][-+]?\d+)\s*"
_SWAP_MARKS = str.maketrans(",.", ".,")


def open_csv(path: Path, signature: Signature, label: str | None) -> Indexed:
    table = _Table(path, {*signature.names, label or ""})
    layout = tables.layout(table.names, signature, label, str(path))
    dtypes = [
        wanted.dtype or table.likely_dtype(columns)
        for wanted, columns in zip(signature.inputs, layout.inputs, strict=True)
    ]

    def inputs(cells: pd.DataFrame) -> Nest:
        pairs = zip(layout.inputs, dtypes, strict=True)
        return signature.pack([table.values(cells, columns, dtype) for columns, dtype in pairs])

    # A second header, or a row of units, is reported whichever rows are drawn.
    inputs(table.head)
    count, labels = 0, []
    for cells in table.chunks():
        count += len(cells)
        if layout.label is not None:
            labels.append(cells.iloc[:, [layout.label]].copy())
    return Indexed(
        count,
        lambda parts: map(inputs, _pick(table.chunks(), parts)),
        table.labels(pd.concat(labels)) if labels else None,
    )


def _pick(chunks: Iterator[pd.DataFrame], parts: Iterable[np.ndarray]) -> Iterator[pd.DataFrame]:
    """The rows of each of `parts`, in one pass over the file."""
    start, chunk = 0, next(chunks)
    for rows in parts:
        found = []
        while len(rows):
            here = rows < start + len(chunk)
            found.append(chunk.iloc[rows[here] - start])
            rows = rows[~here]
            if len(rows):
                start, chunk = start + len(chunk), next(chunks)
        yield pd.concat(found)


class _Table:
    """How a file is laid out, judged by its first rows. Cells are indexed by their row's number.

    A first row that holds one of the `expected` names is a header, whatever else it holds.
    """

    def __init__(self, path: Path, expected: set[str]) -> None:
        self.path = path
        with self._reading(), path.open(encoding="utf-8-sig", newline="") as file:
            lines = list(itertools.islice(filter(str.strip, file), _LINES_FOR_SEPARATOR))
            if not lines or "\0" in lines[0]:
                raise InputError(f"{path} is empty, or not text. Save it as CSV in UTF-8.")
            self.separator = max(_SEPARATORS, key=lambda mark: _evenness(lines, mark))
            self.spaced = lines[0].count(f"{self.separator} ") == lines[0].count(self.separator) > 0
            records = csv.reader(lines, delimiter=self.separator, skipinitialspace=self.spaced)
            self.width = max(map(len, records))
        first = next(self._records(), None)
        if first is None:
            raise InputError(f"{path} has no rows of data.")
        cells = pd.Series(first.to_numpy().ravel())
        self.decimal_comma = self.separator != "," and cells.str.fullmatch(_DECIMAL_COMMA).any()
        header = self._header(first, expected)
        self.first_row = first.index[0] + (header is not None)
        self.columns = self._columns(first, header)
        self.names = [str(at) if header is None else header[at] for at in self.columns]
        self.head = next(self.chunks())
        if self.head.empty:
            raise InputError(f"{path} has a header, but no rows of data.")

    @contextlib.contextmanager
    def _reading(self) -> Iterator[None]:
        try:
            yield
        except UnicodeDecodeError as error:
            raise InputError(f"{self.path} is not UTF-8 text. Save it as CSV in UTF-8.") from error
        except (OSError, csv.Error, pd.errors.ParserError) as error:
            raise InputError(
                f"{self.path} cannot be read as a table: {error}. Give each row the same number of "
                "fields, and close every quote."
            ) from error

    def _records(self) -> Iterator[pd.DataFrame]:
        """Chunks of the rows that are not empty."""
        with (
            self._reading(),
            pd.read_csv(
                self.path,
                sep=self.separator,
                skipinitialspace=self.spaced,
                encoding="utf-8-sig",
                header=None,
                names=range(self.width),
                dtype=object,
                na_filter=False,
                skip_blank_lines=False,
                chunksize=max(_CHUNK_CELLS // self.width, _LINES_FOR_SEPARATOR),
                # The C parser pads a short row with empty cells, which would pass for missing ones.
                engine="python",
            ) as reader,
        ):
            for chunk in reader:
                chunk.index += 1
                filled = [any(cell and cell.strip() for cell in row) for row in chunk.to_numpy()]
                if any(filled):
                    yield self._whole(chunk[filled])

    def _whole(self, chunk: pd.DataFrame) -> pd.DataFrame:
        if len(short := chunk[chunk.iloc[:, -1].isna()]):
            raise InputError(
                f"Row {short.index[0]} of {self.path} has {short.iloc[0].count()} field(s), where "
                f"others have {self.width}. Remove any title or note, and quote text that holds "
                f"{self.separator!r}."
            )
        return chunk

    def _header(self, first: pd.DataFrame, expected: set[str]) -> list[str] | None:
        """The first row, unless it looks like data: mostly numbers where the second has them."""
        names = [name.strip() for name in first.iloc[0]]
        filled = np.array([bool(name) for name in names])
        _, numeric = self._parse(first.iloc[:2].to_numpy())
        numbers, words = numeric[0] & filled, ~numeric[0] & numeric[-1]
        known = any(name in expected for name in itertools.compress(names, ~numeric[0]))
        # pandas numbers the columns of a bare array.
        counted = len(names) > 1 and list(filter(None, names)) == list(map(str, range(sum(filled))))
        return names if known or counted or words.sum() >= numbers.sum() else None

    def _columns(self, first: pd.DataFrame, header: list[str] | None) -> list[int]:
        """All but the empty columns, and the nameless first one that is the index of pandas."""
        used = [at for at in range(self.width) if any(cell.strip() for cell in first[at])]
        if header is None:
            return list(range(used[-1] + 1))
        if nameless := [at for at in used if at and not header[at]]:
            raise InputError(
                f"Row {first.index[0]} of {self.path} gives column {nameless[0] + 1} no name. The "
                "first row must name each column: remove any title or row of groups above it."
            )
        return [at for at in used if header[at]]

    def chunks(self) -> Iterator[pd.DataFrame]:
        for chunk in self._records():
            yield chunk.loc[self.first_row :, self.columns].set_axis(self.names, axis=1)

    def _parse(self, cells: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The cells as numbers, and which of them were numbers, truth values or missing."""
        text = pd.Series(cells.ravel(), dtype=object)
        if self.decimal_comma:
            text = text.str.translate(_SWAP_MARKS)
        numbers = pd.to_numeric(text, errors="coerce").to_numpy(copy=True)
        understood = ~np.isnan(numbers)
        if not understood.all():
            words = text[~understood].str.strip().str.lower()
            numbers[words.index], understood[words.index] = words.map(_WORDS), words.isin(_WORDS)
        return numbers.reshape(cells.shape), understood.reshape(cells.shape)

    def likely_dtype(self, columns: int | list[int]) -> str:
        """For a model that declares none: one column of words or codes such as 007 is text."""
        cells = self.head.iloc[:, np.atleast_1d(columns)]
        if cells.shape[1] > 1:
            return "float64"
        numeric = self._parse(cells.to_numpy())[1].mean() > 0.5
        return "float64" if numeric and not cells.iloc[:, 0].str.match(r"0\d").any() else "string"

    def values(self, cells: pd.DataFrame, columns: int | list[int], dtype: str) -> np.ndarray:
        chosen = cells.iloc[:, np.atleast_1d(columns)]
        values = chosen.to_numpy() if dtype == "string" else self._numbers(chosen, "int" in dtype)
        return values if isinstance(columns, list) else values[:, 0]

    def _numbers(self, cells: pd.DataFrame, whole: bool) -> np.ndarray:
        numbers, understood = self._parse(cells.to_numpy())
        mark = "comma" if self.decimal_comma else "point"
        self._require(
            understood,
            cells,
            f"a number: plain digits with a decimal {mark}, and no thousands mark",
        )
        if whole:
            self._require(numbers == np.trunc(numbers), cells, "a whole number")
        return numbers

    def labels(self, column: pd.DataFrame) -> np.ndarray:
        text = column.iloc[:, 0].str.strip().str.normalize("NFC").to_numpy(object)[:, None]
        self._require(text != "", column, "a label")
        if self._parse(text)[1].mean() <= 0.5:
            return np.asarray(text[:, 0])
        return self._numbers(column, whole=False)[:, 0]

    def _require(self, good: np.ndarray, cells: pd.DataFrame, expected: str) -> None:
        if not good.all():
            row, column = np.argwhere(~good)[0]
            raise InputError(
                f"Row {cells.index[row]} of {self.path} has {cells.iloc[row, column][:40]!r} in "
                f"column {cells.columns[column]!r}. Remove the row, or write {expected}."
            )


def _evenness(lines: list[str], separator: str) -> tuple[bool, int]:
    """Whether `separator` splits the first line, and how many lines it splits alike."""
    widths = [len(record) for record in csv.reader(lines, delimiter=separator)]
    return widths[0] > 1, widths.count(widths[0]) if widths[0] > 1 else sum(w > 1 for w in widths)
