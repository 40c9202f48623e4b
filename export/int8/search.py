"""The int8 export: calibrate on some rows, judge on the others, and back off where needed."""

import statistics
import tempfile
import time
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_bn import InputError
from keras_bn.graph import walk
from keras_bn.statistics import restoring

from .. import check
from .. import data as example_data
from ..check import Reference
from ..errors import CheckFailed, gist
from ..formats.onnx.runtime import RUNTIME_ERRORS, session
from ..model import Arrays, Inputs
from .quantizer import Feed, Quantizer
from .report import Int8Report

ROWS, MIN_ROWS, CALIBRATION_ROWS = 2304, 64, 256
CLASSIFIER_TOLERANCE, OTHER_TOLERANCE = 0.01, 0.05
# The search tries this many groups of layers one by one, then 1, 2, 4 ... of them in float32.
_MAX_GROUPS = 16


def load_data(model: keras.Model, data: Any) -> tuple[Inputs, Arrays]:
    """Shuffled rows that are enough, and like the training data."""
    if data is None:
        raise InputError("int8 needs real inputs to calibrate on. Pass --data (data=).")
    inputs, rows = example_data.load_many(model, data, ROWS, MIN_ROWS, "For int8")
    order = np.random.default_rng(0).permutation(len(rows[0]))
    rows = [x[order] for x in rows]
    example_data.require_familiar_scale(model, inputs, [x[:CALIBRATION_ROWS] for x in rows])
    return inputs, rows


class _Rows:
    """Some rows, and the original model's outputs for them."""

    def __init__(self, reference: Reference, rows: Arrays) -> None:
        self.reference, self.parts = reference, example_data.batches(reference.inputs, rows)
        self.count = sum(len(part[0]) for part in self.parts)
        with restoring(reference.model):
            self.wanted = example_data.predict(reference.run, self.parts)

    def feed(self, part: Arrays) -> Feed:
        ports = self.reference.inputs.ports
        return {port.name: x for port, x in zip(ports, part, strict=True)}

    def outputs(self, path: Path) -> Arrays:
        runtime = session(path)
        return example_data.predict(lambda part: runtime.run(None, self.feed(part)), self.parts)

    def distance(self, path: Path) -> float:
        """A smooth measure of the damage, to rank layers by."""
        pairs = [
            p for p in zip(self.wanted, self.outputs(path), strict=True) if p[0].dtype.kind != "O"
        ]
        return sum(float(np.square(a * 1.0 - b).mean() / (a.var() or 1)) for a, b in pairs)

    def worst(self, path: Path, tolerance: float | None) -> tuple[check.Change, float]:
        """The change of the output that is furthest over its limit, and that limit."""
        judged, squashed = [], self.reference.cases[0].logits
        for index, (wanted, got) in enumerate(zip(self.wanted, self.outputs(path), strict=True)):
            change = check.change(wanted, got, squashed=index in squashed)
            # In a small sample one changed answer is over 1%, and proves little.
            default = max(CLASSIFIER_TOLERANCE, 1 / self.count)
            default = OTHER_TOLERANCE if change.agreement is None else default
            judged.append((change, default if tolerance is None else tolerance))
        return max(judged, key=lambda pair: pair[0].error - pair[1])


def quantize(
    reference: Reference,
    rows: Arrays,
    source: Path,
    target: Path,
    tolerance: float | None,
    progress: Callable[[str], None],
) -> Int8Report:
    """Write `target` from the checked float32 file `source`, or raise `CheckFailed`."""
    progress("Calibrating int8")
    split = min(CALIBRATION_ROWS, len(rows[0]) // 2)
    seen, unseen = (
        _Rows(reference, [x[:split] for x in rows]),
        _Rows(reference, [x[split:] for x in rows]),
    )
    with tempfile.TemporaryDirectory(dir=target.parent) as scratch:
        quantizer = Quantizer(source, Path(scratch), [seen.feed(part) for part in seen.parts])
        if not quantizer.layers:
            raise InputError("The model has no Dense or Conv layer that int8 could speed up.")
        try:
            kept, change, limit = _search(quantizer, target, seen, unseen, tolerance, progress)
        except RUNTIME_ERRORS as error:
            raise CheckFailed(f"The int8 file does not run: {gist(error)}", "int8") from error
    names = _layer_names(reference.model, kept)
    if change.error > limit:
        what = "of the answers changed" if change.agreement is not None else "relative error"
        tried = f", even with {', '.join(names)} in float32" if names else ""
        raise CheckFailed(
            f"int8 is not accurate enough: {change.error:.1%} {what} on {unseen.count} held-out "
            f"rows, where {limit:.1%} is allowed{tried}.\nNothing was written. Export without "
            "--int8, or raise --int8-tolerance if that loss is acceptable.",
            "int8",
        )
    progress("Timing int8 against float32")
    return Int8Report(
        agreement=change.agreement,
        error=change.error,
        tolerance=limit,
        calibration_rows=seen.count,
        judged_rows=unseen.count,
        float32_layers=names,
        size_ratio=target.stat().st_size / source.stat().st_size,
        speedup=_speedups(source, target, unseen),
    )


def _search(
    quantizer: Quantizer,
    target: Path,
    seen: _Rows,
    unseen: _Rows,
    tolerance: float | None,
    progress: Callable[[str], None],
) -> tuple[list[str], check.Change, float]:
    """The layers kept in float32 in the last file written, its change, and the limit."""
    layers = list(quantizer.layers)
    kept: list[str] = []
    quantizer.write(target, kept)
    change, limit = unseen.worst(target, tolerance)
    if change.error <= limit or len(layers) == 1:
        return kept, change, limit
    progress("int8 misses its threshold; looking for the sensitive layers")
    groups = [part.tolist() for part in np.array_split(layers, min(len(layers), _MAX_GROUPS))]

    def damage(group: list[str]) -> float:
        quantizer.write(target, set(layers) - set(group))
        return seen.distance(target)

    groups.sort(key=damage, reverse=True)
    most = len(groups) // 2
    for count in sorted({min(count, most) for count in (1, 2, 4, 8)}):
        kept = [layer for group in groups[:count] for layer in group]
        quantizer.write(target, kept)
        change, limit = unseen.worst(target, tolerance)
        if change.error <= limit:
            break
    return kept, change, limit


def _layer_names(model: keras.Model, nodes: Collection[str]) -> tuple[str, ...]:
    """An ONNX node is named by the path of the Keras layer that made it."""
    known = {layer.name for _, layer in walk(model) if not isinstance(layer, keras.Model)}
    names = (
        next((part for part in node.split("/")[::-1] if part in known), node) for node in nodes
    )
    return tuple(dict.fromkeys(names))


def _speedups(source: Path, target: Path, rows: _Rows) -> dict[str, float]:
    sessions, large = [session(source), session(target)], rows.parts[0]
    small = large if rows.reference.inputs.ports[0].shape[0] else [x[:1] for x in large]
    found = {}
    for part in (small, large):
        ratios: list[float] = []
        feed, deadline = rows.feed(part), time.perf_counter() + 0.3
        while len(ratios) < 5 or time.perf_counter() < deadline:
            slow, fast = (_seconds(runtime, feed) for runtime in sessions)
            ratios.append(slow / fast)
        found[f"batch {len(part[0])}"] = statistics.median(ratios[1:])
    return found


def _seconds(runtime: Any, feed: Feed) -> float:
    start = time.perf_counter()
    runtime.run(None, feed)
    return time.perf_counter() - start
