"""`inspect`: each BN of a model, whether it folds, and what is wrong with it."""

import dataclasses
import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np
from keras import tree

from keras_bn import FoldReport, InputError, statistics
from keras_bn.folding import channel_axis, check_state, fold_graph, hidden_outcomes, layer_state
from keras_bn.graph import BN_TYPES, Graph, batch_norms, has_graph, is_standard, read
from keras_bn.text import table

from .. import check
from .. import data as example_data
from ..errors import gist
from ..model import Arrays, Inputs, Source, open_model, recording
from ..progress import Progress, silent
from ..report import FORMAT_VERSION
from . import drift
from .plot import drift_plot

ROWS, MIN_ROWS = 2048, 32
_REMEDIES = {
    "not_finite": "run keras_bn.recalibrate(model, data), or go back to an earlier checkpoint",
    "never_trained": "train the model, or run keras_bn.recalibrate(model, data)",
    "dead_channels": "these output a constant; try a lower learning rate or fewer channels",
    "cancelled_bias": "the BN subtracts this bias again; pass use_bias=False",
}


@dataclass(frozen=True)
class Flag:
    code: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.code} ({self.detail})" if self.detail else self.code


@dataclass(frozen=True)
class Inspected:
    """One BN layer. `drift` is None without data, and for a frozen BN beside trainable ones."""

    name: str
    channels: int
    flags: tuple[Flag, ...]
    drift: drift.Drift | None


@dataclass(frozen=True)
class Effect:
    """How predictions on `rows` rows change when the data's statistics replace the stored ones."""

    rows: int
    change: float
    limit: float
    classifier: bool

    def __str__(self) -> str:
        what = (
            f"{self.change:.1%} of the answers"
            if self.classifier
            else f"the outputs by {self.change:.1%}"
        )
        found = (
            f"The statistics of these {self.rows} rows would change {what} "
            f"(limit {self.limit:.1%})."
        )
        if self.change <= self.limit:
            return f"{found} The stored ones are sound."
        return (
            f"{found}\nThe stored ones are off. If this is data as the model is meant to see it,"
            "\nrun keras_bn.recalibrate(model, data) with the BNs trainable, and save the model."
        )


@dataclass(frozen=True)
class InspectReport:
    """`ok` is False if statistics are not finite, or far enough off to change predictions."""

    batch_norms: tuple[Inspected, ...]
    fold: FoldReport
    effect: Effect | None
    ok: bool

    def to_dict(self) -> dict[str, Any]:
        return {
            "format_version": FORMAT_VERSION,
            **dataclasses.asdict(self),
            "fold": self.fold.to_dict(),
        }

    def __str__(self) -> str:
        if not self.batch_norms:
            return "The model has no batch normalization."
        rows = [["BN", "Channels", "Mean off by", "Std ratio", "Flags"]]
        for bn in self.batch_norms:
            figures = (
                [f"{bn.drift.mean_shift:.2f} std", f"{bn.drift.std_ratio:.2f}"]
                if bn.drift
                else "--"
            )
            rows.append([bn.name, str(bn.channels), *figures, ", ".join(map(str, bn.flags))])
        codes = dict.fromkeys(flag.code for bn in self.batch_norms for flag in bn.flags)
        health = [table(rows if self.effect else [row[:2] + row[4:] for row in rows])]
        health += [f"{code}: {_REMEDIES[code]}" for code in codes]
        return "\n\n".join(map(str, filter(None, [self.fold, "\n".join(health), self.effect])))


def inspect(
    model: Source,
    *,
    data: Any = None,
    plot: str | os.PathLike[str] | None = None,
    progress: Progress = silent,
) -> InspectReport:
    """Describe each BN and, given `data`, compare its statistics with the data's.

    The model is left as it was. `plot` names an image file to draw that comparison in.
    """
    if plot is not None and data is None:
        raise InputError("The plot compares statistics with those of data. Pass --data too.")
    opened = open_model(model).model
    layers = batch_norms(opened)
    graph = read(opened) if has_graph(opened) else None
    biases = _cancelled_biases(graph) if graph else {}
    flags = {path: _flags(path, layer, biases.get(id(layer))) for path, layer in layers.items()}
    with np.errstate(all="ignore"):
        outcomes = fold_graph(graph) if graph else hidden_outcomes(opened, opened.name, "")
    ok = not any(flag.code == "not_finite" for found in flags.values() for flag in found)
    drifts: dict[str, drift.Drift] = {}
    effect = None
    if data is not None and layers and ok:
        progress("Measuring statistics on the data")
        drifts, effect = _compare(opened, layers, data)
        ok = effect.change <= effect.limit
    inspected = tuple(
        Inspected(path, layer.moving_mean.shape[0], flags[path], drifts.get(path))
        for path, layer in layers.items()
    )
    if plot is not None and drifts:
        drift_plot(drifts, Path(plot))
    return InspectReport(inspected, FoldReport(tuple(outcomes)), effect, ok)


def _flags(path: str, layer: keras.Layer, bias_of: str | None) -> tuple[Flag, ...]:
    try:
        check_state(path, layer)
    except InputError:
        return (Flag("not_finite"),)
    gamma, _, _, variance = layer_state(layer).values()
    # The standard deviation of each output channel, which is about |gamma| in a healthy one.
    spread = np.abs(gamma) * np.sqrt(variance / (variance + layer.epsilon))
    dead = int((spread <= 1e-2 * np.abs(gamma).max()).sum())
    found = [Flag("never_trained")] * example_data.never_trained(layer)
    found += [Flag("dead_channels", f"{dead} of {len(gamma)}")] * bool(dead)
    return (*found, *([Flag("cancelled_bias", bias_of)] if bias_of else []))


def _cancelled_biases(graph: Graph) -> dict[int, str]:
    """By a BN's id, the layer right before it whose bias has no effect."""
    found: dict[int, str] = {}
    for node in graph:
        if type(node.operation) in BN_TYPES and (before := node.inputs[0].producer):
            layer, rank = before.operation, len(node.inputs[0].shape)
            linear = getattr(layer, "activation", None) is keras.activations.linear
            alone = len(node.inputs[0].uses) == 1
            same_axis = channel_axis(before) % rank == node.operation.axis % rank
            if is_standard(layer) and hasattr(layer, "bias") and getattr(layer, "use_bias", False):
                found |= {id(node.operation): before.path} if linear and alone and same_axis else {}
    return found


def _compare(
    model: keras.Model, layers: dict[str, keras.Layer], data: Any
) -> tuple[dict[str, drift.Drift], Effect]:
    inputs, rows = example_data.load_many(model, data, ROWS, MIN_ROWS, "To judge statistics")
    # A frozen backbone keeps its own statistics on purpose.
    layers = {path: layer for path, layer in layers.items() if layer.trainable} or layers
    with statistics.restoring(model):
        stored, squashed = _predictions(model, inputs, rows)
        measured = example_data.measure(model, layers, inputs, rows)
        drifts = {path: drift.Drift.of(layers[path], found) for path, found in measured.items()}
        for path, found in measured.items():
            statistics.assign(layers[path], found)
        fresh, _ = _predictions(model, inputs, rows)
    effects, noise = [], 1 / math.sqrt(len(rows[0]))
    for wanted, got, flag in zip(fresh, stored, squashed, strict=True):
        change = check.change(wanted, got, squashed=flag)
        classifier = change.agreement is not None
        # The second term allows for the sampling error of the data's own statistics.
        limit = 0.02 + noise if classifier else 0.1 + 3 * noise
        effects.append(Effect(len(rows[0]), change.error, limit, classifier))
    return drifts, max(effects, key=lambda effect: effect.change / effect.limit)


def _predictions(model: keras.Model, inputs: Inputs, rows: Arrays) -> tuple[Arrays, list[bool]]:
    def run(part: Arrays) -> list[Any]:
        return list(tree.flatten(inputs.call(model, part)))

    parts = example_data.batches(inputs, rows)
    try:
        with recording(model, everything=False) as record:
            first = example_data.predict(run, parts[:1])
        outputs = example_data.predict(run, parts)
    except Exception as error:
        raise InputError(f"{model.name!r} does not run on this data: {gist(error)}") from error
    return outputs, [y.dtype.kind == "f" and record.point_of(y) is not None for y in first]
