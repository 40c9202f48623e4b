"""The records of a CSV file: where each one lies, and the cells of some of them."""

import codecs
import csv
import io
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..errors import InputError

_FIRST_LINES = 50
# Commas come last, because they may also be decimal marks.
_SEPARATORS = "\t;,"


class Record(NamedTuple):
    """A row of the file. Quoted line breaks make it span several lines; `line` is the first."""

    cells: list[str]
    line: int
    start: int
    stop: int


class Records:
    """A file's rows that are not empty. All have `width` cells."""

    def __init__(self, path: Path) -> None:
        self.path = path
        lines = list(itertools.islice(filter(str.strip, self._lines()), _FIRST_LINES))
        if not lines or "\0" in lines[0]:
            raise InputError(f"{path} is empty, or not text. Save it as CSV in UTF-8.")
        self.separator = _separator(lines)
        self.spaced = lines[0].count(f"{self.separator} ") == lines[0].count(self.separator) > 0
        widths = [len(record.cells) for record in itertools.islice(self._all(), _FIRST_LINES)]
        if not widths:
            raise InputError(f"{path} has no rows of data.")
        self.width = max(widths, key=lambda width: (widths.count(width), width))

    def __iter__(self) -> Iterator[Record]:
        # pandas would pad a short row with empty cells, which pass for missing values.
        for record in self._all():
            if len(record.cells) != self.width:
                raise InputError(
                    f"Line {record.line} of {self.path} has {len(record.cells)} field(s), where "
                    f"others have {self.width}. Remove any title or note, and quote text that "
                    f"holds {self.separator!r}."
                )
            yield record

    def cells(self, spans: Iterable[tuple[int, int]]) -> np.ndarray:
        """The records between these pairs of `start` and `stop`, as a table of text."""
        with self.path.open("rb") as file:
            found = []
            for start, stop in spans:
                file.seek(start)
                found.append(file.read(stop - start).rstrip(b"\r\n"))
        table = pd.read_csv(
            io.BytesIO(b"\n".join(found)),
            sep=self.separator,
            skipinitialspace=self.spaced,
            header=None,
            dtype=object,
            na_filter=False,
        )
        return np.asarray(table.to_numpy())

    def _lines(self) -> Iterator[str]:
        try:
            with self.path.open(encoding="utf-8-sig", newline="") as file:
                yield from file
        except (OSError, UnicodeDecodeError) as error:
            raise InputError(
                f"{self.path} cannot be read ({error}). Save it as CSV in UTF-8."
            ) from error

    def _all(self) -> Iterator[Record]:
        with self.path.open("rb") as file:
            start = stop = 3 if file.read(3) == codecs.BOM_UTF8 else 0

        def counted() -> Iterator[str]:
            nonlocal stop
            for text in self._lines():
                stop += len(text.encode())
                yield text

        line = 1
        reader = csv.reader(
            counted(), delimiter=self.separator, skipinitialspace=self.spaced, strict=True
        )
        try:
            for cells in reader:
                if any(map(str.strip, cells)):
                    yield Record(cells, line, start, stop)
                line, start = reader.line_num + 1, stop
        except csv.Error as error:
            raise InputError(
                f"Line {line} of {self.path} cannot be read ({error}). Close every quote, and "
                "double the quotes inside a text."
            ) from error


def _separator(lines: list[str]) -> str:
    """The mark that most lines hold, and if possible the first, which may be a title."""
    common = [m for m in _SEPARATORS if 2 * sum(m in line for line in lines) > len(lines)]
    return max(common, key=lambda mark: mark in lines[0], default=",")
