"""`.npy` and `.npz` files, mapped into memory so that only the rows asked for are read."""

import shutil
import struct
import tempfile
import zipfile
from pathlib import Path
from typing import BinaryIO

import numpy as np

from ..errors import InputError
from .arrays import open_arrays
from .fitting import Signature
from .sources import Indexed

# Of an entry's header in a zip file, only the lengths of the name and extra field that follow it.
_ZIP_HEADER = struct.Struct("<26xHH")


def open_numpy_file(path: Path, key: str, signature: Signature, label: str | None) -> Indexed:
    """`key` picks the array of an `.npz` file that is the model's input."""
    try:
        with path.open("rb") as file:
            magic = file.read(len(np.lib.format.MAGIC_PREFIX))
        if magic.startswith(b"PK"):
            return _open_archive(path, key, signature, label)
        if magic != np.lib.format.MAGIC_PREFIX:
            raise InputError(
                f"{path} is not a .npy or .npz file, and its name does not end in .csv or .tsv. "
                "Save arrays with numpy.save, or a table as CSV; for images, name their folder."
            )
        if key:
            raise InputError(f"{path} holds one array, without a name. Leave out ':{key}'.")
        return open_arrays(np.load(path, mmap_mode="r"), signature, label)
    except InputError:
        raise
    except Exception as error:
        # Damage surfaces as an error of zipfile, zlib, mmap, or the parser of Python itself.
        raise InputError(
            f"{path} is not a whole .npy or .npz file of numbers or text ({error}). Save it with "
            "numpy.save; pickled objects are never loaded, since that can run code."
        ) from error


def _open_archive(path: Path, key: str, signature: Signature, label: str | None) -> Indexed:
    with zipfile.ZipFile(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist() if name.endswith(".npy")]
        if not keys:
            raise InputError(f"{path} holds no arrays. Unpack it, or save a table as CSV.")
        for name in filter(None, (key, label)):
            if name not in keys:
                raise InputError(f"{path} has no array {name!r}. It has {keys}.")
        chosen = [key] if key else _input_keys(path, [k for k in keys if k != label], signature)
        arrays = {name: _member(path, archive, name) for name in chosen}
        labels = _member(path, archive, label) if label else None
    takes_dict = isinstance(signature.structure, dict) and not key
    inputs = open_arrays(arrays if takes_dict or len(chosen) > 1 else arrays[chosen[0]], signature)
    return Indexed(inputs.count, inputs.read, labels)


def _input_keys(path: Path, keys: list[str], signature: Signature) -> list[str]:
    names = signature.names
    if set(names) <= set(keys):
        return names
    if len(keys) == len(names) == 1:
        return keys
    fix = f"Name them after the inputs, {names}." if len(names) > 1 else f"Pick one: {path}:KEY."
    raise InputError(f"{path} has the arrays {keys}, and it is not clear which to use. {fix}")


def _member(path: Path, archive: zipfile.ZipFile, key: str) -> np.ndarray:
    """`numpy.load` would read all of an archive's member into memory."""
    entry = archive.getinfo(f"{key}.npy")
    if entry.compress_type == zipfile.ZIP_STORED:
        with path.open("rb") as file:
            file.seek(entry.header_offset)
            file.seek(sum(_ZIP_HEADER.unpack(file.read(_ZIP_HEADER.size))), 1)
            return _mapped(file)
    if entry.file_size > shutil.disk_usage(folder := tempfile.gettempdir()).free:
        raise InputError(
            f"{key!r} in {path} unpacks to {entry.file_size / 1e9:.1f} GB, which {folder} has no "
            "room for. Set TMPDIR to another folder, or save fewer rows."
        )
    # The mapping keeps the file alive after it is closed.
    with archive.open(entry) as packed, tempfile.TemporaryFile() as unpacked:
        shutil.copyfileobj(packed, unpacked)
        unpacked.seek(0)
        return _mapped(unpacked)


def _mapped(file: BinaryIO) -> np.ndarray:
    """The stored array that starts at the file's position."""
    if np.lib.format.read_magic(file) == (1, 0):
        shape, fortran_order, dtype = np.lib.format.read_array_header_1_0(file)
    else:
        shape, fortran_order, dtype = np.lib.format.read_array_header_2_0(file)
    if dtype.hasobject:
        raise ValueError("it holds Python objects")
    return np.memmap(file, dtype, "r", file.tell(), shape, "F" if fortran_order else "C")
