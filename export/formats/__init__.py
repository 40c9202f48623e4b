"""The table of formats. Importing it loads no framework; each format's code loads on first use."""

import importlib
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import keras

    from ..model import Arrays
    from .artifact import Artifact, Subject, Written


class Code(Protocol):
    """What the module of a format defines."""

    def refuse(self, model: "keras.Model") -> None:
        """Raise `InputError`, before any work is done, if the model cannot take this form."""

    def write(self, subject: "Subject", path: Path) -> "Written":
        """Write the folded model."""

    def load(self, subject: "Subject", path: Path) -> "Artifact":
        """Open a file, ours or another exporter's, that should compute what the model does."""


class Int8Code(Code, Protocol):
    """The module of a format whose own converter quantizes."""

    def write_int8(self, subject: "Subject", path: Path, batches: list["Arrays"]) -> "Written":
        """Write the folded model in integers. `batches` show the range of each tensor."""


@dataclass(frozen=True)
class Format:
    """`suffixes` tell its files apart, or `marker` is a file inside its folders.

    A format that is `for_serving` gets the model after the rewrites, and any other the plain fold.
    One that is `float32_at_best` may compute a float64 model in float32.
    """

    file_name: str
    module: str
    suffixes: tuple[str, ...] = ()
    marker: str | None = None
    int8_name: str | None = None
    for_serving: bool = True
    float32_at_best: bool = False

    @property
    def code(self) -> Code:
        return importlib.import_module(self.module, __name__)

    @property
    def file_names(self) -> tuple[str, ...]:
        return (self.file_name, self.int8_name) if self.int8_name else (self.file_name,)

    def recognises(self, path: Path) -> bool:
        if self.marker:
            return (path / self.marker).is_file()
        return path.is_file() and path.suffix.lower() in self.suffixes


FORMATS = {
    "onnx": Format(
        "model.onnx", ".onnx", (".onnx",), int8_name="model.int8.onnx", float32_at_best=True
    ),
    "saved_model": Format("saved_model", ".saved_model", marker="saved_model.pb"),
    "litert": Format(
        "model.tflite", ".litert", (".tflite",), int8_name="model.int8.tflite", float32_at_best=True
    ),
    "keras": Format("folded.keras", ".keras_file", (".keras", ".h5"), for_serving=False),
}
BY_FILE_NAME = {name: kind for kind in FORMATS.values() for name in kind.file_names}
DEFAULT_FORMATS = ("onnx", "saved_model")
