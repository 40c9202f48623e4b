"""A bounded pool of rows from a stream, in which rare classes and extremes have their place.

Half of the places go to rows drawn at random. The rest go in turn to each class, and to the highest
and lowest values of each channel. So a rare class is kept whole, and a common one is thinned.
"""

import math
from collections.abc import Hashable

import numpy as np

from ..check.changes import NO_CLASS, OutputKind
from ..data import Rows
from ..model import Arrays

_EXTREME_ROWS, _EXTREME_CHANNELS = 8, 32
# The pool is cut back to its capacity when it has grown to this many times that.
_SLACK = 1.25


def rows_of_lines(table: np.ndarray, rows: int) -> np.ndarray:
    """For each line of an output's table, the row of the batch that it belongs to."""
    return np.arange(len(table)) * rows // max(len(table), 1)


def right_answers(
    batch: Rows, output: int, kind: OutputKind, table: np.ndarray
) -> np.ndarray | None:
    """The labels of an output, if the batch has any that fit it."""
    return kind.right_answers(batch.labels[output], table) if output < len(batch.labels) else None


def _per_part(parts: list[Rows], values: np.ndarray) -> list[np.ndarray]:
    return np.split(values, np.cumsum([len(part) for part in parts])[:-1])


def _picked(parts: list[Rows], masks: list[np.ndarray]) -> list[Rows]:
    pairs = zip(parts, masks, strict=True)
    return [part if mask.all() else part[mask] for part, mask in pairs if mask.any()]


class Pool:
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
            for answers in (kind.answers(table), right_answers(batch, index, kind, table)):
                if answers is not None:
                    pairs.append(self._memberships(index, answers, len(batch)))
        self.members.append(np.unique(np.concatenate(pairs), axis=0) + np.array([start, 0]))
        self.peaks.append(np.concatenate(peaks, 1))
        self.parts.append(batch)
        self.tickets = np.append(self.tickets, self.random.random(len(batch)))
        if len(self.tickets) > _SLACK * self.capacity:
            self._shrink()

    def _memberships(self, output: int, answers: np.ndarray, rows: int) -> np.ndarray:
        given = answers != NO_CLASS
        classes, which = np.unique(answers[given], return_inverse=True)
        numbers = [self.groups.setdefault((output, c), len(self.groups)) for c in classes.tolist()]
        present = np.zeros((rows, len(classes)), bool)
        present[rows_of_lines(answers, rows)[given.nonzero()[0]], which] = True
        row, column = present.nonzero()
        return np.stack([row, np.array(numbers, int)[column]], 1)

    def _extremes(self) -> np.ndarray:
        """(ranks, peaks): the rows with the highest, second highest ... value of each peak."""
        return np.argsort(-np.concatenate(self.peaks), 0, kind="stable")[:_EXTREME_ROWS]

    def _queue(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows, most wanted first, and for each row whether it is its turn to calibrate."""
        row, group = np.concatenate(self.members).T
        by_ticket = np.lexsort((self.tickets[row], group))
        row, group = row[by_ticket], group[by_ticket]
        rank = np.arange(len(row)) - np.searchsorted(group, group)
        # Every other row of a group calibrates, and groups start on either side in turn.
        turn = (rank + group) % 2 == 0
        place, calibrates = np.empty(len(self.tickets)), np.empty(len(self.tickets), bool)
        place[row[group == 0]], calibrates[row[group == 0]] = rank[group == 0], turn[group == 0]

        # The second queue has the first row of each peak and class, rarest first, then the second.
        in_class, extremes = group > 0, self._extremes()
        depth = np.repeat(np.arange(len(extremes)), extremes.shape[1])
        sizes = np.append(np.bincount(group)[group[in_class]], np.zeros_like(depth))
        order = np.lexsort((sizes, np.append(rank[in_class], depth)))
        special = np.append(row[in_class], extremes)[order]
        first = np.sort(np.unique(special, return_index=True)[1])
        place[special[first]] = np.minimum(place[special[first]], np.arange(len(first)))
        calibrates[special[first]] = np.append(turn[in_class], depth % 2 == 0)[order][first]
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
        self.parts = _picked(self.parts, _per_part(self.parts, keep))
        self.tickets = self.tickets[keep]

    def split(self, most: int, batch_size: int) -> tuple[list[Rows], list[Rows]]:
        """Empty the pool into at `most` rows to calibrate on, and the others.

        Those get one more label, their weight: how many rows of the stream each stands for.
        """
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
        parts, self.parts = self.parts, []
        weights, masks = (_per_part(parts, values) for values in (1 / chance, calibrates))
        weighed = [Rows(p.arrays, [*p.labels, w]) for p, w in zip(parts, weights, strict=True)]
        return _picked(parts, masks), _picked(weighed, [~mask for mask in masks])


def _peaks(table: np.ndarray, rows: int) -> np.ndarray:
    """(rows, 2 * channels). Of very many channels, neighbours are taken together."""
    step = math.ceil(table.shape[1] / _EXTREME_CHANNELS)
    starts = np.searchsorted(rows_of_lines(table, rows), np.arange(rows)).clip(max=len(table) - 1)
    by_row = (np.maximum.reduceat(signed, starts) for signed in (table, -table))
    blocks = np.arange(0, table.shape[1], step)
    return np.concatenate([np.maximum.reduceat(peaks, blocks, 1) for peaks in by_row], 1)
