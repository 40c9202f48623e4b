"""The user's example inputs: read no more than is needed, and fit them to the model."""

import itertools
import math
import os
import zipfile
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_bn import InputError
from keras_bn.statistics import Batches, fitted_shape

from ..errors import gist
from ..model import Arrays, Inputs, Port, declares_inputs, inputs_of

MAX_BYTES = 2**28


def load(model: keras.Model, data: Any, rows: int) -> tuple[Inputs, Arrays | None]:
    """The model's inputs, and up to `rows` rows of `data` as those inputs take them."""
    if data is None:
        return inputs_of(model), None
    declared = inputs_of(model) if declares_inputs(model) else None
    if declared and declared.ports[0].shape[0]:
        rows = max(rows, declared.ports[0].shape[0])
    if isinstance(data, str | os.PathLike):
        found = _read(os.fspath(data), declared, rows)
    else:
        found = _take(model, data, rows)
    inputs = declared or inputs_of(model, found)
    arrays = [_fit(x, port) for x, port in zip(_in_order(found, inputs), inputs.ports, strict=True)]
    lengths, fixed = {len(x) for x in arrays}, inputs.ports[0].shape[0] or 1
    if len(lengths) > 1:
        raise InputError("The data's arrays differ in length. Give each input the same rows.")
    if lengths.pop() < fixed:
        raise InputError(f"The data has fewer than {fixed} row(s). Pass at least one whole batch.")
    return inputs, arrays


def load_many(
    model: keras.Model, data: Any, rows: int, at_least: int, purpose: str
) -> tuple[Inputs, Arrays]:
    """As `load`, with as many rows as fit in `MAX_BYTES`, for judging by statistics."""
    inputs, first = load(model, data, 1)
    row_bytes = sum(x[:1].nbytes for x in first or ()) or 1
    at_least = max(at_least, 2 * (inputs.ports[0].shape[0] or 0))
    arrays = load(model, data, max(at_least, min(rows, MAX_BYTES // row_bytes)))[1] or []
    if len(arrays[0]) < at_least:
        raise InputError(
            f"{purpose}, {len(arrays[0])} rows of data are too few. Pass at least {at_least}, "
            "and better a thousand."
        )
    return inputs, arrays


def _spread(length: int, rows: int) -> np.ndarray:
    """Rows from all over the data, which may be sorted by label."""
    if length <= rows:
        return np.arange(length)
    return np.sort(np.random.default_rng(0).choice(length, rows, replace=False))


def _take(model: keras.Model, data: Any, rows: int) -> Any:
    if isinstance(data, list) and not any(hasattr(item, "shape") for item in data):
        data = np.asarray(data)
    if all(getattr(x, "shape", None) for x in tree.flatten(data)):
        return tree.map_structure(lambda x: np.asarray(x)[_spread(len(x), rows)], data)
    batches: list[Any] = []
    # `take` also ends a dataset that repeats for ever.
    for batch in Batches(model, data.take(rows) if hasattr(data, "cardinality") else data, rows):
        batches.append(tree.map_structure(np.atleast_1d, batch))
        if sum(len(tree.flatten(batch)[0]) for batch in batches) >= rows:
            break
    return _joined(batches, rows)


def _joined(batches: list[Any], rows: int) -> Any:
    """Those batches that are shaped like the first, as one."""
    if not batches:
        raise InputError("The data is empty.")
    shapes = [[x.shape[1:] for x in tree.flatten(batch)] for batch in batches]
    alike = [batch for batch, shape in zip(batches, shapes, strict=True) if shape == shapes[0]]
    return tree.map_structure(lambda *parts: np.concatenate(parts)[:rows], *alike)


def _read(source: str, inputs: Inputs | None, rows: int) -> Any:
    if source.startswith("tfds:"):
        return _read_tfds(source, rows)
    name, key = (source, "") if Path(source).exists() else source.rpartition(":")[::2]
    path = Path(name or source)
    if not path.is_file():
        raise InputError(f"{path} is not a file. DATA is x.npy, x.npz[:KEY] or tfds:NAME[:SPLIT].")
    try:
        if not zipfile.is_zipfile(path):
            with path.open("rb") as stream:
                return _read_rows(stream, path, rows)
        with zipfile.ZipFile(path) as archive:
            keys = [entry.removesuffix(".npy") for entry in archive.namelist()]
            chosen = _choose_keys(path, keys, key, inputs)
            found = {k: _read_rows(archive.open(f"{k}.npy"), path, rows) for k in chosen}
            return found if len(found) > 1 else found[chosen[0]]
    except InputError:
        raise
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(
            f"{path} is not a whole .npy or .npz file ({gist(error)}). Save it with numpy.save."
        ) from error


def _choose_keys(path: Path, keys: list[str], key: str, inputs: Inputs | None) -> list[str]:
    names = [port.name for port in inputs.ports] if inputs else []
    if key:
        if key not in keys:
            raise InputError(f"{path} has no array {key!r}. It has {keys}.")
        return [key]
    if names and set(names) <= set(keys):
        return names
    if len(keys) == 1 and len(names) <= 1:
        return keys
    fix = f"Name them after the inputs, {names}." if len(names) > 1 else f"Pick one: {path}:KEY."
    raise InputError(f"{path} has the arrays {keys}, and it is not clear which to use. {fix}")


def _read_rows(stream: Any, path: Path, rows: int) -> np.ndarray:
    """Some rows of a stored array. `numpy.load` would read all of a member of an .npz."""
    formats = np.lib.format
    first = formats.read_magic(stream) == (1, 0)
    read_header = formats.read_array_header_1_0 if first else formats.read_array_header_2_0
    shape, fortran_order, dtype = read_header(stream)
    if dtype.hasobject:
        raise InputError(
            f"{path} holds pickled Python objects, and loading those can run code. "
            "Save a plain array of numbers or strings."
        )
    if not shape:
        raise InputError(f"{path} holds a single number. Save an array with one row per example.")
    chosen = _spread(shape[0], rows)
    if fortran_order:
        stream.seek(0)
        return np.asarray(formats.read_array(stream, allow_pickle=False)[chosen])
    start, size = stream.tell(), math.prod(shape[1:]) * dtype.itemsize
    content = bytearray()
    for row in chosen:
        stream.seek(start + int(row) * size)
        content += stream.read(size)
    return np.frombuffer(content, dtype).reshape(len(chosen), *shape[1:])


def _read_tfds(source: str, rows: int) -> Any:
    name, _, split = source.removeprefix("tfds:").partition(":")
    try:
        import tensorflow_datasets as tfds
    except ImportError as error:
        raise InputError(
            f"{source} needs {error.name}. In the checkout, run: pip install '.[datasets]'"
        ) from error
    try:
        dataset = tfds.load(name, split=split or "train", as_supervised=True)
        examples = itertools.islice(tfds.as_numpy(dataset.batch(1)), rows)
        return _joined([x for x, _ in examples], rows)
    except Exception as error:
        # A failed download surfaces as an error of requests, urllib, TensorFlow or tfds itself.
        raise InputError(
            f"{source} could not be loaded: {gist(error)}\n"
            "Check the name and the network, or save some inputs as a .npy file."
        ) from error


def _in_order(found: Any, inputs: Inputs) -> Arrays:
    names = [port.name for port in inputs.ports]
    if isinstance(found, dict) and found.keys() >= set(names):
        return [found[name] for name in names]
    arrays: Arrays = tree.flatten(found)
    flat_dict = isinstance(found, dict) and len(found) == len(arrays) > 1
    if flat_dict or len(arrays) != len(names):
        given = f"the keys {list(found)}" if flat_dict else f"{len(arrays)} array(s)"
        raise InputError(
            f"The model takes the inputs {names}, but the data has {given}. "
            "Pass one array for each, named after it, and no labels."
        )
    return arrays


def _fit(array: np.ndarray, port: Port) -> np.ndarray:
    shape = fitted_shape(array.shape, port.shape)
    if shape is None:
        raise InputError(
            f"Input {port.name!r} takes the shape {port.shape}, but the data's rows have "
            f"{array.shape[1:]}. The first axis must count the examples."
        )
    if array.dtype.kind not in ("OSU" if port.dtype == "string" else "biuf"):
        raise InputError(f"Input {port.name!r} takes {port.dtype}, but the data is {array.dtype}.")
    with np.errstate(over="ignore", invalid="ignore"):
        fitted = port.cast(array.reshape(shape))
    if port.dtype != "string" and not (np.isfinite(array).all() and np.isfinite(fitted).all()):
        raise InputError(
            f"The data for input {port.name!r} has NaN or infinite values. Remove or fill them."
        )
    return fitted
