"""load -> fold -> write -> reload -> verify -> publish"""

import dataclasses
import json
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from keras_bn import InputError, fold
from keras_bn.folding.driver import fold_and_rewrite, require_built
from keras_bn.graph.copying import known_classes

from . import data as example_data
from . import onnx_writer, publishing
from .artifacts import Artifact, KerasModel, OnnxFile, SavedModelFolder
from .errors import CheckFailed, gist
from .loading import load_model
from .options import DEFAULT_FORMATS, FILE_NAMES, INT8_NAME
from .reference import Reference, default_tolerance
from .report import CheckedFile, Report
from .saved_model_writer import weight_bytes, write_saved_model
from .signature import Arrays, Inputs, outputs_of
from .speedups import speed_up
from .tracing import traced_outputs
from .verifier import Verifier

Source: TypeAlias = keras.Model | str | os.PathLike[str]
Progress = Callable[[str], None]

CHECKED_ROWS = 16


def silent(_: str) -> None:
    return None


def open_model(model: Source) -> keras.Model:
    if keras.config.backend() != "tensorflow":
        raise InputError(
            f"Export needs the TensorFlow backend, not {keras.config.backend()}. "
            "Save the model as .keras, and run the keras-bn command on that file."
        )
    opened = load_model(Path(model)) if isinstance(model, str | os.PathLike) else model
    require_built(opened)
    return opened


def _check_tolerance(name: str, value: float | None) -> None:
    if value is not None and not 0 <= value < float("inf"):
        raise InputError(f"The {name} must be a finite number, 0 or more. Received: {value}")


class _Job:
    """One model, with all that is needed to judge files against it.

    `lighter` may be its folded copy, which gives the outputs' shapes in less time.
    """

    def __init__(
        self,
        model: keras.Model,
        inputs: Inputs,
        data: Arrays | None,
        tolerance: float | None,
        lighter: keras.Model | None = None,
    ) -> None:
        self.model, self.inputs, self.tolerance = model, inputs, tolerance
        rows = max(CHECKED_ROWS, inputs.ports[0].shape[0] or 0)
        self.reference = Reference(model, inputs, data and [x[:rows] for x in data])
        self.outputs = outputs_of(model, inputs, traced_outputs(lighter or model, inputs))
        self.verifiers: dict[float, Verifier] = {}

    def verifier(self, at_best: str) -> Verifier:
        tolerance = self.tolerance
        if tolerance is None:
            tolerance = default_tolerance(self.model, at_best)
        if tolerance not in self.verifiers:
            self.verifiers[tolerance] = Verifier(self.reference, self.outputs, tolerance)
        return self.verifiers[tolerance]

    def check(self, path: Path, kind: str, at_best: str, *, trusted: bool) -> CheckedFile:
        """`at_best` is the most precise dtype that the file may be expected to compute in."""

        def load() -> Artifact:
            if kind != "keras":
                reader = OnnxFile if kind == "onnx" else SavedModelFolder
                return reader(path, self.inputs, self.outputs)
            with known_classes(self.model):
                return KerasModel(load_model(path, safe_mode=not trusted), self.inputs)

        verifier = self.verifier(at_best)
        return CheckedFile.of(path, verifier.check(path.name, load), verifier.tolerance)

    def report(self, files: Sequence[CheckedFile], **parts: Any) -> Report:
        shapes = tuple(tuple(x.shape for x in case.inputs) for case in self.reference.cases)
        return Report(
            self.model.name, self.inputs.ports, self.outputs, shapes, tuple(files), **parts
        )


def export(
    model: Source,
    folder: str | os.PathLike[str],
    *,
    data: Any = None,
    formats: Sequence[str] = DEFAULT_FORMATS,
    tolerance: float | None = None,
    int8: bool = False,
    int8_tolerance: float | None = None,
    progress: Progress = silent,
) -> Report:
    """Fold `model`, write it into `folder`, and check each file against the original.

    Raises `CheckFailed` if a file differs and `InputError` for bad input. Either way `folder`
    stays as it was.
    """
    wanted = [formats] if isinstance(formats, str) else list(formats)
    if not wanted or not set(wanted) <= FILE_NAMES.keys():
        raise InputError(f"`formats` must be some of {list(FILE_NAMES)}. Received: {formats}")
    wanted = [kind for kind in FILE_NAMES if kind in wanted or (int8 and kind == "onnx")]
    _check_tolerance("tolerance", tolerance)
    _check_tolerance("int8 tolerance", int8_tolerance)
    if isinstance(model, str | os.PathLike):
        refuse_to_replace(Path(model), Path(folder))
    original = open_model(model)
    if "onnx" in wanted and weight_bytes(original) > onnx_writer.MAX_BYTES:
        raise InputError(
            f"The weights take {weight_bytes(original) / 1e9:.1f} GB, and an ONNX file holds "
            "2 GB. Export with --format saved_model (formats=['saved_model'])."
        )
    if data is not None:
        progress("Reading the data")
    rows: Arrays | None
    if int8:
        from . import quantization

        inputs, rows = quantization.load_data(original, data)
    else:
        inputs, rows = example_data.load(original, data, CHECKED_ROWS)
    names = [FILE_NAMES[kind] for kind in wanted] + [INT8_NAME] * int8
    with publishing.staging(Path(folder), names) as stage:
        progress("Folding")
        result = fold_and_rewrite(original, speed_up)
        progress("Running the original model")
        job = _Job(original, inputs, rows, tolerance, result.model)
        files, notes = [], []
        for kind in wanted:
            path = stage / FILE_NAMES[kind]
            progress(f"Writing {path.name}")
            lowered = _write(job, result.model, kind, path)
            notes += [f"{path.name} computes in float32 where the model uses {d}." for d in lowered]
            progress(f"Checking {path.name}")
            try:
                files.append(
                    job.check(path, kind, "float32" if lowered else "float64", trusted=True)
                )
            except CheckFailed as failure:
                raise _with_stage(job, result.model, failure) from None
        report = job.report(files, fold=result.report, notes=tuple(notes))
        if int8 and rows:
            source, target = stage / FILE_NAMES["onnx"], stage / INT8_NAME
            found = quantization.quantize(
                job.reference, rows, source, target, int8_tolerance, progress
            )
            file = CheckedFile.of(target, found.error, found.tolerance)
            report = dataclasses.replace(report, files=(*files, file), int8=found)
        (stage / publishing.REPORT).write_text(json.dumps(report.to_dict(), indent=2) + "\n")
    return report


def refuse_to_replace(model: Path, folder: Path) -> None:
    if model.resolve() in {(folder / name).resolve() for name in publishing.listed_files(folder)}:
        raise InputError(f"This export would replace its own input, {model}. Use another folder.")


def _write(job: _Job, folded: keras.Model, kind: str, path: Path) -> list[str]:
    if kind == "onnx":
        return onnx_writer.write_onnx(folded, job.inputs, job.outputs, path)
    if kind == "keras":
        try:
            fold(job.model).model.save(path)
        except (TypeError, ValueError, NotImplementedError) as error:
            raise InputError(
                f"The model cannot be saved as .keras: {gist(error)}\n"
                "Give its custom layers a `get_config`, or leave this format out."
            ) from error
        return []
    try:
        write_saved_model(folded, job.inputs, job.outputs, path)
    except tf.errors.OpError as error:
        # TensorFlow reports a full or read-only disk with errors of its own.
        raise OSError(gist(error)) from error
    return []


def _with_stage(job: _Job, folded: keras.Model, failure: CheckFailed) -> CheckFailed:
    """Blame the fold if the folded model is already wrong in Keras, else the conversion."""
    stage = "conversion"
    try:
        job.verifier("float64").check("The folded model", lambda: KerasModel(folded, job.inputs))
    except CheckFailed as earlier:
        stage, failure = "fold", earlier
    return CheckFailed(f"The {stage} failed its check. {failure}", stage, failure.layer)


def verify(
    model: Source,
    artifact: str | os.PathLike[str],
    *,
    data: Any = None,
    tolerance: float | None = None,
    progress: Progress = silent,
) -> Report:
    """Check an ONNX file, SavedModel or `.keras` file from any exporter against `model`.

    `artifact` may also be a folder that `export` wrote. Raises `CheckFailed` if it differs.
    """
    _check_tolerance("tolerance", tolerance)
    targets = _artifacts(Path(artifact))
    original = open_model(model)
    progress("Running the original model")
    job = _Job(original, *example_data.load(original, data, CHECKED_ROWS), tolerance)
    files = []
    for path, kind in targets.items():
        progress(f"Checking {path.name}")
        # An ONNX file may well compute a float64 model in float32.
        files.append(
            job.check(path, kind, "float32" if kind == "onnx" else "float64", trusted=False)
        )
    return job.report(files)


def _artifacts(path: Path) -> dict[Path, str]:
    if (path / "saved_model.pb").is_file():
        return {path: "saved_model"}
    if path.is_file() and path.suffix.lower() in (".onnx", ".keras", ".h5"):
        return {path: "onnx" if path.suffix.lower() == ".onnx" else "keras"}
    exported = {Path(name).parts[0] for name in publishing.listed_files(path)}
    if found := {path / name: kind for kind, name in FILE_NAMES.items() if name in exported}:
        return found
    problem = "is not an exported model" if path.exists() else "does not exist"
    raise InputError(f"{path} {problem}. Pass an .onnx file, a SavedModel folder or a .keras file.")
