"""load -> fold -> write -> reload -> check -> publish"""

import dataclasses
import json
import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from keras_bn import InputError
from keras_bn.folding import Folding
from keras_bn.rewrites import REWRITES
from keras_bn.statistics import scale_advice

from . import int8 as quantization
from . import publishing
from .backends import on_any_backend
from .check import Judge
from .data import Data, inputs_for, open_data
from .errors import CheckFailed
from .formats import BY_FILE_NAME, DEFAULT_FORMATS, FORMATS, Format
from .model import InputShape, Source, on_the_cpu, open_model
from .progress import Progress, silent
from .report import CheckedFile, Report

CHECKED_ROWS = 16


@on_any_backend
@on_the_cpu()
def export(
    model: Source,
    folder: str | os.PathLike[str],
    *,
    data: Any = None,
    labels: Any = None,
    pixel_range: tuple[float, float] | None = None,
    input_shape: InputShape | None = None,
    formats: Sequence[str] = DEFAULT_FORMATS,
    tolerance: float | None = None,
    int8: bool = False,
    int8_tolerance: float | None = None,
    progress: Progress = silent,
) -> Report:
    """Fold a model, write it into a folder, and check each file against the original.

    Args:
        model: A built Keras model, or the path of a saved one. It is not changed.
        folder: A local folder, made if need be. An earlier export in it is replaced.
        data: Real inputs to check on, besides the made-up ones: whatever `fit` takes, or the
            path of a `.npy`, `.npz` or CSV file or of a folder of images. int8 needs them.
        labels: The labels of `data`: an array, or the name of a column or `.npz` key. With
            them, int8 is also judged by its accuracy.
        pixel_range: What 0 and 255 become in a folder of images; `(0, 255)` by default.
        input_shape: The axes of each input after the batch, with None for a free one. A
            subclassed model needs this or `data`.
        formats: Some of "onnx", "saved_model", "litert" and "keras".
        tolerance: How far a value may be off, as a share of the largest in its channel, before
            rounding has to explain it. By default 1e-4 for float32.
        int8: Also write a quantised file of each format that has one, or else of ONNX.
        int8_tolerance: The share of changed answers, or the relative error, that int8 may cause.
        progress: A function that is told each step, such as `print`.

    Returns:
        The report, which is also written as `report.json`.

    Raises:
        CheckFailed: A file does not answer as the model does. `folder` stays as it was.
        InputError: The model, data or folder cannot be used. `folder` stays as it was.
    """
    kinds = _formats(formats, int8=int8)
    _check_tolerance("tolerance", tolerance)
    _check_tolerance("int8 tolerance", int8_tolerance)
    if int8 and data is None:
        raise InputError("int8 needs real inputs to calibrate on. Pass --data (data=).")
    target = publishing.local_folder(folder)
    if isinstance(model, str | os.PathLike):
        publishing.refuse_to_replace(Path(model), target)
    original = open_model(model)
    for kind in kinds:
        kind.code.refuse(original.model)
    if data is not None:
        progress("Reading the data")
    source = open_data(
        original.model, data, labels=labels, pixel_range=pixel_range, input_shape=input_shape
    )
    inputs, rows = inputs_for(original.model, source, input_shape), _sample(source)
    names = [kind.file_name for kind in kinds]
    names += [kind.int8_name for kind in kinds if int8 and kind.int8_name]
    with publishing.staging(target, names) as stage:
        progress("Folding")
        folding = Folding(original.model, inputs.pack(port.spec for port in inputs.ports))
        plain = None if all(kind.for_serving for kind in kinds) else folding.result()
        folding.rewrite(REWRITES)
        served = folding.result()
        del folding
        progress("Running the original model")
        judge = Judge(original, inputs, rows, tolerance, served.model)
        gate = None
        if int8 and source:
            gate = quantization.Gate.of(original, judge.reference, source, int8_tolerance, progress)
        files, quantised = [], []
        notes = _notes(judge, source)
        for kind in kinds:
            folded = plain.model if plain and not kind.for_serving else served.model
            subject = dataclasses.replace(judge.subject, model=folded)
            path = stage.path / kind.file_name
            progress(f"Writing {path.name}")
            written = kind.code.write(subject, path)
            notes += written.account(path.name)
            progress(f"Checking {path.name}")
            try:
                result = judge.check(path, kind, float32=bool(written.lowered), trusted=True)
            except CheckFailed as failure:
                raise judge.blame(failure, folded) from None
            files.append(CheckedFile.of(path, *result))
            if gate and kind.int8_name:
                quantised.append(quantization.write(gate, kind, subject, stage.path, progress))
        files += [CheckedFile.of(stage.path / q.file, q.error, q.tolerance) for q in quantised]
        report = Report.of(judge, files, quantised, [*notes, *stage.account()], served.report)
        (stage.path / publishing.REPORT).write_text(json.dumps(report.to_dict(), indent=2) + "\n")
    return report


@on_any_backend
@on_the_cpu()
def verify(
    model: Source,
    artifact: str | os.PathLike[str],
    *,
    data: Any = None,
    labels: Any = None,
    pixel_range: tuple[float, float] | None = None,
    input_shape: InputShape | None = None,
    tolerance: float | None = None,
    progress: Progress = silent,
) -> Report:
    """Check a file from any exporter, or a whole export folder, against a model.

    Args:
        model: The original: a built Keras model, or the path of a saved one.
        artifact: An `.onnx`, `.tflite` or `.keras` file, a SavedModel, or a folder that `export`
            wrote. In such a folder every file must still have the hash in `report.json`.
        data: Real inputs, as for `export`. With them, int8 files are judged again.
        labels: The labels of `data`, as for `export`.
        pixel_range: What 0 and 255 become in a folder of images.
        input_shape: The axes of each input after the batch, as for `export`.
        tolerance: As for `export`.
        progress: A function that is told each step.

    Returns:
        A report of the files, all of which passed. Nothing is written.

    Raises:
        CheckFailed: A file is missing, has changed, or does not answer as the model does.
        InputError: The model, data or path cannot be used.
    """
    _check_tolerance("tolerance", tolerance)
    targets, stored = _targets(Path(artifact))
    original = open_model(model)
    source = open_data(
        original.model, data, labels=labels, pixel_range=pixel_range, input_shape=input_shape
    )
    progress("Running the original model")
    inputs = inputs_for(original.model, source, input_shape)
    judge = Judge(original, inputs, _sample(source), tolerance)
    files, quantised, notes = [], [], _notes(judge, source)
    gate = None
    for path, kind in targets.items():
        progress(f"Checking {path.name}")
        if not stored or path.name != kind.int8_name:
            result = judge.check(path, kind, float32=kind.float32_at_best, trusted=False)
        elif source:
            gate = gate or quantization.Gate.of(
                original, judge.reference, source, stored.int8_tolerance, progress
            )
            quantised.append(quantization.verify(gate, kind, judge.subject, path))
            result = quantised[-1].error, quantised[-1].tolerance
        else:
            judge.try_out(path, kind)
            result = stored.files[path.name].error, stored.files[path.name].tolerance
            notes.append(
                f"{path.name} is unchanged and runs; its figures are those of the export. "
                "Pass --data (data=) to judge it again."
            )
        files.append(CheckedFile.of(path, *result))
    return Report.of(judge, files, quantised, notes)


def _formats(names: Sequence[str], *, int8: bool) -> list[Format]:
    wanted = {names} if isinstance(names, str) else set(names)
    if not wanted or not wanted <= FORMATS.keys():
        raise InputError(f"`formats` must be some of {list(FORMATS)}. Received: {names}")
    if int8 and not any(FORMATS[name].int8_name for name in wanted):
        wanted.add("onnx")
    return [kind for name, kind in FORMATS.items() if name in wanted]


def _check_tolerance(name: str, value: float | None) -> None:
    if value is not None and not 0 <= value < math.inf:
        raise InputError(f"The {name} must be a finite number, 0 or more. Received: {value}")


def _sample(source: Data | None) -> list[list[Any]]:
    return [rows.arrays for rows in source.sample(CHECKED_ROWS)] if source else []


def _notes(judge: Judge, source: Data | None) -> list[str]:
    on_data = [*source.notes, scale_advice(source)] if source else []
    return [*judge.original.notes, *judge.reference.notes, *filter(None, on_data)]


def _targets(path: Path) -> tuple[dict[Path, Format], publishing.Stored | None]:
    """The files that `path` stands for, and the report that lists them if it is an export."""
    for kind in FORMATS.values():
        if kind.recognises(path):
            return {path: kind}, None
    stored = publishing.read_report(path)
    if not stored or not stored.files:
        problem = "is not an exported model" if path.exists() else "does not exist"
        raise InputError(
            f"{path} {problem}. Pass an .onnx, .tflite or .keras file, a SavedModel, or a folder "
            "that keras-bn export wrote."
        )
    for file in stored.files.values():
        if changed := publishing.changed_files(path, file):
            state = "has changed since the export" if (path / changed[0]).exists() else "is missing"
            raise CheckFailed(f"{changed[0]} {state}. Export again, or restore that file.")
    return {path / name: BY_FILE_NAME[name] for name in stored.files}, stored
