"""Hold a file to the original model, and find where one that fails goes wrong."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from keras_bn import InputError

from ..errors import CheckFailed, gist
from ..formats.artifact import Artifact
from ..model import Port, to_array
from .comparison import NUDGE, channel_sizes, compare
from .inside import Candidates, first_difference, witnesses
from .reference import Case, Reference
from .rounding import Rounding


class Verifier:
    def __init__(self, reference: Reference, outputs: tuple[Port, ...], tolerance: float) -> None:
        self.reference, self.outputs, self.tolerance = reference, outputs, tolerance
        self.witnesses = witnesses(reference, tolerance)
        inside = {witness.layer for witness in self.witnesses}
        self.rounding = Rounding(reference.model, reference.inputs, inside, NUDGE * tolerance)

    def check(self, name: str, artifact: Artifact) -> float:
        """The file's largest error, on the scale of the tolerance. Raises `CheckFailed`."""
        try:
            share = max(self.check_outputs(name, artifact), self.check_inside(name, artifact))
        except _Mismatch as mismatch:
            layer = self.locate(artifact, mismatch.case)
            where = f"\nThe first layer that differs is {layer!r}." if layer else ""
            raise CheckFailed(f"{mismatch}{where}", layer=layer) from None
        return share * self.tolerance

    def check_outputs(self, name: str, artifact: Artifact) -> float:
        worst, runners = 0.0, artifact.runners()
        while entry := attempt(f"{name} does not load", next, runners, None):
            runtime, run = entry
            for case in self.reference.cases:
                results = attempt(f"{name} does not run in {runtime} on {case}", run, case.inputs)
                if len(results) != len(case.outputs):
                    raise CheckFailed(
                        f"{name} has {len(results)} outputs, not {len(case.outputs)}."
                    )
                for index, result in enumerate(results):
                    subject = f"{name} in {runtime}: output {self.outputs[index].name!r}"
                    worst = max(worst, self.check_output(subject, case, index, to_array(result)))
            # One runtime at a time holds the weights.
            del entry, run
        return worst

    def check_output(self, subject: str, case: Case, index: int, result: np.ndarray) -> float:
        if result.shape != case.shapes[index]:
            shapes = f"{result.shape}, not {case.shapes[index]}"
            raise _Mismatch(f"{subject} has shape {shapes}, on {case}.", case)
        wanted, got = case.outputs[index], case.kept(result)
        # A few rows may be near zero by chance.
        sizes, usual = map(channel_sizes, (wanted, self.reference.usual.outputs[index]))
        if sizes.shape == usual.shape:
            sizes = np.maximum(sizes, usual)
        moves = map(case.kept, self.rounding.moves(case.inputs, index))
        verdict = compare(wanted, got, self.tolerance * sizes, moves)
        if verdict.passed:
            return verdict.share
        right, wrong = (_shown(y.flat[verdict.index]) for y in (wanted, got))
        problem = f"is {wrong} where the model gives {right}"
        if wanted.dtype.kind == "f" and math.isfinite(verdict.off):
            problem = f"is off by {verdict.off:.2g} where {verdict.allowed:.2g} is allowed "
            problem += f"({wrong} for {right})"
        raise _Mismatch(f"{subject} {problem}, on {case}.", case)

    def check_inside(self, name: str, artifact: Artifact) -> float:
        worst, case = 0.0, self.reference.usual
        sizes = {form.size for witness in self.witnesses for form in witness.forms}
        candidates = Candidates(self.tensors(artifact, case), sizes)
        for witness in self.witnesses:
            allowed = self.tolerance * np.abs(witness.forms[0]).max()
            off = min(
                attempt(f"{name} cannot be opened up", candidates.closest, form, allowed)
                for form in witness.forms
            )
            moves = (move.max() for move in self.rounding.moves(case.inputs, witness.layer))
            verdict = compare(np.zeros(()), np.array(off), allowed, moves)
            if not verdict.passed:
                raise _Mismatch(
                    f"{name}: the outputs agree, but hide that what goes into {witness.layer!r} "
                    f"is off by {off:.2g} where {verdict.allowed:.2g} is allowed, on {case}.",
                    case,
                )
            worst = max(worst, verdict.share)
        return worst

    def tensors(self, artifact: Artifact, case: Case) -> Iterator[Any]:
        return itertools.chain(case.inputs, artifact.inner_tensors(case.inputs))

    def locate(self, artifact: Artifact, case: Case) -> str | None:
        try:
            tensors = list(self.tensors(artifact, case))
        except Exception:
            # The failure at hand matters more than the failure to explain it.
            return None
        return first_difference(self.reference, case, tensors, self.tolerance)


class _Mismatch(Exception):
    """The file runs, with other results."""

    def __init__(self, message: str, case: Case) -> None:
        super().__init__(message)
        self.case = case


def _shown(value: Any) -> str:
    return f"{value:.7g}" if isinstance(value, np.floating) else repr(np.asarray(value).item())


def attempt(failure: str, function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, or `CheckFailed`: a broken file can make its runtime raise anything."""
    try:
        return function(*args)
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise CheckFailed(f"{failure}: {gist(error)}") from error
