"""Run the original over the whole data, and keep some rows to calibrate on and some to judge on."""

import time
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from keras_bn import InputError

from ..check.changes import OutputKind
from ..data import Data, Rows, by_shape, cut
from ..model import Arrays, Inputs
from ..progress import Progress
from .pool import Pool

MIN_ROWS, MAX_ROWS, MAX_BYTES = 64, 8192, 400_000_000
# At most half of the rows calibrate, and no more than these.
_CALIBRATION_ROWS, _CALIBRATION_BYTES = 1024, 80_000_000
# A stream may be endless, and a large model slow.
_SCAN_SECONDS, _STREAM_ROWS = 90, 2**17
_PART_BYTES, _PROGRESS_SECONDS = 2**22, 10


@dataclass(frozen=True)
class Sample:
    """Batches of rows. `weights` say how many rows of the data each judged row stands for.

    They come from `scanned` rows, which are the `whole` data or not.
    """

    calibration: list[Rows]
    judged: list[Rows]
    weights: list[np.ndarray]
    scanned: int
    whole: bool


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
    pool, read, told = Pool(kinds, capacity), 0, time.perf_counter()
    for part in data.stream(limit, data.rows_in(_PART_BYTES)):
        if time.perf_counter() > told + _PROGRESS_SECONDS:
            progress(f"Choosing rows for int8: {read:,} read")
            told = time.perf_counter()
        read += len(part)
        for batch in cut(inputs, part):
            pool.add(batch, tables_of(batch.arrays))
    if len(pool.tickets) < needed:
        raise InputError(
            f"For int8, {len(pool.tickets)} rows of data are too few. Pass at least {needed}, "
            "and better a thousand."
        )
    most = max(min(_CALIBRATION_ROWS, data.rows_in(_CALIBRATION_BYTES)), needed // 2)
    calibration, judged = (
        [batch for rows in by_shape(parts) for batch in cut(inputs, rows)]
        for parts in pool.split(most, data.fixed_batch or 1)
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
