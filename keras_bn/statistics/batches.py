"""A model's inputs, batch by batch, from arrays, `tf.data`, a `PyDataset` or any re-iterable."""

from collections.abc import Iterable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops, tree

from ..errors import InputError
from ..graph.structure import has_graph, input_structure


class Batches:
    """Can be iterated many times. `count` is the number of batches, where it is known."""

    def __init__(self, model: keras.Model, data: Any, batch_size: int) -> None:
        if not isinstance(batch_size, int) or batch_size < 1:
            raise InputError(f"`batch_size` must be a positive integer. Received: {batch_size!r}")
        self.data, self.batch_size, self.count = data, batch_size, None
        self.streamed = not all(hasattr(leaf, "shape") for leaf in tree.flatten(data))
        if isinstance(data, Iterator):
            raise InputError(
                "`data` is an iterator, which can be read only once. "
                "Pass arrays, a tf.data.Dataset or a keras.utils.PyDataset."
            )
        if not self.streamed:
            self._check_arrays(model)
        elif isinstance(data, keras.utils.PyDataset):
            self.count = data.num_batches
            self._check_finite(self.count is not None)
        elif hasattr(data, "cardinality"):
            cardinality = int(data.cardinality())
            self._check_finite(cardinality != -1)  # tf.data.INFINITE_CARDINALITY
            self.count = cardinality if cardinality >= 0 else None
        elif not isinstance(data, Iterable) or isinstance(data, str | list | tuple | dict):
            raise InputError(
                "`data` must be NumPy arrays, a tf.data.Dataset or a keras.utils.PyDataset. "
                f"Received: {type(data).__name__}"
            )

    def _check_arrays(self, model: keras.Model) -> None:
        arrays = tree.flatten(self.data)
        if has_graph(model) and len(arrays) != len(model.inputs):
            raise InputError(
                f"The model has {len(model.inputs)} input(s), but `data` has {len(arrays)} arrays. "
                "Pass the inputs alone, without labels."
            )
        lengths = {len(array) for array in arrays}
        if len(lengths) != 1:
            raise InputError(f"The arrays in `data` differ in length: {sorted(lengths)}.")
        self.count = -(-lengths.pop() // self.batch_size)

    @staticmethod
    def _check_finite(finite: bool) -> None:
        if not finite:
            raise InputError("`data` never ends. Pass a finite part, such as dataset.take(100).")

    def __iter__(self) -> Iterator[Any]:
        if not self.streamed:
            for start in range(0, (self.count or 0) * self.batch_size, self.batch_size):
                rows = slice(start, start + self.batch_size)
                yield tree.map_structure(lambda x, rows=rows: _plain(x[rows]), self.data)
            return
        indexed = isinstance(self.data, keras.utils.PyDataset)
        for batch in (self.data[i] for i in range(self.count or 0)) if indexed else self.data:
            yield tree.map_structure(_plain, keras.utils.unpack_x_y_sample_weight(batch)[0])


def _plain(array: Any) -> Any:
    """A tensor of this backend as it is; anything else as a NumPy array."""
    return array if ops.is_tensor(array) else np.asarray(array)


def input_tensors(model: keras.Model, batch: Any) -> list[Any]:
    """One tensor for each of `model.inputs`, converted as the model's own call would."""
    expected = input_structure(model)
    if isinstance(batch, dict):
        keys = list(expected) if isinstance(expected, dict) else [x.name for x in model.inputs]
        if not batch.keys() >= set(keys):
            raise InputError(f"`data` has the keys {list(batch)}, but the model takes {keys}.")
        batch = (
            {k: batch[k] for k in keys} if isinstance(expected, dict) else [batch[k] for k in keys]
        )
    arrays: list[Any] = tree.flatten(batch)
    if len(arrays) != len(model.inputs):
        raise InputError(
            f"The model has {len(model.inputs)} input(s), but a batch has {len(arrays)} arrays."
        )
    return list(map(_fit, model.inputs, arrays))


def _fit(value: keras.KerasTensor, array: Any) -> Any:
    shape = fitted_shape(tuple(array.shape), value.shape)
    if shape is None:
        raise InputError(
            f"A batch has shape {tuple(array.shape)}, but the model takes {value.shape}. "
            "A tf.data.Dataset must be batched."
        )
    if not ops.is_tensor(array) and value.dtype != "string":
        array = array.astype(value.dtype)
    return ops.reshape(ops.convert_to_tensor(array, value.dtype), shape)


def fitted_shape(shape: tuple[int, ...], wanted: Any) -> tuple[int, ...] | None:
    """`shape`, with a last axis of 1 added or dropped as Keras does, if it then fits `wanted`."""
    if len(shape) == len(wanted) - 1 and wanted[-1] == 1:
        shape = (*shape, 1)
    elif len(shape) == len(wanted) + 1 and shape[-1] == 1:
        shape = shape[:-1]
    if len(shape) != len(wanted):
        return None
    return (
        shape if all(w in (None, s) for s, w in zip(shape[1:], wanted[1:], strict=True)) else None
    )
