"""What an export or a check found, as text and as `report.json`."""

import dataclasses
import hashlib
import platform
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import keras
import onnxruntime
import tensorflow as tf

from keras_bn import FoldReport
from keras_bn.text import table

from .int8 import Int8Report
from .model import Port

FORMAT_VERSION = 1


def library_versions() -> dict[str, str]:
    # TensorFlow and onnxruntime are distributed under several names.
    modules = {module.__name__: module.__version__ for module in (keras, tf, onnxruntime)}
    packages = {name: version(name) for name in ("keras-bn", "numpy", "onnx", "tf2onnx")}
    return {"python": platform.python_version(), **packages, **modules}


def files_in(path: Path) -> list[Path]:
    return sorted(p for p in path.rglob("*") if p.is_file()) if path.is_dir() else [path]


@dataclass(frozen=True)
class CheckedFile:
    """`sha256` has an entry for each file, by its path from the output folder."""

    name: str
    bytes: int
    error: float
    tolerance: float
    sha256: dict[str, str]

    @staticmethod
    def of(path: Path, error: float, tolerance: float) -> "CheckedFile":
        hashes, size = {}, 0
        for file in files_in(path):
            with file.open("rb") as stream:
                digest = hashlib.file_digest(stream, "sha256").hexdigest()
            hashes[file.relative_to(path.parent).as_posix()] = digest
            size += file.stat().st_size
        return CheckedFile(path.name, size, error, tolerance, hashes)


@dataclass(frozen=True)
class Report:
    """Every file in it passed: one that fails raises `CheckFailed` instead."""

    model: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    checked_shapes: tuple[tuple[tuple[int, ...], ...], ...]
    files: tuple[CheckedFile, ...]
    fold: FoldReport | None = None
    int8: Int8Report | None = None
    notes: tuple[str, ...] = ()
    versions: dict[str, str] = field(default_factory=library_versions)
    ok: bool = True

    def to_dict(self) -> dict[str, Any]:
        fold = self.fold and self.fold.to_dict()
        return {"format_version": FORMAT_VERSION, **dataclasses.asdict(self), "fold": fold}

    def __str__(self) -> str:
        lines = []
        if self.fold:
            lines.append(self.fold.summary + "; `keras-bn inspect` says why" * bool(self.fold.kept))
        rows = [
            (f.name, _size(f.bytes), f"{f.error:.1e}", f"{f.tolerance:.0e}") for f in self.files
        ]
        lines.append(table([("File", "Size", "Error", "Tolerance"), *rows]))
        return "\n".join([*lines, *([str(self.int8)] if self.int8 else []), *self.notes])


def _size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"
