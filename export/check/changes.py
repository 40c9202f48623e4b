"""How far a model's answers change where they need not stay exact, and how well they fit labels.

An output is read as a table with a column for each channel, and a line for each answer: a row of
the data, or a pixel or time step in it. `weights` say how much each line counts.
"""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import keras
import numpy as np
from keras import tree

from keras_bn.graph import walk
from keras_bn.statistics import restoring

from ..data import batches
from ..model import Arrays, Inputs, Original, recording, to_array

Task = Literal["classes", "multi-label", "values"]

# The answer of a multi-label channel that is off, and a label that names no class.
NO_CLASS = -1
# Two classes tie if their log-probabilities are closer than this: 0.56 against 0.44.
_TIE = 0.25
_TASKS_OF_LOSSES: dict[Task, tuple[str, ...]] = {
    "classes": ("categorical",),
    "multi-label": ("binary", "bce", "hinge"),
    "values": ("mean", "mse", "mae", "msle", "mape", "huber", "logcosh", "poisson"),
}


@dataclass(frozen=True)
class OutputKind:
    """What an output means.

    Attributes:
        task: "classes" picks one class an answer, "multi-label" switches each channel on or off,
            and "values" are numbers. One channel of "classes" is the second of two classes.
        logits: Whether the softmax or sigmoid is still to be applied.
        axis: The axis of the channels.
    """

    task: Task
    logits: bool = False
    axis: int = -1

    def table(self, output: np.ndarray) -> np.ndarray:
        """`output` as (answers, channels), with probabilities in place of logits."""
        if self.task == "classes" and output.dtype.kind != "f":
            return output.reshape(-1, 1)
        table = _channels_last(output, self.axis).astype("float32", copy=False)
        if self.logits and self.task == "classes" and table.shape[1] > 1:
            table = np.exp(table - table.max(1, keepdims=True))
            return np.asarray(table / table.sum(1, keepdims=True))
        if self.logits:
            table = (1 + np.tanh(table / 2)) / 2
        if self.task == "classes" and table.shape[1] == 1:
            return np.concatenate([1 - table, table], 1)
        return table

    def answers(self, table: np.ndarray) -> np.ndarray:
        """The classes that each line gives: one column, or one a channel if multi-label."""
        if self.task == "multi-label":
            return np.where(table > 0.5, np.arange(table.shape[1], dtype="int32"), NO_CLASS)
        return table.argmax(1)[:, None] if table.dtype.kind == "f" else table

    def near_ties(self, wanted: np.ndarray, got: np.ndarray) -> np.ndarray:
        """Where, by the table `wanted`, the answer of `got` is about as good as its own."""
        if wanted.dtype.kind != "f":
            return np.zeros(wanted.shape, bool)
        if self.task == "multi-label":
            return np.asarray(np.abs(_log(wanted) - _log(1 - wanted)) <= _TIE)
        scores = _log(wanted)
        gap = scores.max(1, keepdims=True) - np.take_along_axis(scores, self.answers(got), 1)
        # A model whose classes are all close would otherwise have nothing but ties.
        return np.asarray(gap <= _TIE * min(1.0, math.sqrt(scores.var(1).mean())))

    def right_answers(self, labels: np.ndarray, table: np.ndarray) -> np.ndarray | None:
        """`labels` shaped as `answers(table)`, or as `table` for values. None if they cannot be."""
        if labels.dtype.kind not in "biuf" or table.dtype.kind not in "biuf":
            return None
        if self.task == "classes" and labels.size == len(table):
            found = np.rint(labels.reshape(-1, 1).astype("float64")).astype("int64")
            known = table.dtype.kind != "f" or (found >= 0) & (found < table.shape[1])
            return np.where(known, found, NO_CLASS)
        if labels.size != table.size:
            return None
        given = _channels_last(labels, self.axis).reshape(table.shape).astype("float32")
        return given if self.task == "values" else self.answers(given)


def _channels_last(array: np.ndarray, axis: int) -> np.ndarray:
    if array.ndim < 2:
        return array.reshape(-1, 1)
    return np.moveaxis(array, axis, -1).reshape(-1, array.shape[axis])


def _log(probabilities: np.ndarray) -> np.ndarray:
    return np.asarray(np.log(np.maximum(probabilities, 1e-30)))


def output_kinds(
    original: Original, inputs: Inputs, rows: Arrays, labels: Sequence[np.ndarray] = ()
) -> list[OutputKind]:
    """What each output means, by its last activation, the model's loss, and the labels.

    Args:
        original: The model.
        inputs: Its inputs.
        rows: Some data. The first batch is run.
        labels: The labels of `rows`, one array an output, if there are any.

    Returns:
        The kind of each flat output.
    """
    model, batch = original.model, batches(inputs, rows)[0]
    with restoring(model), recording(model, everything=False) as record:
        outputs = [to_array(y) for y in tree.flatten(inputs.call(model, batch))]
    # A single loss stands for all outputs.
    losses = itertools.cycle(original.losses or [""])
    kinds = []
    for index, (output, loss) in enumerate(zip(outputs, losses, strict=False)):
        axis = _channel_axis(model) if output.ndim > 2 else -1
        squashed = output.dtype.kind == "f" and record.point_of(output) is not None
        given = labels[index] if index < len(labels) else None
        kinds.append(_kind(output, axis, squashed and output.min(initial=0) >= 0, loss, given))
    return kinds


def _channel_axis(model: keras.Model) -> int:
    formats = [layer.data_format for _, layer in walk(model) if hasattr(layer, "data_format")]
    return 1 if formats[-1:] == ["channels_first"] else -1


def _kind(
    output: np.ndarray, axis: int, squashed: bool, loss: str, labels: np.ndarray | None
) -> OutputKind:
    if output.dtype.kind != "f":
        image = output.dtype == "uint8" and output.ndim == 4
        return OutputKind("values" if image else "classes", axis=axis)
    for candidate in (axis, -1):
        table = _channels_last(output, candidate)
        if table.shape[1] > 1 and table.min() >= 0 and np.allclose(table.sum(1), 1, atol=0.02):
            return OutputKind("classes", axis=candidate)
    task = _task_of_loss(loss) or _task_of_labels(labels, output, axis, squashed)
    task = task or ("multi-label" if squashed else "values")
    if task == "multi-label" and output.shape[1:] in ((), (1,)):
        task = "classes"
    return OutputKind(task, logits=task != "values" and not squashed, axis=axis)


def _task_of_loss(loss: str) -> Task | None:
    name = loss.lower().replace("_", "")
    matches = (task for task, words in _TASKS_OF_LOSSES.items() if any(w in name for w in words))
    return next(matches, None)


def _task_of_labels(
    labels: np.ndarray | None, output: np.ndarray, axis: int, squashed: bool
) -> Task | None:
    if labels is None or labels.dtype.kind not in "biuf":
        return None
    channels, per_row = _channels_last(output, axis).shape[1], math.prod(output.shape[1:])
    if math.prod(labels.shape[1:]) == per_row:
        if not np.isin(labels, (0, 1)).all():
            return "values"
        one_hot = channels > 1 and (_channels_last(labels, axis).sum(1) == 1).all()
        return "classes" if one_hot and not squashed else "multi-label"
    indexes = math.prod(labels.shape[1:]) * channels == per_row and (labels % 1 == 0).all()
    return "classes" if indexes else None


@dataclass(frozen=True)
class Change:
    """For classes, `error` is the share of answers that changed and were no near-tie.

    Otherwise it is the RMS difference over the RMS spread of the output, and `agreement` is None.
    """

    error: float
    agreement: float | None


def change(
    wanted: np.ndarray, got: np.ndarray, kind: OutputKind, weights: np.ndarray | None = None
) -> Change:
    """How far `got` is from `wanted`, over all channels together.

    Args:
        wanted: The output to compare with, as `kind.table` gives it.
        got: The same output from elsewhere, likewise.
        kind: What the output means.
        weights: One for each line. All count alike by default.

    Returns:
        The change. Its error is infinite if `got` is not finite.
    """
    if got.dtype.kind == "f" and not np.isfinite(got).all():
        return Change(math.inf, None)
    if kind.task != "classes":
        errors, spreads = channel_errors(wanted, got, weights)
        spread = _rms(spreads) or float(np.abs(wanted).max()) or 1.0
        return Change(_rms(errors) / spread, None)
    changed = kind.answers(wanted) != kind.answers(got)
    clearly = changed & ~kind.near_ties(wanted, got)
    return Change(_mean(clearly, weights), 1 - _mean(changed, weights))


def channel_errors(
    wanted: np.ndarray, got: np.ndarray, weights: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """For each column of two tables, their RMS difference and the RMS spread of `wanted`."""
    centre = np.average(wanted, 0, weights)
    errors, spreads = (
        np.sqrt(np.average(np.square(wanted - other, dtype="float64"), 0, weights))
        for other in (got, centre)
    )
    return errors, spreads


def _mean(table: np.ndarray, weights: np.ndarray | None) -> float:
    return float(np.average(table.mean(1), weights=weights))


def _rms(values: np.ndarray) -> float:
    return math.sqrt(np.square(values).mean())


@dataclass(frozen=True)
class Score:
    """How well an output fits the labels.

    Attributes:
        name: "accuracy" for classes, and "RMS error" for values.
        value: That figure.
    """

    name: Literal["accuracy", "RMS error"]
    value: float

    def beats(self, other: "Score") -> bool:
        """Whether this score is the better one."""
        return self.value > other.value if self.name == "accuracy" else self.value < other.value


def score(
    table: np.ndarray, right: np.ndarray, kind: OutputKind, weights: np.ndarray | None = None
) -> Score:
    """How well an output fits the labels.

    Args:
        table: The output, as `kind.table` gives it.
        right: The labels, as `kind.right_answers` gives them.
        kind: What the output means.
        weights: One for each line. All count alike by default.

    Returns:
        The score.
    """
    if kind.task == "values":
        return Score("RMS error", _rms(channel_errors(right, table, weights)[0]))
    return Score("accuracy", _mean(kind.answers(table) == right, weights))
