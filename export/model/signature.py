"""What a model takes and returns: names, shapes, dtypes and nesting."""

import keyword
import re
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from keras_bn import InputError
from keras_bn.graph import input_layers, input_structure, output_names

from .shapes import InputShape, Shape, read_shapes, text

Arrays = list[np.ndarray]


@dataclass(frozen=True)
class Port:
    """An input or output of the model, and of its files.

    Attributes:
        name: Its dict key, else the name of its layer.
        shape: Its sizes, the batch first. None stands for a free axis, which takes any size.
        dtype: Its dtype in the model, such as "float32".
    """

    name: str
    shape: Shape
    dtype: str

    @property
    def key(self) -> str:
        """Its name in a SavedModel signature, where TensorFlow allows few characters."""
        return re.sub(r"[^A-Za-z0-9_.-]|^[_.-]", _escape, self.name)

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


class _RenamedPort(Port):
    @property
    def key(self) -> str:
        return re.sub(r"[^a-z0-9_]|^_", _escape, self.name) + "_"


def _escape(match: re.Match[str]) -> str:
    return f"x{ord(match[0]):x}"


def _input_ports(names: list[str], specs: list[tuple[Shape, str]]) -> tuple[Port, ...]:
    """TensorFlow also makes a Python parameter of each key, which must be legal and unique."""
    ports = [Port(name, *spec) for name, spec in zip(names, specs, strict=True)]
    parameters = [re.sub(r"\W", "_", port.key.lower()) for port in ports]
    counts = Counter([*parameters, *keyword.kwlist, "self"])
    return tuple(
        port if counts[parameter] == 1 else _RenamedPort(port.name, port.shape, port.dtype)
        for port, parameter in zip(ports, parameters, strict=True)
    )


@dataclass(frozen=True)
class Inputs:
    """The input ports in `keras.tree.flatten` order, and the nesting that the model takes."""

    ports: tuple[Port, ...]
    structure: Any

    @property
    def shapes(self) -> tuple[Shape, ...]:
        return tuple(port.shape for port in self.ports)

    def pack(self, flat: Any) -> Any:
        return tree.pack_sequence_as(self.structure, list(flat))

    def with_shapes(self, shapes: Iterable[Shape]) -> "Inputs":
        pairs = zip(self.ports, shapes, strict=True)
        return replace(self, ports=tuple(replace(port, shape=shape) for port, shape in pairs))

    def call(self, model: keras.Model, arrays: Arrays) -> Any:
        """The model's outputs at inference, in its own structure."""
        return model(self.pack(map(tf.convert_to_tensor, arrays)), training=False)


def declares_inputs(model: keras.Model) -> bool:
    """Whether it was built from `keras.Input`s, whatever its `call` then does."""
    return bool(getattr(model, "inputs", None))


def inputs_of(
    model: keras.Model, example: Any = None, input_shape: InputShape | None = None
) -> Inputs:
    """The declared inputs or, for a subclassed model, those of the example data.

    `input_shape` frees axes of the example data, fixes free ones, or stands in for the data.
    """
    given = read_shapes(input_shape)
    if declares_inputs(model):
        if any(x.sparse or x.ragged for x in model.inputs):
            raise InputError("Sparse and ragged inputs cannot be exported. Make them dense.")
        structure = input_structure(model)
        names = _names(structure, [layer.name for layer in input_layers(model)])
        shapes = [(tuple(x.shape), x.dtype) for x in model.inputs]
    elif example is not None:
        structure, arrays = example, tree.flatten(example)
        names = _names(structure, ["input"] * len(arrays))
        shapes = [((None, *x.shape[1:]), _dtype_for(model, x)) for x in arrays]
    elif given:
        return _from_shapes(model, given)
    else:
        raise InputError(
            f"{model.name!r} does not declare its inputs. Pass example data (--data, or data=) "
            "or their shapes (--input-shape, or input_shape=)."
        )
    ports = _input_ports(names, shapes)
    inputs = Inputs(ports, tree.map_structure(lambda _: 0, structure))
    wanted = _by_name(given, names)
    return inputs.with_shapes(
        _reshaped(port, wanted.get(port.name), may_free=not declares_inputs(model))
        for port in ports
    )


def _from_shapes(model: keras.Model, given: dict[str, Shape] | list[Shape]) -> Inputs:
    """Float inputs, for a model that has neither declared them nor been given data."""
    if isinstance(given, dict):
        structure: Any = dict.fromkeys(given, 0)
    else:
        structure = [0] * len(given) if len(given) > 1 else 0
    names = _names(structure, ["input"] * len(given))
    shapes, dtype = _by_name(given, names), _dtype_for(model, np.zeros(0))
    return Inputs(_input_ports(names, [((None, *shapes[n]), dtype) for n in names]), structure)


def _by_name(given: dict[str, Shape] | list[Shape], names: list[str]) -> dict[str, Shape]:
    if isinstance(given, dict) and given.keys() <= set(names):
        return given
    if isinstance(given, list) and len(given) in (0, len(names)):
        return dict(zip(names, given, strict=False))
    raise InputError(
        f"The model's inputs are {', '.join(names)}. Give --input-shape (input_shape=) one shape "
        "for each, in that order, or name some of them, as in NAME=None,None,3."
    )


def _reshaped(port: Port, wanted: Shape | None, *, may_free: bool) -> Shape:
    """`wanted`, with the port's batch axis unless it has one of its own."""
    if wanted is None:
        return port.shape
    shape = wanted if len(wanted) == len(port.shape) else (port.shape[0], *wanted)
    fits = len(shape) == len(port.shape) and all(
        old is None or new == old or (new is None and may_free)
        for old, new in zip(port.shape, shape, strict=True)
    )
    if not fits:
        source = "the data gives" if may_free else "the model declares"
        raise InputError(
            f"The input shape {text(wanted)} does not fit {port.name!r}, for which {source} "
            f"{text(port.shape[1:])} after the batch axis."
        )
    return shape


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
