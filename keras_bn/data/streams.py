"""Data that comes in batches: `tf.data`, a `PyDataset`, a data loader or a generator."""

import copy
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sized

import keras
import numpy as np
from keras import tree

from ..errors import InputError
from .sources import Nest, Stream

HELD_BYTES = 2**30
# A batch counts as at least this large, so that a limit in bytes also stops tiny batches soon.
SMALLEST_BATCH = 2**15
_INFINITE_CARDINALITY = -1


def open_stream(data: Iterable[Nest]) -> Stream:
    if isinstance(data, keras.utils.PyDataset):
        return _py_dataset(data)
    if isinstance(data, Iterator):
        return Stream(_Replay(data).read)
    if not hasattr(data, "cardinality"):
        return Stream(lambda _: iter(data), _length(data))
    batches = int(data.cardinality())
    if batches == _INFINITE_CARDINALITY:
        return _endless(lambda: iter(data))
    return Stream(lambda _: iter(data), batches if batches >= 0 else None)


def _length(data: Iterable[Nest]) -> int | None:
    try:
        return len(data) if isinstance(data, Sized) else None
    except TypeError:
        # A PyTorch loader has a length only if its dataset has.
        return None


def _endless(start: Callable[[], Iterator[Nest]]) -> Stream:
    def read(whole: bool) -> Iterator[Nest]:
        if whole:
            raise InputError("The data never ends. Pass a finite part, such as dataset.take(100).")
        return start()

    return Stream(read)


def _py_dataset(data: keras.utils.PyDataset) -> Stream:
    batches = data.num_batches
    if batches is None:
        return _endless(lambda: (data[index] for index in itertools.count()))

    def read(whole: bool) -> Iterator[Nest]:
        order = np.arange(batches) if whole else np.random.default_rng(0).permutation(batches)
        return (data[int(index)] for index in order)

    return Stream(read, batches)


class _Replay:
    """A generator can be read only once, so what it has given is kept, up to `HELD_BYTES`."""

    def __init__(self, generator: Iterator[Nest]) -> None:
        self.generator = generator
        self.held: list[Nest] = []
        self.size = 0

    def read(self, whole: bool) -> Iterator[Nest]:
        for index in itertools.count():
            if index == len(self.held) and not self._advance(whole):
                return
            yield self.held[index]

    def _advance(self, whole: bool) -> bool:
        if self.size > HELD_BYTES:
            if whole:
                raise InputError(
                    f"The generator has not ended after {len(self.held):,} batches, and no more "
                    "can be kept. Pass a finite part, such as itertools.islice(generator, 100)."
                )
            return False
        for batch in itertools.islice(self.generator, 1):
            # A generator may fill the same buffer again.
            self.held.append(tree.map_structure(copy.copy, batch))
            size = sum(4 * math.prod(getattr(x, "shape", ())) for x in tree.flatten(batch))
            self.size += max(size, SMALLEST_BATCH)
            return True
        return False
