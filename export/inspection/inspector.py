"""`inspect`: each BN of a model, whether it folds, and what is wrong with it."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_bn import FoldReport, InputError
from keras_bn.data import Nest, PixelRange
from keras_bn.folding import outcomes
from keras_bn.graph import batch_norms
from keras_bn.text import printable, table

from ..backends import on_any_backend
from ..data import inputs_for, open_data
from ..model import InputShape, Source, on_the_cpu, open_model
from ..progress import Progress, silent
from ..report import FORMAT_VERSION
from .drift import Comparison, Drift, compare
from .effect import Effect
from .flags import REMEDIES, Flag, flags_of
from .plot import drift_plot


@dataclass(frozen=True)
class Inspected:
    """One BN layer.

    Attributes:
        name: Its path in the model.
        channels: How many channels it normalizes.
        flags: What is wrong with it.
        drift: How far its statistics are from the data's; None without data.
    """

    name: str
    channels: int
    flags: tuple[Flag, ...]
    drift: Drift | None

    def cells(self, *, with_drift: bool) -> list[str]:
        figures = ["-", "-", "-"]
        if drift := self.drift:
            source = "the batch's" if drift.learns else "stored"
            figures = [source, f"{drift.mean_shift:.2f} std", f"{drift.std_ratio:.2f}"]
        flags = ", ".join(map(str, self.flags))
        return [self.name, str(self.channels), *(figures if with_drift else ()), flags]


@dataclass(frozen=True)
class InspectReport:
    """What `inspect` found.

    Attributes:
        batch_norms: Each BN, with its flags and its distance from the data's statistics.
        fold: What `fold` would do.
        effect: What recalibrating would change. None without data, or if it would touch no BN.
        ok: False if a BN's state is not finite, or if recalibrating is advised.
        notes: Further remarks on the model and the data.
    """

    batch_norms: tuple[Inspected, ...]
    fold: FoldReport
    effect: Effect | None
    ok: bool
    notes: tuple[str, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """The report as plain values, for JSON."""
        return {
            "format_version": FORMAT_VERSION,
            **dataclasses.asdict(self),
            "fold": self.fold.to_dict(),
        }

    def __str__(self) -> str:
        notes = "\n".join(map(printable, self.notes))
        if not self.batch_norms:
            return f"The model has no batch normalization.\n{notes}".rstrip()
        measured = any(bn.drift for bn in self.batch_norms)
        figures = ["Trains with", "Mean off by", "Std ratio"] if measured else []
        rows = [bn.cells(with_drift=measured) for bn in self.batch_norms]
        health = [table([["BN", "Channels", *figures, "Flags"], *rows])]
        codes = dict.fromkeys(flag.code for bn in self.batch_norms for flag in bn.flags)
        health += [f"{code}: {REMEDIES[code]}" for code in codes]
        parts = [self.fold, "\n".join(health), self.effect, notes]
        return "\n\n".join(str(part) for part in parts if part)


@on_any_backend
@on_the_cpu()
def inspect(
    model: Source,
    *,
    data: Nest = None,
    labels: Nest = None,
    pixel_range: PixelRange | None = None,
    input_shape: InputShape | None = None,
    plot: str | os.PathLike[str] | None = None,
    progress: Progress = silent,
) -> InspectReport:
    """Describe each BN and, given `data`, compare its statistics with the data's.

    Args:
        model: A Keras model or the path of one. It is left as it was.
        data: Inputs like the training data: whatever `fit` takes, or the path of a file or an
            image folder.
        labels: A column or key of `data`, or arrays. With labels, recalibrating is advised only
            if it helps. Class folders and labelled datasets bring their own.
        pixel_range: What 0 and 255 become in a folder of images; (0, 255) by default.
        input_shape: The shapes of the inputs, as for `export`.
        plot: An image file to draw the comparison in.
        progress: A function that is told each step.

    Returns:
        The report.

    Raises:
        InputError: If the model or the data cannot be read, or they do not fit each other.
    """
    if plot is not None and data is None:
        raise InputError("The plot compares statistics with those of data. Pass --data too.")
    original = open_model(model)
    opened = original.model
    source = open_data(
        opened, data, labels=labels, pixel_range=pixel_range, input_shape=input_shape
    )
    inputs = inputs_for(opened, source, input_shape) if source or input_shape else None
    layers = batch_norms(opened)
    flags = flags_of(opened, layers)
    specs = (
        inputs.pack(keras.KerasTensor(p.shape, p.dtype) for p in inputs.ports) if inputs else None
    )
    with np.errstate(all="ignore"):
        fold = FoldReport(outcomes(opened, specs))
    finite = not any(flag.code == "not_finite" for found in flags.values() for flag in found)
    found = Comparison({}, None, ())
    if source and inputs and layers and finite:
        progress("Measuring statistics on the data")
        found = compare(original, inputs, layers, source)
    if plot is not None and found.drifts:
        drift_plot(found.drifts, Path(plot))
    inspected = tuple(
        Inspected(path, layer.moving_mean.shape[0], flags[path], found.drifts.get(path))
        for path, layer in layers.items()
    )
    ok = finite and not (found.effect and found.effect.advised)
    notes = original.notes + found.notes
    return InspectReport(inspected, fold, found.effect, ok, notes)
