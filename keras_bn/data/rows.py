"""Some examples, and ways to join and choose them."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Rows:
    """One array for each input of a model, and one for each labelled output, all of one length."""

    arrays: list[np.ndarray]
    labels: list[np.ndarray] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.arrays[0])

    def __getitem__(self, chosen: slice | np.ndarray) -> "Rows":
        return Rows([x[chosen] for x in self.arrays], [y[chosen] for y in self.labels])

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (*self.arrays, *self.labels))

    def cut(self, size: int) -> list["Rows"]:
        return [self[start : start + size] for start in range(0, len(self), size)]


def by_shape(parts: Iterable[Rows]) -> list[Rows]:
    """Join the parts whose rows have the same shapes."""
    groups: dict[tuple[tuple[int, ...], ...], list[Rows]] = {}
    for part in filter(len, parts):
        shapes = tuple(x.shape[1:] for x in (*part.arrays, *part.labels))
        groups.setdefault(shapes, []).append(part)
    return [
        Rows(_joined([part.arrays for part in group]), _joined([part.labels for part in group]))
        for group in groups.values()
    ]


def _joined(parts: list[list[np.ndarray]]) -> list[np.ndarray]:
    return [np.concatenate(arrays) for arrays in zip(*parts, strict=True)]


def spread(count: int, wanted: int | None) -> range | np.ndarray:
    """Ascending row numbers from all over `count` rows, which may be sorted by class."""
    if wanted is None or count <= wanted:
        return range(count)
    return np.sort(np.random.default_rng(0).choice(count, wanted, replace=False))


def draw(parts: Iterable[Rows], wanted: int) -> list[Rows]:
    """`wanted` rows of a stream, each as likely as any other, while holding twice as many.

    Each row gets a random ticket, and the lowest tickets win.
    """
    rng = np.random.default_rng(0)
    held: list[tuple[np.ndarray, Rows]] = []
    count, highest = 0, 1.0
    for part in parts:
        tickets = rng.random(len(part))
        held += _at_most(highest, [(tickets, part)])
        count += int((tickets <= highest).sum())
        if count > 2 * wanted:
            count, highest = wanted, _last_winner(held, wanted)
            held = _at_most(highest, held)
    winners = _at_most(_last_winner(held, wanted), held) if held else []
    return by_shape(part for _, part in winners)


def _last_winner(held: list[tuple[np.ndarray, Rows]], wanted: int) -> float:
    return float(np.sort(np.concatenate([tickets for tickets, _ in held]))[:wanted][-1])


def _at_most(highest: float, held: list[tuple[np.ndarray, Rows]]) -> list[tuple[np.ndarray, Rows]]:
    return [(t[t <= highest], part[t <= highest]) for t, part in held if t.min() <= highest]
