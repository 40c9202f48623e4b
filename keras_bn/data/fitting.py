"""What a model takes, and how data is matched, shaped and cast to it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import keras
import numpy as np
from keras import tree

from ..errors import InputError
from ..graph import input_layers, input_structure
from .sources import Nest
from .tensors import ArrayLike, is_text, to_array

Shape: TypeAlias = tuple[int | None, ...]
TreePath: TypeAlias = tuple[str | int, ...]


@dataclass(frozen=True)
class Input:
    """One input. A subclassed model declares no dtype, and perhaps no shape."""

    name: str
    shape: Shape | None = None
    dtype: str | None = None


@dataclass(frozen=True)
class Signature:
    """The inputs in `keras.tree.flatten` order, and the nesting that the model takes them in.

    Unless they are `declared`, they tell how the model was first called. That helps to read a
    table or an image, and binds nothing.
    """

    inputs: tuple[Input, ...]
    structure: Nest
    declared: bool
    float_dtype: str

    @staticmethod
    def of(model: keras.Model) -> "Signature":
        float_dtype = "float64" if model.compute_dtype == "float64" else "float32"
        if getattr(model, "inputs", None):
            structure = tree.map_structure(lambda _: 0, input_structure(model))
            inputs = [
                Input(_name(path) or layer.name, tuple(x.shape), x.dtype)
                for path, layer, x in zip(
                    _by_path(structure), input_layers(model), model.inputs, strict=True
                )
            ]
            return Signature(tuple(inputs), structure, True, float_dtype)
        built = (model.get_build_config() or {}).get("input_shape")
        if isinstance(built, dict):
            inputs = [Input(name, _hint(built[name])) for name in sorted(built)]
            return Signature(tuple(inputs), dict.fromkeys(built, 0), False, float_dtype)
        return Signature((Input("input", _hint(built)),), 0, False, float_dtype)

    def narrowed(self, shapes: Sequence[Shape]) -> "Signature":
        """With the sizes that `shapes` fixes, if it has a shape for each input."""
        if len(shapes) != len(self.inputs):
            return self
        inputs = []
        for wanted, shape in zip(self.inputs, shapes, strict=True):
            own = wanted.shape if wanted.shape and len(wanted.shape) == len(shape) else shape
            sizes = tuple(given or size for given, size in zip(shape, own, strict=True))
            inputs.append(replace(wanted, shape=sizes))
        return replace(self, inputs=tuple(inputs))

    @property
    def names(self) -> list[str]:
        return [wanted.name for wanted in self.inputs]

    def pack(self, flat: Sequence[ArrayLike]) -> Nest:
        return tree.pack_sequence_as(self.structure, list(flat))

    def select(self, data: Nest) -> Nest:
        """The arrays of `data` that the model takes, nested as it takes them."""
        if not self.declared:
            return data
        given = _by_path(data)
        named = {_name(path): leaf for path, leaf in given.items() if _name(path)}
        paths = list(_by_path(self.structure))
        if named and given.keys() >= set(paths):
            return self.pack([given[path] for path in paths])
        if named.keys() >= set(self.names):
            return self.pack([named[name] for name in self.names])
        if len(given) == len(paths) and (not named or len(given) == 1):
            return self.pack(list(given.values()))
        if named:
            missing = [name for name in self.names if name not in named]
            raise InputError(
                f"The model takes the inputs {self.names}, but the data has the keys "
                f"{list(named)}. Add {missing}."
            )
        raise InputError(
            f"The model takes the inputs {self.names}, but the data has {len(given)} array(s). "
            "Pass one for each, without labels: those go in labels=."
        )

    def fit(self, selected: Nest) -> list[np.ndarray]:
        """One array for each input, in its shape and dtype."""
        arrays = [to_array(leaf) for leaf in tree.flatten(selected)]
        if self.declared:
            pairs = zip(arrays, self.inputs, strict=True)
            arrays = [_cast(_shaped(x, wanted), wanted) for x, wanted in pairs]
        else:
            arrays = [x.astype(self.float_dtype) if x.dtype.kind == "f" else x for x in arrays]
        common_length(arrays)
        return arrays


def common_length(arrays: Sequence[ArrayLike]) -> int:
    """The number of rows that all of `arrays` have."""
    if not arrays or any(len(x.shape) == 0 for x in arrays):
        raise InputError("The data has no axis that counts the rows. A dataset must be batched.")
    lengths = [int(x.shape[0]) for x in arrays]
    if len(set(lengths)) > 1:
        raise InputError(
            f"The data's arrays differ in length: {lengths}. Give them all the same rows."
        )
    return lengths[0]


def _by_path(nest: Nest) -> dict[TreePath, ArrayLike]:
    return dict(tree.flatten_with_path(nest))


def _name(path: TreePath) -> str:
    """What a leaf under a dict key is called; other leaves have no name."""
    return "_".join(map(str, path)) if any(isinstance(key, str) for key in path) else ""


def _hint(built: Nest) -> Shape | None:
    if isinstance(built, list | tuple) and all(isinstance(size, int | None) for size in built):
        return (None, *built[1:])
    return None


def _shaped(array: np.ndarray, wanted: Input) -> np.ndarray:
    """`array`, with a last axis of 1 added or dropped as `predict` does."""
    shape, fitted = wanted.shape or (), array
    if 0 < array.ndim == len(shape) - 1 and shape[-1] == 1:
        fitted = array[..., None]
    elif array.ndim == len(shape) + 1 and array.shape[-1] == 1:
        fitted = array[..., 0]
    sizes = zip(fitted.shape[1:], shape[1:], strict=False)
    if fitted.ndim != len(shape) or any(size not in (None, given) for given, size in sizes):
        raise InputError(
            f"Input {wanted.name!r} takes the shape {shape}, but the data's rows have "
            f"{array.shape[1:]}. The first axis must count the rows, and a dataset must be batched."
        )
    return fitted


def _cast(array: np.ndarray, wanted: Input) -> np.ndarray:
    if array.dtype.kind not in ("O" if wanted.dtype == "string" else "biuf"):
        given = "text" if is_text(array) else array.dtype
        raise InputError(f"Input {wanted.name!r} takes {wanted.dtype}, but the data is {given}.")
    if wanted.dtype == "string" or array.dtype == wanted.dtype:
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        cast = array.astype(wanted.dtype)
        if cast.dtype.kind in "iu":
            # A fraction is cut off, as in `fit`. Anything more has wrapped round, or was NaN.
            lost = ~(np.abs(cast.astype("float64") - array) < 1)
        else:
            lost = np.isfinite(array) != np.isfinite(cast)
    if lost.any():
        raise InputError(
            f"Input {wanted.name!r} takes {wanted.dtype}, which cannot hold the data's value "
            f"{array[lost][0]}. Remove or replace such values."
        )
    return cast
