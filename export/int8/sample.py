"""Choose calibration and judging rows from the whole data, by the original's answers.

Half of the places go to rows drawn at random. The rest go in turn to each class, and to the highest
and lowest values of each channel. So a rare class is kept whole, and a common one is thinned. A
judged row has a weight: how many rows of the data it stands for.
"""

import math
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass

import numpy as np

from keras_bn import InputError

from ..check.changes import NO_CLASS, OutputKind
from ..data import Data, Rows, by_shape, cut
from ..model import Arrays, Inputs
from ..progress import Progress

MIN_ROWS, MAX_ROWS, MAX_BYTES = 64, 8192, 400_000_000
# At most half of the rows calibrate, and no more than these.
_CALIBRATION_ROWS, _CALIBRATION_BYTES = 1024, 80_000_000
# A stream may be endless, and a large model slow.
_SCAN_SECONDS, _STREAM_ROWS = 90, 2**17
_PART_BYTES = 2**22
_EXTREME_ROWS, _EXTREME_CHANNELS = 8, 32


@dataclass(frozen=True)
class Sample:
    """Batches of rows. `weights` has one array for each judged batch.

    They come from `scanned` rows, which are the `whole` data or not.
    """

    calibration: list[Rows]
    judged: list[Rows]
    weights: list[np.ndarray]
    scanned: int
    whole: bool


def rows_of_lines(table: np.ndarray, rows: int) -> np.ndarray:
    """For each line of an output's table, the row of the batch that it belongs to."""
    return np.arange(len(table)) * rows // max(len(table), 1)


def choose(
    data: Data,
    inputs: Inputs,
    kinds: list[OutputKind],
    tables_of: Callable[[Arrays], Arrays],
    progress: Progress,
) -> Sample:
    """Run the original over `data`, through `tables_of`, and keep a bounded sample.

    Raises:
        InputError: If there are too few rows.
    """
    first = cut(inputs, max(data.sample(min(MIN_ROWS, data.rows_in(_PART_BYTES))), key=len))[0]
    row_bytes = (first.nbytes + sum(t.nbytes for t in tables_of(first.arrays))) / len(first)
    needed = max(MIN_ROWS, 2 * (data.fixed_batch or 0))
    capacity = max(needed, min(MAX_ROWS, int(MAX_BYTES / row_bytes)))
    limit = max(capacity, _rows_in_time(first, tables_of))
    limit = limit if data.count else min(limit, _STREAM_ROWS)
    pool, read = _Pool(kinds, capacity), 0
    for part in data.stream(limit, data.rows_in(_PART_BYTES)):
        if read.bit_length() != (read + len(part)).bit_length() and read >= 256:
            progress(f"Choosing rows for int8: {read:,} read")
        read += len(part)
        for batch in cut(inputs, part):
            pool.add(batch, tables_of(batch.arrays))
    if len(pool.tickets) < needed:
        raise InputError(
            f"For int8, {len(pool.tickets)} rows of data are too few. Pass at least {needed}, "
            "and better a thousand."
        )
    most = max(min(_CALIBRATION_ROWS, data.rows_in(_CALIBRATION_BYTES)), needed // 2)
    calibrates, weights = pool.split(most, data.fixed_batch or 1)
    # The weights travel as one more label, so that they are joined and cut with their rows.
    weighed = [
        Rows(part.arrays, [*part.labels, own])
        for part, own in zip(pool.parts, pool.per_part(weights), strict=True)
    ]
    calibration, judged = (
        [
            batch
            for rows in by_shape(_picked(parts, pool.per_part(mask)))
            for batch in cut(inputs, rows)
        ]
        for parts, mask in ((pool.parts, calibrates), (weighed, ~calibrates))
    )
    return Sample(
        calibration,
        [Rows(batch.arrays, batch.labels[:-1]) for batch in judged],
        [batch.labels[-1] for batch in judged],
        scanned=read,
        whole=read < limit or read == data.count,
    )


def _rows_in_time(batch: Rows, tables_of: Callable[[Arrays], Arrays]) -> int:
    """How many rows there is time for: a power of two, so that most runs read the same ones."""
    seconds = []
    for _ in range(2):
        start = time.perf_counter()
        tables_of(batch.arrays)
        seconds.append(time.perf_counter() - start)
    return 1 << max(int(_SCAN_SECONDS * len(batch) / min(seconds)).bit_length() - 1, 0)


def _picked(parts: list[Rows], masks: list[np.ndarray]) -> list[Rows]:
    return [part[mask] for part, mask in zip(parts, masks, strict=True) if mask.any()]


class _Pool:
    """The rows kept so far. Each has a random ticket, and within a class the lowest tickets stay.

    So a row's chance of staying is the lowest ticket that was dropped, the `cutoff`, of its class.
    """

    def __init__(self, kinds: list[OutputKind], capacity: int) -> None:
        self.kinds, self.capacity = kinds, capacity
        # With a usual seed, the tickets would be the very numbers of some made-up data.
        self.random = np.random.default_rng(list(b"tickets"))
        self.parts: list[Rows] = []
        self.tickets = np.zeros(0)
        # Pairs of a row and a group. Group 0 is all rows; the others are numbered classes.
        self.members = [np.zeros((0, 2), int)]
        self.groups: dict[Hashable, int] = {"all": 0}
        self.cutoffs: dict[int, float] = {}
        # For each row, the highest value of each channel, and the negative of the lowest.
        self.peaks: list[np.ndarray] = []

    def add(self, batch: Rows, tables: Arrays) -> None:
        start, peaks = len(self.tickets), [np.zeros((len(batch), 0))]
        pairs = [np.stack([np.arange(len(batch)), np.zeros(len(batch), int)], 1)]
        for index, (kind, table) in enumerate(zip(self.kinds, tables, strict=True)):
            if kind.task == "values":
                peaks.append(_peaks(table, len(batch)))
                continue
            right = batch.labels[index:] and kind.right_answers(batch.labels[index], table)
            for answers in (kind.answers(table), right):
                if isinstance(answers, np.ndarray):
                    pairs.append(self._memberships(index, answers, len(batch)))
        self.members.append(np.unique(np.concatenate(pairs), axis=0) + np.array([start, 0]))
        self.peaks.append(np.concatenate(peaks, 1))
        self.parts.append(batch)
        self.tickets = np.append(self.tickets, self.random.random(len(batch)))
        if len(self.tickets) > 1.5 * self.capacity:
            self._shrink()

    def _memberships(self, output: int, answers: np.ndarray, rows: int) -> np.ndarray:
        given = answers != NO_CLASS
        classes, which = np.unique(answers[given], return_inverse=True)
        numbers = [self.groups.setdefault((output, c), len(self.groups)) for c in classes.tolist()]
        present = np.zeros((rows, len(classes)), bool)
        present[rows_of_lines(answers, rows)[given.nonzero()[0]], which] = True
        row, column = present.nonzero()
        return np.stack([row, np.array(numbers, int)[column]], 1)

    def per_part(self, values: np.ndarray) -> list[np.ndarray]:
        return np.split(values, np.cumsum([len(part) for part in self.parts])[:-1])

    def _extremes(self) -> np.ndarray:
        """(ranks, peaks): the rows with the highest, second highest ... value of each peak."""
        return np.argsort(-np.concatenate(self.peaks), 0, kind="stable")[:_EXTREME_ROWS]

    def _queue(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows, most wanted first, and for each row whether it is its turn to calibrate."""
        row, group = np.concatenate(self.members).T
        order = np.lexsort((self.tickets[row], group))
        row, group = row[order], group[order]
        rank, size = np.arange(len(row)) - np.searchsorted(group, group), np.bincount(group)[group]
        # Classes start on either side in turn. The most extreme value always calibrates.
        even = (rank + group) % 2 == 0
        typical, classes, extremes = group == 0, group > 0, self._extremes()
        depth = np.repeat(np.arange(len(extremes)), extremes.shape[1])
        turns = np.lexsort((np.append(size[classes], 0 * depth), np.append(rank[classes], depth)))
        special = np.append(row[classes], extremes)[turns]
        special_even = np.append(even[classes], depth % 2 == 0)[turns]
        first = np.sort(np.unique(special, return_index=True)[1])
        place, calibrates = np.empty(len(self.tickets)), np.empty(len(self.tickets), bool)
        place[row[typical]], calibrates[row[typical]] = rank[typical], even[typical]
        place[special[first]] = np.minimum(place[special[first]], np.arange(len(first)))
        calibrates[special[first]] = special_even[first]
        return np.argsort(place, kind="stable"), calibrates

    def _shrink(self) -> None:
        keep = np.zeros(len(self.tickets), bool)
        keep[self._queue()[0][: self.capacity]] = True
        row, group = np.concatenate(self.members).T
        lowest = np.ones(len(self.groups))
        np.minimum.at(lowest, group[~keep[row]], self.tickets[row[~keep[row]]])
        self.cutoffs = {g: min(t, self.cutoffs.get(g, 1.0)) for g, t in enumerate(lowest)}
        self.members = [np.stack([np.cumsum(keep)[row] - 1, group], 1)[keep[row]]]
        self.peaks = [np.concatenate(self.peaks)[keep]]
        self.parts = _picked(self.parts, self.per_part(keep))
        self.tickets = self.tickets[keep]

    def split(self, most: int, batch_size: int) -> tuple[np.ndarray, np.ndarray]:
        """Which rows calibrate, at `most`, and the weight of each of the others."""
        self._shrink()
        queue, turn = self._queue()
        count = max(min(len(queue) // 2, most) // batch_size, 1) * batch_size
        places = np.argsort(~turn[queue], kind="stable")[:count]
        calibrates = np.zeros(len(queue), bool)
        calibrates[queue[places]] = True
        row, group = self.members[0].T
        chance = np.zeros(len(queue))
        np.maximum.at(chance, row, np.array(list(self.cutoffs.values()))[group])
        chance[self._extremes()] = 1
        # As far as calibration went down the queue, it took every other row.
        chance[queue[: places.max()]] /= 2
        return calibrates, 1 / chance


def _peaks(table: np.ndarray, rows: int) -> np.ndarray:
    """(rows, 2 * channels). Of very many channels, neighbours are taken together."""
    step = math.ceil(table.shape[1] / _EXTREME_CHANNELS)
    starts = np.searchsorted(rows_of_lines(table, rows), np.arange(rows)).clip(max=len(table) - 1)
    by_row = (np.maximum.reduceat(signed, starts) for signed in (table, -table))
    blocks = np.arange(0, table.shape[1], step)
    return np.concatenate([np.maximum.reduceat(peaks, blocks, 1) for peaks in by_row], 1)
