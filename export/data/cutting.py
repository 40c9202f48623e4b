"""Cut rows into batches that suit a model."""

import itertools
from collections.abc import Iterable

import numpy as np

from keras_bn.data import Rows

from ..model import Arrays, Inputs

_BATCH_BYTES, _BATCH_ROWS = 2**22, 64


def cut(inputs: Inputs, rows: Rows, first: Iterable[int] = ()) -> list[Rows]:
    """`rows` in batches of the `first` sizes, then of bounded size.

    Where the model fixes the size, all batches have that one, and rows left over are dropped.
    """
    if fixed := inputs.ports[0].shape[0]:
        return [batch for batch in rows.cut(fixed) if len(batch) == fixed]
    row_bytes = max(sum(x[:1].nbytes for x in rows.arrays), 1)
    size = int(np.clip(_BATCH_BYTES // row_bytes, 1, _BATCH_ROWS))
    edges = [0, *itertools.accumulate(first)]
    head = [rows[start:stop] for start, stop in itertools.pairwise(edges) if start < len(rows)]
    return head + rows[edges[-1] :].cut(size)


def batches(inputs: Inputs, rows: Arrays, first: Iterable[int] = ()) -> list[Arrays]:
    """As `cut`, for arrays without labels."""
    return [batch.arrays for batch in cut(inputs, Rows(rows), first)]
