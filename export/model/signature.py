"""What a model takes and returns: names, shapes, dtypes and nesting."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from keras_bn import InputError
from keras_bn.graph import input_layers, input_structure, output_names

Arrays = list[np.ndarray]


@dataclass(frozen=True)
class Port:
    """An input or output. None stands for a free axis."""

    name: str
    shape: tuple[int | None, ...]
    dtype: str

    @property
    def key(self) -> str:
        """Its name in a SavedModel signature, where TensorFlow allows few characters."""
        return re.sub(r"[^A-Za-z0-9_.-]|^[_.-]", lambda match: f"x{ord(match[0]):x}", self.name)

    @property
    def spec(self) -> tf.TensorSpec:
        return tf.TensorSpec(self.shape, self.dtype)

    def cast(self, array: np.ndarray) -> np.ndarray:
        if self.dtype == "string":
            return (
                np.strings.decode(array).astype(object)
                if array.dtype.kind == "S"
                else array.astype(object)
            )
        return array.astype(self.dtype)


@dataclass(frozen=True)
class Inputs:
    """The input ports in `keras.tree.flatten` order, and the nesting that the model takes."""

    ports: tuple[Port, ...]
    structure: Any

    def pack(self, flat: Any) -> Any:
        return tree.pack_sequence_as(self.structure, list(flat))

    def call(self, model: keras.Model, arrays: Arrays) -> Any:
        """The model's outputs at inference, in its own structure."""
        return model(self.pack(map(tf.convert_to_tensor, arrays)), training=False)


def declares_inputs(model: keras.Model) -> bool:
    """Whether it was built from `keras.Input`s, whatever its `call` then does."""
    return bool(getattr(model, "inputs", None))


def inputs_of(model: keras.Model, example: Any = None) -> Inputs:
    """The declared inputs or, for a subclassed model, those of the example data."""
    if declares_inputs(model):
        if any(x.sparse or x.ragged for x in model.inputs):
            raise InputError("Sparse and ragged inputs cannot be exported. Make them dense.")
        structure = input_structure(model)
        names = _names(structure, [layer.name for layer in input_layers(model)])
        shapes = [(tuple(x.shape), x.dtype) for x in model.inputs]
    elif example is None:
        raise InputError(
            f"{model.name!r} does not declare its inputs. Pass example data (--data, or data=) "
            "to give their shapes and dtypes."
        )
    else:
        structure, arrays = example, tree.flatten(example)
        names = _names(structure, ["input"] * len(arrays))
        shapes = [((None, *x.shape[1:]), _dtype_for(model, x)) for x in arrays]
    ports = tuple(Port(name, *rest) for name, rest in zip(names, shapes, strict=True))
    return Inputs(ports, tree.map_structure(lambda _: 0, structure))


def _dtype_for(model: keras.Model, array: np.ndarray) -> str:
    if array.dtype.kind == "f":
        return "float64" if model.compute_dtype == "float64" else "float32"
    return "string" if array.dtype.kind in "OSU" else str(array.dtype.name)


def outputs_of(model: keras.Model, inputs: Inputs, results: Any) -> tuple[Port, ...]:
    """The output ports, given the traced `results` of the model."""
    flat = tree.flatten(results)
    if not all(isinstance(x, tf.Tensor) for x in flat):
        raise InputError(f"{model.name!r} returns something other than dense tensors.")
    declared = declares_inputs(model) and len(model.outputs) == len(flat)
    fallback = output_names(model) if declared else ["output"] * len(flat)
    names = _names(results, fallback, taken={port.name for port in inputs.ports})
    return tuple(
        Port(name, tuple(x.shape) if x.shape.rank is not None else (), x.dtype.name)
        for name, x in zip(names, flat, strict=True)
    )


def _names(structure: Any, fallback: list[str], taken: set[str] | None = None) -> list[str]:
    """The dict key of each leaf, else its fallback; numbered where that is ambiguous."""
    paths = [path for path, _ in tree.flatten_with_path(structure)]
    wishes = [
        "_".join(map(str, path)) if any(isinstance(key, str) for key in path) else name
        for path, name in zip(paths, fallback, strict=True)
    ]
    counts, used, names = Counter(wishes), set(taken or ()), []
    for wish in wishes:
        name, number = wish, 0
        while name in used or (name == wish and counts[wish] > 1):
            name, number = f"{wish}_{number}", number + 1
        used.add(name)
        names.append(name)
    return names


def to_array(tensor: Any) -> np.ndarray:
    """Floats as float64, and text as str, so that runtimes can be compared."""
    array = np.asarray(tensor)
    if array.dtype.kind in "OSU":
        text = [x.decode() if isinstance(x, bytes) else str(x) for x in array.ravel()]
        return np.array(text, object).reshape(array.shape)
    return array if array.dtype.kind in "biu" else array.astype("float64")


def weight_bytes(model: keras.Model) -> int:
    """The size of the weights at four bytes or more each, as they are exported."""
    return sum(v.shape.num_elements() * max(tf.as_dtype(v.dtype).size, 4) for v in model.variables)
