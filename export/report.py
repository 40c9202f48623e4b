"""What an export or a check found, as text and as `report.json`."""

import dataclasses
import hashlib
import platform
from collections.abc import Sequence
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import keras
import onnxruntime
import tensorflow as tf

from keras_bn import FoldReport
from keras_bn.text import printable, table

from .check import Judge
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


def sha256(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


@dataclass(frozen=True)
class CheckedFile:
    """A file, or a SavedModel folder, that passed its check.

    Attributes:
        name: Its name in the export folder.
        bytes: Its size.
        error: Its largest difference from the model, on the scale of `tolerance`.
        tolerance: The error that was allowed.
        sha256: The hash of each file in it, by its path from the export folder.
    """

    name: str
    bytes: int
    error: float
    tolerance: float
    sha256: dict[str, str]

    @staticmethod
    def of(path: Path, error: float, tolerance: float) -> "CheckedFile":
        hashes, size = {}, 0
        for file in files_in(path):
            hashes[file.relative_to(path.parent).as_posix()] = sha256(file)
            size += file.stat().st_size
        return CheckedFile(path.name, size, error, tolerance, hashes)


@dataclass(frozen=True)
class Report:
    """What `export` or `verify` found. Every file in it passed: a failure raises instead.

    `str(report)` is what the command prints, and `report.to_dict()` what `report.json` holds.

    Attributes:
        model: The model's name.
        inputs: The name, shape and dtype of each input of the files.
        outputs: The same for the outputs.
        checked_shapes: The input shapes that the files were run on.
        files: Each file, with its size, error and hashes.
        fold: What became of each BN; None from `verify`.
        int8: The first of `int8_files`, or None.
        int8_files: What quantising did, for each int8 file that was judged.
        notes: How the files differ from the model, and what else happened in the folder.
        versions: The libraries that wrote or checked the files.
        ok: Always True.
    """

    model: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    checked_shapes: tuple[tuple[tuple[int, ...], ...], ...]
    files: tuple[CheckedFile, ...]
    fold: FoldReport | None = None
    int8: Int8Report | None = None
    int8_files: tuple[Int8Report, ...] = ()
    notes: tuple[str, ...] = ()
    versions: dict[str, str] = field(default_factory=library_versions)
    ok: bool = True

    @staticmethod
    def of(
        judge: Judge,
        files: Sequence[CheckedFile],
        int8_files: Sequence[Int8Report],
        notes: Sequence[str],
        fold: FoldReport | None = None,
    ) -> "Report":
        subject, cases = judge.subject, judge.reference.cases
        shapes = dict.fromkeys(tuple(x.shape for x in case.inputs) for case in cases)
        return Report(
            model=subject.model.name,
            inputs=subject.inputs.ports,
            outputs=subject.outputs,
            checked_shapes=tuple(shapes),
            files=tuple(files),
            fold=fold,
            int8=next(iter(int8_files), None),
            int8_files=tuple(int8_files),
            notes=tuple(notes),
        )

    def to_dict(self) -> dict[str, Any]:
        fold = self.fold and self.fold.to_dict()
        return {"format_version": FORMAT_VERSION, **dataclasses.asdict(self), "fold": fold}

    def __str__(self) -> str:
        lines = []
        if self.fold:
            hint = "; `keras-bn inspect` says why" if self.fold.kept else ""
            lines.append(self.fold.summary + hint)
        rows = [
            (f.name, _size(f.bytes), f"{f.error:.1e}", f"{f.tolerance:.0e}") for f in self.files
        ]
        lines.append(table([("File", "Size", "Error", "Tolerance"), *rows]))
        return "\n".join([*lines, *map(str, self.int8_files), *map(printable, self.notes)])


def _size(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"
