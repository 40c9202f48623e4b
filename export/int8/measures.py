"""What the gate measures on one output, and the limit of each measure."""

import math
from dataclasses import dataclass

import numpy as np

from ..check import changes
from ..check.changes import NO_CLASS, Change, OutputKind
from .report import Accuracy, Measure

ANSWERS_LIMIT, VALUES_LIMIT = 0.01, 0.05
# A class may lose this many times the share that all answers may.
_CLASS_FACTOR = 5
# Fewer rows than this say little about a class or a channel.
RARE = 10
# A class could be lost to near-ties, so only this share of it is excused, plus its sampling error.
_MOST_TIES = 0.25
# Probabilities may always move by 5% of this, half a step of an 8-bit output.
_LEAST_PROBABILITY_SPREAD = 0.04


@dataclass(frozen=True)
class Output:
    """The original's answers to the judged rows, as a table.

    `rows` and `weights` have an entry for each line; `right` are the labels, if any fit.
    """

    name: str
    kind: OutputKind
    wanted: np.ndarray
    right: np.ndarray | None
    rows: np.ndarray
    weights: np.ndarray
    tolerance: float | None

    @property
    def limit(self) -> float:
        """The limit of the change over all classes or channels."""
        if self.tolerance is not None:
            return self.tolerance
        if self.kind.task != "classes":
            return VALUES_LIMIT
        # In a small sample one changed answer is over 1%, and proves little.
        return max(ANSWERS_LIMIT, float(self.weights.max() / self.weights.sum()) * (1 + 1e-9))

    @property
    def part_limit(self) -> float:
        """The limit for one class or channel."""
        if self.tolerance is None:
            return VALUES_LIMIT
        return self.tolerance * (_CLASS_FACTOR if self.kind.task == "classes" else 1)

    def change(self, got: np.ndarray) -> Change:
        return changes.change(self.wanted, got, self.kind, self.weights)

    def measures(self, got: np.ndarray, change: Change) -> list[Measure]:
        """The change as a whole, and then that of the worst class or channel by each measure."""
        whole = "changed answers" if self.kind.task == "classes" else "relative error"
        found = [Measure(self.name, whole, change.error, self.limit)]
        if not math.isfinite(change.error):
            return found
        parts = [self._channels(got)]
        if self.kind.task != "values":
            parts += [self._overlaps(got), *self._label_losses(got)]
        return found + [max(part, key=Measure.share) for part in parts if part]

    def _channels(self, got: np.ndarray) -> list[Measure]:
        """Each channel in its own units. Of probabilities, those whose answer never varies."""
        if self.wanted.dtype.kind != "f":
            return []
        errors, spreads = changes.channel_errors(self.wanted, got, self.weights)
        if self.kind.task == "values":
            judged = np.ones(len(errors), bool)
            # A constant or almost dead channel has no units of its own.
            varies = (self.wanted != np.median(self.wanted, 0)).sum(0) >= RARE
            units = np.where(varies, spreads, spreads.max() or np.abs(self.wanted).max() or 1)
        else:
            answers = self.kind.answers(self.wanted)
            judged = np.broadcast_to((answers == answers[0]).all(0), errors.shape)
            units = np.maximum(spreads, _LEAST_PROBABILITY_SPREAD)
        limit = self.part_limit * _luck(len(errors))
        return [
            Measure(self.name, f"relative error in channel {c}", float(errors[c] / units[c]), limit)
            for c in np.flatnonzero(judged)
        ]

    def _overlaps(self, got: np.ndarray) -> list[Measure]:
        """For each class, the answers that it lost or gained, over those that it has in either.

        Near-ties are excused, and so is a single answer.
        """
        before, after = self.kind.answers(self.wanted), self.kind.answers(got)
        changed = before != after
        clear = changed & ~self.kind.near_ties(self.wanted, got)
        had, gained = self._sums(before), self._sums(after, changed)
        moved, clearly, count = (
            self._sums(np.hstack([before, after]), np.tile(mask, 2), power)
            for mask, power in ((changed, 1), (clear, 1), (clear, 0))
        )
        rows, found = self.rows_by_class(), []
        luck = int(_luck(len(rows)))
        for name, weight in moved.items():
            union, errors = had.get(name, 0) + gained.get(name, 0), [0.0]
            if count.get(name, 0) > luck:
                errors.append(clearly[name] / union)
            if rows.get(name, 0) >= RARE:
                errors.append(weight / union - _MOST_TIES - 1 / math.sqrt(rows[name]))
            what = f"overlap lost by class {name!r}"
            found.append(Measure(self.name, what, max(errors), self.part_limit))
        return found

    def _label_losses(self, got: np.ndarray) -> list[list[Measure]]:
        """The loss of accuracy, and of each class's recall. It may be what chance explains."""
        if self.right is None:
            return []
        was, now = (self.kind.answers(table) == self.right for table in (self.wanted, got))
        total, lost, won = (self._sums(self.right, mask) for mask in (None, was & ~now, now & ~was))
        variance = self._sums(self.right, was != now, 2)
        recalls = [
            Measure(
                self.name,
                f"recall lost by class {name!r}",
                (lost.get(name, 0) - won.get(name, 0)) / total[name],
                max(self.part_limit, 2 * math.sqrt(variance[name]) / total[name]),
            )
            for name in variance
        ]
        shares = self.weights / self.weights.sum() / was.shape[1]
        drop = float(shares @ (was.sum(1) - now.sum(1)))
        noise = 2 * math.sqrt(np.square(shares) @ (was != now).sum(1))
        limit = max(self.part_limit / _CLASS_FACTOR, noise)
        return [[Measure(self.name, "accuracy lost", drop, limit)], recalls]

    def accuracy(self, got: np.ndarray) -> Accuracy | None:
        """How well the original and `got` fit the labels, if there are any."""
        if self.right is None:
            return None
        tables, right = (self.wanted, got), self.right
        before, after = (changes.score(t, right, self.kind, self.weights) for t in tables)
        recall = {}
        if self.kind.task != "values":
            was, now = (self._sums(right, self.kind.answers(t) == right) for t in tables)
            for name, total in self._sums(right).items():
                recall[str(name)] = was.get(name, 0) / total, now.get(name, 0) / total
        return Accuracy(self.name, before.name, before.value, after.value, recall)

    def rows_by_class(self) -> dict[int | str, int]:
        """In how many judged rows the original gives each class."""
        answers = self.kind.answers(self.wanted)
        given = answers != NO_CLASS
        classes, which = np.unique(answers[given], return_inverse=True)
        pairs = np.unique(self.rows[given.nonzero()[0]] * len(classes) + which)
        counts = np.bincount(pairs % max(len(classes), 1), minlength=len(classes))
        known = range(self.wanted.shape[1]) if self.wanted.dtype.kind == "f" else ()
        return dict.fromkeys(known, 0) | dict(zip(classes.tolist(), counts.tolist(), strict=True))

    def _sums(
        self, answers: np.ndarray, where: np.ndarray | None = None, power: int = 1
    ) -> dict[int | str, float]:
        """For each class among `answers[where]`, the sum of its lines' weights to a power."""
        chosen = (answers != NO_CLASS) & (True if where is None else where)
        classes, which = np.unique(answers[chosen], return_inverse=True)
        sums = np.bincount(which, self.weights[chosen.nonzero()[0]] ** power)
        return dict(zip(classes.tolist(), sums.tolist(), strict=True))


def _luck(parts: int) -> float:
    """The worst of many classes or channels is worse by chance: 2 for 100, and 3 for 1,000."""
    return max(1.0, math.log10(max(parts, 1)))
