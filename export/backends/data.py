"""The user's data as the second process sees it. It stays in the first, and is read on demand."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_bn.data import Nest, to_array

from .channel import Kept

# Called in the second process, it is made in the first as a `Kept`.
Remote = Any


def lent(data: Nest) -> Nest:
    """`data`, with a stand-in for each array, dataset and generator in it."""
    if isinstance(data, list | tuple | dict):
        return tree.map_structure(lent, data)
    if isinstance(data, str | bytes | os.PathLike) or hasattr(data, "iloc"):
        return data
    if getattr(data, "shape", None):
        if not isinstance(data, np.ndarray) and not hasattr(data, "dims"):
            # Tensors differ in how they are indexed. NumPy's and HDF5's arrays may be huge files.
            data = to_array(data)
        return _Array(data.shape, data.dtype, Kept(lambda rows: np.asarray(data[rows])))
    if isinstance(data, keras.utils.PyDataset):
        return _PyDataset(data.num_batches, Kept(lambda index: _as_numpy(data[index])))
    if isinstance(data, Iterator):
        return _Generator(Kept(lambda: _as_numpy(next(data))))
    if isinstance(data, Iterable):
        return _Batches(Kept(lambda: lent(iter(data))), Kept(lambda: len(data)))  # type: ignore[arg-type]
    return data


def _as_numpy(batch: Nest) -> Nest:
    def convert(leaf: Any) -> Any:
        return to_array(leaf) if hasattr(leaf, "shape") and not hasattr(leaf, "iloc") else leaf

    return tree.map_structure(convert, batch)


@dataclass(frozen=True)
class _Array:
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    read: Remote

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, rows: Any) -> Any:
        return self.read(rows)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)


class _PyDataset(keras.utils.PyDataset):
    def __init__(self, count: int | None, read: Remote) -> None:
        super().__init__()
        self.count, self.read = count, read

    @property
    def num_batches(self) -> int | None:
        return self.count

    def __getitem__(self, index: int) -> Nest:
        return self.read(index)


@dataclass(frozen=True)
class _Generator(Iterator[Nest]):
    advance: Remote

    def __next__(self) -> Nest:
        return self.advance()


@dataclass(frozen=True)
class _Batches:
    start: Remote
    length: Remote

    def __iter__(self) -> Iterator[Nest]:
        batches: Iterator[Nest] = self.start()
        return batches

    def __len__(self) -> int:
        return int(self.length())
