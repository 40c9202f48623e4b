"""Cut rows into batches, and join the answers to them."""

import itertools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from ..model import Arrays, Inputs, to_array

_BATCH_BYTES = 2**22


def batches(inputs: Inputs, rows: Arrays, first: Iterable[int] = ()) -> list[Arrays]:
    """`rows` in batches of the `first` sizes, then of bounded size.

    Where the model fixes the size, all batches have that one, and rows left over are dropped.
    """
    fixed, count = inputs.ports[0].shape[0], len(rows[0])
    size = fixed or int(np.clip(_BATCH_BYTES // max(sum(x[:1].nbytes for x in rows), 1), 1, 64))
    sizes = itertools.chain(() if fixed else first, itertools.repeat(size))
    start, stop, parts = 0, count - count % fixed if fixed else count, []
    while start < stop:
        end = start + next(sizes)
        parts.append([x[start:end] for x in rows])
        start = end
    return parts


def predict(run: Callable[[Arrays], list[Any]], parts: list[Arrays]) -> Arrays:
    results = [[np.atleast_1d(to_array(y)) for y in run(part)] for part in parts]
    return [np.concatenate(output) for output in zip(*results, strict=True)]
