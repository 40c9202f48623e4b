"""Write an int8 file of any format, or verify one, and report on it."""

import contextlib
import dataclasses
import statistics
import time
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import cast

import keras
import onnx_ir as ir

from keras_bn import InputError
from keras_bn.graph import walk
from keras_bn.text import printable

from ..errors import CheckFailed, gist
from ..formats import FORMATS, Format, Int8Code, onnx
from ..formats.artifact import Runner, Subject
from ..model import Arrays
from ..progress import Progress, silent
from . import layers, passes
from .calibration import calibrate
from .gate import Gate, Verdict
from .qdq import write_qdq
from .report import Int8Report
from .search import search

_TIMING_SECONDS, _TIMING_ROUNDS = 0.3, 5
_LOGITS_ADVICE = (
    "If the output is logits, pass --labels or compile the model with its loss, "
    "so that it is judged by its answers."
)


def write(
    gate: Gate, kind: Format, subject: Subject, folder: Path, progress: Progress = silent
) -> Int8Report:
    """Write the int8 file of a format beside its checked float32 file.

    Args:
        gate: The rows, and the original's answers.
        kind: A format that has an `int8_name`.
        subject: What the float32 file was written from.
        folder: Where that file is.
        progress: Is told of each step.

    Returns:
        What the gate found, and the size and speed.

    Raises:
        CheckFailed: If no file passes the gate.
        InputError: If the model has nothing to quantise.
    """
    source, target = folder / kind.file_name, folder / str(kind.int8_name)
    batches = [batch.arrays for batch in gate.sample.calibration]
    kept: tuple[str, ...] = ()
    notes: list[str] = []
    if kind is FORMATS["onnx"]:
        kept, verdict = _write_onnx(gate, subject, source, target, batches, progress)
    else:
        progress(f"Writing {target.name}")
        notes += cast(Int8Code, kind.code).write_int8(subject, target, batches).notes
        verdict = gate.judge(_open(kind, subject, target), subject.outputs)
    advice = _LOGITS_ADVICE if gate.may_be_logits else ""
    if not verdict.passed:
        tried = f", even with {printable(', '.join(kept))} in float32" if kept else ""
        raise CheckFailed(
            f"{_failure(gate, target, verdict)}{tried}.\nNothing was written. Export without "
            f"--int8, or raise --int8-tolerance if that loss is acceptable. {advice}".strip(),
            "int8",
        )
    if advice and kept:
        notes.append(advice)
    progress(f"Timing {target.name}")
    full, int8 = (_open(kind, subject, path) for path in (source, target))
    report = _report(gate, subject, target, verdict)
    return dataclasses.replace(
        report,
        float32_layers=kept,
        size_ratio=target.stat().st_size / source.stat().st_size,
        speedup=_speedups(full, int8, subject, batches[0]),
        notes=(*notes, *report.notes),
    )


def verify(gate: Gate, kind: Format, subject: Subject, path: Path) -> Int8Report:
    """Judge an int8 file that exists.

    Args:
        gate: The rows, and the original's answers.
        kind: The file's format.
        subject: The model and its ends.
        path: The file.

    Returns:
        What the gate found.

    Raises:
        CheckFailed: If the file does not pass, or does not run.
    """
    verdict = gate.judge(_open(kind, subject, path), subject.outputs)
    if not verdict.passed:
        raise CheckFailed(f"{_failure(gate, path, verdict)}.", "int8")
    return _report(gate, subject, path, verdict)


def _write_onnx(
    gate: Gate,
    subject: Subject,
    source: Path,
    target: Path,
    batches: list[Arrays],
    progress: Progress,
) -> tuple[tuple[str, ...], Verdict]:
    """Only here can single layers stay in float32. Returns their names, and the verdict."""
    model = ir.load(source)
    passes.prepare(model)
    last = layers.last_convolutions(model.graph)
    found = [node for node in model.graph if layers.is_layer(node) and node not in last]
    if not found:
        raise InputError(
            "The model has no Dense or Conv layer that int8 could speed up; a last convolution "
            "stays in float32. Export without --int8."
        )
    feeds = list(map(onnx.load(subject, source).feed, batches))
    calibration = calibrate(model, found, feeds, progress)

    def build(int8_layers: Collection[str]) -> Runner:
        write_qdq(model, calibration, int8_layers, target)
        return _open(FORMATS["onnx"], subject, target)

    def judge(run: Runner) -> Verdict:
        return gate.judge(run, subject.outputs)

    kept, verdict = search(calibration.times, build, judge, gate.damage, progress)
    return _layer_names(subject.model, [*kept, *(str(node.name) for node in last)]), verdict


def _open(kind: Format, subject: Subject, path: Path) -> Runner:
    with _blaming(path):
        _, runner = next(kind.code.load(subject, path).runners())
    return _blaming(path)(runner)


@contextlib.contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """A damaged file raises an error of protobuf's, of its runtime's or of Python's own."""
    try:
        yield
    except Exception as error:
        raise CheckFailed(f"{path.name} does not run: {gist(error)}", "int8") from error


def _failure(gate: Gate, path: Path, verdict: Verdict) -> str:
    rows = sum(map(len, gate.sample.judged))
    return f"{path.name} is not accurate enough: {verdict.worst} on {rows} held-out rows"


def _report(gate: Gate, subject: Subject, path: Path, verdict: Verdict) -> Int8Report:
    return Int8Report(
        agreement=verdict.change.agreement,
        error=verdict.change.error,
        tolerance=verdict.limit,
        calibration_rows=sum(map(len, gate.sample.calibration)),
        judged_rows=sum(map(len, gate.sample.judged)),
        file=path.name,
        given_tolerance=gate.tolerance,
        scanned_rows=gate.sample.scanned,
        measures=verdict.measures,
        accuracy=verdict.accuracy,
        notes=tuple(gate.notes(subject.outputs)),
    )


def _layer_names(model: keras.Model, nodes: Collection[str]) -> tuple[str, ...]:
    """An ONNX node is named by the path of the Keras layer that made it."""
    known = {layer.name for _, layer in walk(model) if not isinstance(layer, keras.Model)}
    names = (
        next((part for part in node.split("/")[::-1] if part in known), node) for node in nodes
    )
    return tuple(dict.fromkeys(names))


def _speedups(full: Runner, int8: Runner, subject: Subject, large: Arrays) -> dict[str, float]:
    small = large if subject.inputs.ports[0].shape[0] else [x[:1] for x in large]
    found = {}
    for batch in (small, large):
        ratios: list[float] = []
        deadline = time.perf_counter() + _TIMING_SECONDS
        while len(ratios) < _TIMING_ROUNDS or time.perf_counter() < deadline:
            ratios.append(_seconds(full, batch) / _seconds(int8, batch))
        found[f"batch {len(batch[0])}"] = statistics.median(ratios[1:])
    return found


def _seconds(run: Runner, batch: Arrays) -> float:
    start = time.perf_counter()
    run(batch)
    return time.perf_counter() - start
