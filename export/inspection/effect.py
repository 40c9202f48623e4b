"""What recalibrating would do to a model's answers, and whether to advise it."""

import math
from dataclasses import dataclass

import keras
import numpy as np
from keras import tree

from keras_bn import InputError, statistics

from ..check import changes
from ..check.changes import OutputKind, Score
from ..data import Rows
from ..errors import gist
from ..model import Arrays, Inputs, Original, to_array

# A gain counts if it is this many standard errors.
_SIGNIFICANT = 2.0


@dataclass(frozen=True)
class Scores:
    """How well the model fits the labels with the stored statistics, and with the data's.

    Attributes:
        stored: The fit with the stored statistics.
        recalibrated: The fit with the data's.
        noise: A difference up to this may be chance.
    """

    stored: Score
    recalibrated: Score
    noise: float

    @property
    def gain(self) -> float:
        difference = abs(self.recalibrated.value - self.stored.value)
        return difference if self.recalibrated.beats(self.stored) else -difference

    def __str__(self) -> str:
        style = ".1%" if self.stored.name == "accuracy" else ".4g"
        return (
            f"The {self.stored.name} is {self.stored.value:{style}} with the stored statistics, "
            f"and {self.recalibrated.value:{style}} with the data's."
        )


@dataclass(frozen=True)
class Effect:
    """How one output changes when the data's statistics replace the stored ones.

    Attributes:
        rows: The number of rows that this was measured on.
        change: The share of changed answers of a classifier, else the relative RMS difference.
        limit: The change that sound statistics stay under.
        classifier: Whether the output picks classes.
        scores: The fit to the labels, if the data has labels for this output.
    """

    rows: int
    change: float
    limit: float
    classifier: bool
    scores: Scores | None = None

    @property
    def advised(self) -> bool:
        """Whether to recalibrate: the change is large and, if labels can tell, for the better."""
        return self.change > self.limit and (
            not self.scores or self.scores.gain > self.scores.noise
        )

    def __str__(self) -> str:
        change = f"{self.change:.1%}"
        what = f"{change} of the answers" if self.classifier else f"the outputs by {change}"
        found = (
            f"The statistics of these {self.rows} rows would change {what} "
            f"(limit {self.limit:.1%})."
        )
        return "\n".join(map(str, filter(None, [found, self.scores, self._verdict()])))

    def _verdict(self) -> str:
        if self.change <= self.limit:
            return "The stored ones are sound."
        if not self.advised:
            return "The data's are no better. Keep the stored ones."
        remedy = "run keras_bn.recalibrate(model, data) on the training data, and save the model."
        if self.scores:
            return f"The stored ones are off:\n{remedy}"
        return (
            "The stored ones may be off; labels (--labels) would tell. If this is data like the "
            f"training data,\nand these BNs were trainable in the last training,\n{remedy}"
        )


def effect_of(
    original: Original,
    inputs: Inputs,
    parts: list[Rows],
    layers: dict[str, keras.Layer],
    fresh: dict[str, statistics.Running],
) -> Effect:
    """The effect of the statistics `fresh` of `layers` on the output that decides the advice."""
    kinds = changes.output_kinds(original, inputs, parts[0].arrays, parts[0].labels)
    with statistics.trial():
        before = _tables(original.model, inputs, parts, kinds)
        for path, running in fresh.items():
            statistics.assign(layers[path], running)
        after = _tables(original.model, inputs, parts, kinds)
    rows = sum(map(len, parts))
    labelled = all(len(part.labels) == len(kinds) for part in parts)
    effects = []
    for index, kind in enumerate(kinds):
        labels = [part.labels[index] for part in parts] if labelled else []
        right = _right_answers(labels, before[index], kind) if labels else None
        stored, recalibrated = np.concatenate(before[index]), np.concatenate(after[index])
        effects.append(_effect(stored, recalibrated, right, kind, rows))
    return max(effects, key=_weight)


def _weight(effect: Effect) -> tuple[bool, bool, bool, float]:
    """Harm to any output rules recalibrating out, and labels know better than a mere change."""
    scores = effect.scores
    harmed = scores is not None and scores.gain < -scores.noise
    return harmed, scores is not None, effect.advised, effect.change / effect.limit


def _tables(
    model: keras.Model, inputs: Inputs, parts: list[Rows], kinds: list[OutputKind]
) -> list[Arrays]:
    """For each output, its table for each of `parts`."""
    try:
        outputs = [tree.flatten(inputs.call(model, part.arrays)) for part in parts]
    except Exception as error:
        raise InputError(f"{model.name!r} does not run on this data: {gist(error)}") from error
    return [[kind.table(to_array(y[index])) for y in outputs] for index, kind in enumerate(kinds)]


def _right_answers(labels: Arrays, tables: Arrays, kind: OutputKind) -> np.ndarray | None:
    found = [kind.right_answers(*pair) for pair in zip(labels, tables, strict=True)]
    usable = [right for right in found if right is not None and np.isfinite(right).all()]
    return np.concatenate(usable) if len(usable) == len(found) else None


def _effect(
    stored: np.ndarray, fresh: np.ndarray, right: np.ndarray | None, kind: OutputKind, rows: int
) -> Effect:
    if fresh.dtype.kind == "f" and not np.isfinite(fresh).all():
        raise InputError("The model's outputs for this data have NaN. Remove or fill those rows.")
    change = changes.change(fresh, stored, kind)
    classifier = change.agreement is not None
    # The second term allows for the sampling error of the data's own statistics.
    limit = 0.02 + 1 / math.sqrt(rows) if classifier else 0.1 + 3 / math.sqrt(rows)
    if right is None:
        return Effect(rows, change.error, limit, classifier)
    # Both scores are of the same rows, so only the rows' differences add noise.
    if kind.task == "values":
        spread = changes.score(stored, fresh, kind).value
    else:
        spread = math.sqrt(1 - changes.score(stored, kind.answers(fresh), kind).value)
    scores = Scores(
        changes.score(stored, right, kind),
        changes.score(fresh, right, kind),
        _SIGNIFICANT * spread / math.sqrt(rows),
    )
    return Effect(rows, change.error, limit, classifier, scores)
