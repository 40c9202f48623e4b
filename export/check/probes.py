"""Seeded inputs that behave as users' data does. Each counts only if the model can answer it."""

import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

import keras
import numpy as np
from keras import layers

from keras_bn.graph import walk

from ..model import Arrays, Inputs
from .edges import edges
from .observation import Observation
from .values import Table, values_of

# Limits in values that the model computes (`Observation.work`): for one batch, for a row that
# still gets every edge, for the largest size of a free axis, and for going through the tables.
BATCH_WORK, _CHEAP_ROW, _LARGEST_WORK, _TABLE_WORK = 2**24, 2**23, 2**29, 2**31
_ROWS, _MAX_ROWS, _MAX_COLUMNS = 32, 2**14, 64
# How often a probe that the model cannot answer is split, to find the parts that it can.
_TRIES, _TRIES_FOR_MISSING = 7, 2 * _MAX_COLUMNS

# The size of the first free axis, and what each later one adds. Odd and unequal sizes show
# mistakes in padding; the multiples of 32 are for models that join scales, as a U-Net does.
Size = tuple[int, int]
_USUAL: Sequence[Size] = (
    *((17, 1), (32, 0), (45, 3), (64, 0), (97, 1), (128, 0), (224, 0), (256, 0), (299, 0)),
    *((512, 0), (2048, 0), (16_000, 0)),
)
_SMALL: Sequence[Size] = ((1, 0), (2, 1), (5, 1), (8, 0))
_NARROW: Sequence[Size] = ((41, -29), (12, 28), (64, -32))
_LARGE: Sequence[Size] = ((331, -14), (320, 32))

# An input, and one column of it or all.
Spot = tuple[int, int | slice]


class Offer(Protocol):
    def __call__(self, name: str, arrays: Arrays, *, edge: bool = True) -> Observation | None:
        """Keep the batch as a case and say what it showed, if the model has a proper answer."""


class Prober:
    """`notes` says what it had to leave out."""

    def __init__(self, model: keras.Model, inputs: Inputs, offer: Offer) -> None:
        self.ports, self.offer = inputs.ports, offer
        self.parts = [layer for _, layer in walk(model)]
        self.values, self.rng = values_of(model, inputs), np.random.default_rng(0)
        self.free = any(None in port.shape[1:] for port in self.ports)
        self.fixed_rows = self.ports[0].shape[0]
        self.size, self.choice = _USUAL[0], 0
        self.notes: list[str] = []

    def make(self, rows: int, size: Size | None = None, choice: int | None = None) -> Arrays:
        (start, step), arrays = size or self.size, []
        for port, values in zip(self.ports, self.values, strict=True):
            free = (max(start + step * axis, 1) for axis in range(len(port.shape)))
            shape = (port.shape[0] or rows, *(fixed or next(free) for fixed in port.shape[1:]))
            draw = values.draws[(self.choice if choice is None else choice) % len(values.draws)]
            arrays.append(port.cast(draw(self.rng, shape)))
        return arrays

    def rows(self, seen: Observation, arrays: Arrays, most: int) -> int:
        """How many rows like these fit in one batch."""
        return self.fixed_rows or int(np.clip(BATCH_WORK * len(arrays[0]) // seen.work, 1, most))

    def ordinary(self) -> tuple[Arrays, Observation] | None:
        """Find a size and a kind of values that the model takes, and return such a batch."""
        choices = range(max(len(values.draws) for values in self.values))
        for size, choice in itertools.product(_USUAL if self.free else _USUAL[:1], choices):
            batch = self.make(2, size, choice)
            if seen := self.offer("ordinary values", batch, edge=False):
                self.size, self.choice = size, choice
                rows = self.rows(seen, batch, _ROWS)
                if rows > 2:
                    self.offer("ordinary values", self.make(1), edge=False)
                self.offer("other ordinary values", self.make(rows, choice=choice + 1))
                return batch, seen
        return None

    def awkward_values(self, base: Arrays, seen: Observation) -> None:
        """Put each edge into rows like those of `base`, which showed `seen`."""
        pads = {layer.mask_value for layer in self.parts if isinstance(layer, layers.Masking)}
        float16 = any(layer.compute_dtype == "float16" for layer in self.parts)
        costly = seen.work > _CHEAP_ROW * len(base[0])
        order = np.arange(self.rows(seen, base, _ROWS)) % len(base[0])
        base = [x[order] for x in base]
        for edge in edges(seen, pads, costly=costly, float16=float16):
            suited = [i for i, x in enumerate(base) if _kind(x) in edge.kinds]
            with np.errstate(all="ignore"):
                changed = {i: edge.change(self.rng, base[i]).astype(base[i].dtype) for i in suited}
            tries = _TRIES_FOR_MISSING if edge.name == "missing values" else _TRIES
            attempt = functools.partial(self.offer_at, edge.name, base, changed)
            _narrow_down(_spots(base, suited), attempt, tries)

    def offer_at(
        self, name: str, base: Arrays, changed: dict[int, np.ndarray], spots: list[Spot]
    ) -> bool:
        arrays = [x.copy() for x in base]
        for index, column in spots:
            arrays[index][..., column] = changed[index][..., column]
        return self.offer(name, arrays) is not None

    def awkward_shapes(self, base: Arrays, seen: Observation) -> None:
        """Other sizes of the free axes, and inputs that differ in size or in their rows."""
        if self.free:
            crops = [c for c in self.parts if isinstance(c, layers.CenterCrop | layers.RandomCrop)]
            above = [(max(crop.height, crop.width) + 5, 2) for crop in crops]
            later = _USUAL[_USUAL.index(self.size) + 1 :]
            per_value = seen.work / sum(x.size for x in base)
            for sizes in (later[:3], _SMALL, _NARROW, _LARGE, above):
                self.offer_first(sizes, per_value)
        if len(self.ports) > 1:
            self.offer_unlike("unlike row counts", self.make(2), self.make(3))
            self.offer_unlike("unlike sizes", self.make(2), self.make(2, (self.size[0] + 32, 0)))

    def offer_first(self, sizes: Iterable[Size], work_per_value: float) -> None:
        for start, step in sizes:
            axes = max(port.shape[1:].count(None) for port in self.ports)
            if start**axes > _LARGEST_WORK / work_per_value / 4:
                continue
            row = self.make(1, (start, step))
            work = work_per_value * sum(x.size for x in row)
            batch = self.make(3, (start, step)) if 3 * work < BATCH_WORK else row
            if work < _LARGEST_WORK and self.offer("other sizes", batch):
                return

    def offer_unlike(self, name: str, base: Arrays, other: Arrays) -> None:
        """Take the later half of the inputs from `other`, or else a single input."""
        count = len(base)
        groups = [range(count // 2, count), *([i] for i in range(min(count, _TRIES)) if count > 2)]
        for group in groups:
            arrays = [other[i] if i in group else x for i, x in enumerate(base)]
            if any(base[i].shape != other[i].shape for i in group) and self.offer(name, arrays):
                return

    def every_token(self, base: Arrays, seen: Observation) -> None:
        """Go through each table that reads an input, in the columns that take its last token."""
        budget = _TABLE_WORK // max(sum(len(values.tables) for values in self.values), 1)
        for index, values in enumerate(self.values):
            for table in values.tables:
                last = {index: np.full_like(base[index], table.tokens[-1])}
                attempt = functools.partial(self.offer_at, "the last token", base, last)
                if spots := _narrow_down(_spots(base, [index]), attempt, _TRIES_FOR_MISSING):
                    self.sweep(table, base, spots, seen, budget)

    def sweep(
        self, table: Table, base: Arrays, spots: list[Spot], seen: Observation, budget: int
    ) -> None:
        index, tokens = spots[0][0], table.tokens
        where = np.zeros(base[index].shape[1:], bool)
        for _, column in spots:
            where[(..., column) if where.ndim else ()] = True
        per_row, affordable = int(where.sum()), budget * len(base[0]) // seen.work
        if len(tokens) > affordable * per_row:
            tokens = tokens[np.linspace(0, len(tokens) - 1, affordable * per_row, dtype=int)]
            self.notes.append(
                f"The check tried {len(tokens):,} of the {len(table.tokens):,} entries of "
                f"{table.layer!r}; all of them would take too long."
            )
        rows = self.rows(seen, base, min(_MAX_ROWS, math.ceil(len(tokens) / per_row)))
        for start in range(0, len(tokens), rows * per_row):
            arrays = [x[np.arange(rows) % len(x)] for x in base]
            part = tokens[start : start + rows * per_row]
            arrays[index][:, where] = np.resize(part, (rows, per_row))
            self.offer(f"the entries of {table.layer!r}", arrays)


def _kind(x: np.ndarray) -> str:
    """NumPy does not count bfloat16 among its floats."""
    return "f" if "float" in x.dtype.name else x.dtype.kind


def _spots(arrays: Arrays, indices: Iterable[int]) -> list[Spot]:
    """The columns of a table can mean unlike things, so each is a spot of its own."""
    spots: list[Spot] = []
    for index in indices:
        x = arrays[index]
        if x.ndim == 2 and x.shape[1] <= _MAX_COLUMNS:
            spots += [(index, column) for column in range(x.shape[1])]
        else:
            spots.append((index, slice(None)))
    return spots


def _narrow_down(
    spots: list[Spot], attempt: Callable[[list[Spot]], bool], tries: int
) -> list[Spot]:
    """The spots at which `attempt` works. Groups that fail are halved, first between inputs."""
    working, queue = [], [spots] if spots else []
    for _, group in zip(range(tries), queue, strict=False):
        if attempt(group):
            working += group
        elif len(group) > 1:
            starts = [i for i in range(1, len(group)) if group[i][0] != group[i - 1][0]]
            middle = starts[len(starts) // 2] if starts else len(group) // 2
            queue += [group[:middle], group[middle:]]
    return working
