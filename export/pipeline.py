"""load -> fold -> write -> reload -> verify -> publish"""

import dataclasses
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import keras

from keras_bn import InputError
from keras_bn.folding import Folding
from keras_bn.rewrites import REWRITES

from . import data as example_data
from . import int8 as quantization
from . import publishing
from .check import Reference, Verifier, default_tolerance
from .errors import CheckFailed
from .formats import DEFAULT_FORMATS, FORMATS, Format
from .formats.artifact import Subject
from .formats.keras_file import KerasModel
from .formats.tracing import traced_outputs
from .model import Arrays, Inputs, Original, Source, open_model, outputs_of
from .progress import Progress, silent
from .report import CheckedFile, Report

CHECKED_ROWS = 16


def _check_tolerance(name: str, value: float | None) -> None:
    if value is not None and not 0 <= value < float("inf"):
        raise InputError(f"The {name} must be a finite number, 0 or more. Received: {value}")


class _Job:
    """One model, with all that is needed to judge files against it.

    `lighter` may be its folded copy, which gives the outputs' shapes in less time.
    """

    def __init__(
        self,
        original: Original,
        inputs: Inputs,
        data: Arrays | None,
        tolerance: float | None,
        lighter: keras.Model | None = None,
    ) -> None:
        model = original.model
        self.model, self.inputs, self.tolerance = model, inputs, tolerance
        rows = max(CHECKED_ROWS, inputs.ports[0].shape[0] or 0)
        self.reference = Reference(original, inputs, data and [x[:rows] for x in data])
        self.outputs = outputs_of(model, inputs, traced_outputs(lighter or model, inputs))
        self.verifiers: dict[float, Verifier] = {}

    def verifier(self, at_best: str) -> Verifier:
        tolerance = self.tolerance
        if tolerance is None:
            tolerance = default_tolerance(self.model, at_best)
        if tolerance not in self.verifiers:
            self.verifiers[tolerance] = Verifier(self.reference, self.outputs, tolerance)
        return self.verifiers[tolerance]

    def check(self, path: Path, kind: Format, at_best: str, *, trusted: bool) -> CheckedFile:
        """`at_best` is the most precise dtype that the file may be expected to compute in."""
        subject = Subject(self.model, self.inputs, self.outputs, trusted)
        verifier = self.verifier(at_best)
        error = verifier.check(path.name, lambda: kind.code.load(subject, path))
        return CheckedFile.of(path, error, verifier.tolerance)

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
    if not wanted or not set(wanted) <= FORMATS.keys():
        raise InputError(f"`formats` must be some of {list(FORMATS)}. Received: {formats}")
    kinds = [kind for name, kind in FORMATS.items() if name in wanted or (int8 and name == "onnx")]
    _check_tolerance("tolerance", tolerance)
    _check_tolerance("int8 tolerance", int8_tolerance)
    if isinstance(model, str | os.PathLike):
        refuse_to_replace(Path(model), Path(folder))
    original = open_model(model)
    for kind in kinds:
        kind.code.refuse(original.model)
    if data is not None:
        progress("Reading the data")
    rows: Arrays | None
    if int8:
        inputs, rows = quantization.load_data(original.model, data)
    else:
        inputs, rows = example_data.load(original.model, data, CHECKED_ROWS)
    names = [kind.file_name for kind in kinds] + [
        k.int8_name for k in kinds if int8 and k.int8_name
    ]
    with publishing.staging(Path(folder), names) as stage:
        progress("Folding")
        folding = Folding(original.model)
        plain = None if all(kind.for_serving for kind in kinds) else folding.result()
        folding.rewrite(REWRITES)
        result = folding.result()
        progress("Running the original model")
        job = _Job(original, inputs, rows, tolerance, result.model)
        files: list[CheckedFile] = []
        notes: list[str] = []
        for kind in kinds:
            path = stage / kind.file_name
            progress(f"Writing {path.name}")
            folded = plain.model if plain and not kind.for_serving else result.model
            written = kind.code.write(Subject(folded, inputs, job.outputs), path)
            lowered = written.lowered
            notes += written.notes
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
            source, target = stage / "model.onnx", stage / "model.int8.onnx"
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
    job = _Job(original, *example_data.load(original.model, data, CHECKED_ROWS), tolerance)
    files = []
    for path, kind in targets.items():
        progress(f"Checking {path.name}")
        files.append(
            job.check(path, kind, "float32" if kind.float32_at_best else "float64", trusted=False)
        )
    return job.report(files)


def _artifacts(path: Path) -> dict[Path, Format]:
    for kind in FORMATS.values():
        if kind.recognises(path):
            return {path: kind}
    exported = {Path(name).parts[0] for name in publishing.listed_files(path)}
    if found := {path / k.file_name: k for k in FORMATS.values() if k.file_name in exported}:
        return found
    problem = "is not an exported model" if path.exists() else "does not exist"
    raise InputError(f"{path} {problem}. Pass an .onnx file, a SavedModel folder or a .keras file.")
