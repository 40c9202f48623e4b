"""What a reader returns: rows that can be read by number, or batches that come one by one."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

# Arrays, tensors or tables, alone or nested in lists, tuples and dicts.
Nest: TypeAlias = Any
# What 0 and 255 become in an image.
PixelRange: TypeAlias = tuple[float, float]


@dataclass(frozen=True)
class Indexed:
    """`read` takes ascending row numbers, and returns the model's inputs for them.

    `labels` are those of all `count` rows, if the source has its own.
    """

    count: int
    read: Callable[[np.ndarray], Nest]
    labels: Nest = None


@dataclass(frozen=True)
class Stream:
    """`read` yields batches as `fit` takes them. `batches` is their number, if it is known.

    `read(False)` says that the caller will stop early, so that any order will do.
    """

    read: Callable[[bool], Iterator[Nest]]
    batches: int | None = None
