"""The gate: whether an int8 file, of any format, answers closely enough to the original."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from keras_bn import InputError
from keras_bn.statistics import restoring
from keras_bn.text import printable

from ..check import Reference
from ..check.changes import Change, OutputKind, channel_errors, output_kinds
from ..data import Data, Rows, require_trained_scale
from ..errors import CheckFailed
from ..formats.artifact import Runner
from ..model import Arrays, Original, Port, to_array
from ..progress import Progress, silent
from .measures import RARE, Output
from .pool import right_answers, rows_of_lines
from .report import Accuracy, Measure
from .sample import Sample, choose

# Layers are ranked on about this much of the calibration rows.
_RANKING_BYTES = 2**25
_CLASSES_NAMED = 5


@dataclass(frozen=True)
class Verdict:
    """`change` and `limit` are those of the output that is worst as a whole."""

    change: Change
    limit: float
    measures: tuple[Measure, ...]
    accuracy: tuple[Accuracy, ...]

    @property
    def worst(self) -> Measure:
        return max(self.measures, key=Measure.share)

    @property
    def passed(self) -> bool:
        return self.worst.share() <= 1


@dataclass(frozen=True)
class Gate:
    """Rows to calibrate on, others to judge on, and the original's answers to those.

    `wanted` has the tables of each judged batch. `may_be_logits` says that a vector is judged as
    values for want of a loss or labels.
    """

    reference: Reference
    kinds: list[OutputKind]
    sample: Sample
    wanted: list[Arrays]
    tolerance: float | None
    may_be_logits: bool

    @staticmethod
    def of(
        original: Original,
        reference: Reference,
        data: Data,
        tolerance: float | None = None,
        progress: Progress = silent,
    ) -> "Gate":
        """Run the original over the data, and choose the rows.

        Args:
            original: The model.
            reference: What runs it.
            data: Real inputs, with or without labels.
            tolerance: The limit that the user gave, in place of the defaults.
            progress: Is told how far the data has been read.

        Returns:
            The gate for all int8 files of this model.

        Raises:
            InputError: If the data is too little, wrongly scaled, or gives NaN.
        """
        progress("Choosing rows for int8")
        require_trained_scale(data)
        some = max(data.sample(min(256, data.rows_in(_RANKING_BYTES))), key=len)
        kinds = output_kinds(original, reference.inputs, some.arrays, some.labels)

        def tables_of(arrays: Arrays) -> Arrays:
            tables = _tables(reference.run, kinds, arrays)
            if not all(np.isfinite(table).all() for table in tables if table.dtype.kind == "f"):
                raise InputError(
                    f"{original.model.name!r} gives NaN or infinite outputs on some of the data. "
                    "Remove or fill the rows with missing values."
                )
            return tables

        with restoring(reference.model):
            sample = choose(data, reference.inputs, kinds, tables_of, progress)
            wanted = [tables_of(batch.arrays) for batch in sample.judged]
        vectors = (
            kind.task == "values" and table.shape[1] > 1 and len(table) == len(sample.judged[0])
            for kind, table in zip(kinds, wanted[0], strict=True)
        )
        may_be_logits = any(vectors) and not any(original.losses) and not some.labels
        return Gate(reference, kinds, sample, wanted, tolerance, may_be_logits)

    def _outputs(self, ports: Sequence[Port]) -> list[Output]:
        """What the original answers on the judged rows."""
        return [self._output(index, port.name) for index, port in enumerate(ports)]

    def _output(self, index: int, name: str) -> Output:
        kind, batches = self.kinds[index], self.sample.judged
        tables, rows, start = [each[index] for each in self.wanted], [], 0
        rights = []
        for batch, table in zip(batches, tables, strict=True):
            rows.append(start + rows_of_lines(table, len(batch)))
            start += len(batch)
            if (found := right_answers(batch, index, kind, table)) is not None:
                rights.append(found)
        right = np.concatenate(rights) if len(rights) == len(batches) else None
        lines = np.concatenate(rows)
        weights = np.concatenate(self.sample.weights)[lines]
        return Output(name, kind, np.concatenate(tables), right, lines, weights, self.tolerance)

    def judge(self, run: Runner, ports: Sequence[Port]) -> Verdict:
        """Hold a file with these outputs to the original on the judged rows."""
        wholes, measures, accuracy = [], [], []
        tables = _joined(run, self.kinds, self.sample.judged)
        for output, got in zip(self._outputs(ports), tables, strict=True):
            if got.shape != output.wanted.shape:
                raise CheckFailed(f"In int8, the output {output.name!r} changes shape.", "int8")
            wholes.append((output.change(got), output.limit))
            measures += output.measures(got, wholes[-1][0])
            accuracy.append(output.accuracy(got))
        change, limit = max(wholes, key=lambda pair: pair[0].error - pair[1])
        return Verdict(change, limit, tuple(measures), tuple(filter(None, accuracy)))

    @functools.cached_property
    def _ranking(self) -> tuple[list[Rows], Arrays]:
        size = sum(batch.nbytes for batch in self.sample.calibration)
        batches = self.sample.calibration[:: math.ceil(size / _RANKING_BYTES)]
        with restoring(self.reference.model):
            return batches, _joined(self.reference.run, self.kinds, batches)

    def damage(self, run: Runner) -> float:
        """A smooth measure of a file's error on calibration rows. It adds up over layers."""
        batches, wanted = self._ranking
        return sum(map(_damage, self.kinds, wanted, _joined(run, self.kinds, batches)))

    def notes(self, ports: Sequence[Port]) -> list[str]:
        """What the gate could not judge."""
        found = []
        if not self.sample.whole:
            found.append(f"Rows were chosen from {self.sample.scanned:,} of the data's, not all.")
        for index, output in enumerate(self._outputs(ports)):
            name = printable(output.name)
            if output.right is None and index < len(self.sample.judged[0].labels):
                found.append(f"The labels do not fit the output {name}, and were not used.")
            counts = output.rows_by_class() if output.kind.task != "values" else {}
            if rare := [repr(c) for c, rows in counts.items() if rows < RARE]:
                more = len(rare) - _CLASSES_NAMED
                listed = ", ".join(rare[:_CLASSES_NAMED]) + (
                    f" and {more} more" if more > 0 else ""
                )
                found.append(
                    f"Too rare to judge in {name}, with under {RARE} held-out rows: class {listed}."
                )
        return found


def _tables(run: Runner, kinds: list[OutputKind], arrays: Arrays) -> Arrays:
    return [kind.table(to_array(y)) for kind, y in zip(kinds, run(arrays), strict=True)]


def _joined(run: Runner, kinds: list[OutputKind], batches: list[Rows]) -> Arrays:
    results = (_tables(run, kinds, batch.arrays) for batch in batches)
    return [np.concatenate(tables) for tables in zip(*results, strict=True)]


def _damage(kind: OutputKind, wanted: np.ndarray, got: np.ndarray) -> float:
    if wanted.dtype.kind != "f":
        return float((wanted != got).mean())
    got = np.nan_to_num(got)
    if kind.task != "values":
        # The squared Hellinger distance, which is half the KL divergence where that is small.
        return float(np.square(np.sqrt(wanted) - np.sqrt(got)).sum(1).mean())
    errors, spreads = channel_errors(wanted, got)
    return float(np.square(errors / np.where(spreads > 0, spreads, np.inf)).mean())
