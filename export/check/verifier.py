"""Hold a file to the original model, and find where one that fails goes wrong."""

import itertools
import math
from collections.abc import Callable
from typing import Any

import keras
from keras import layers

from keras_bn import InputError
from keras_bn.graph import BN_TYPES, has_graph, output_names

from ..errors import CheckFailed, gist
from ..formats.artifact import Artifact
from ..model import Point, Port, to_array
from . import comparison
from .reference import TOLERANCES, Case, Reference


class Verifier:
    def __init__(self, reference: Reference, outputs: tuple[Port, ...], tolerance: float) -> None:
        self.reference, self.outputs, self.tolerance = reference, outputs, tolerance
        self.witnesses = reference.witnesses(tolerance)
        linear = _linear_outputs(reference.model) if tolerance <= TOLERANCES["float32"] else set()
        self.scales = [
            comparison.output_scale([c.outputs[i] for c in reference.cases], by_channel=i in linear)
            if first.dtype.kind == "f"
            else 1.0
            for i, first in enumerate(reference.cases[0].outputs)
        ]

    def check(self, name: str, load: Callable[[], Artifact]) -> float:
        """The file's largest error; raises `CheckFailed` if that is over the tolerance."""
        artifact = _attempt(f"{name} does not load", load)
        try:
            return max(self.check_outputs(name, artifact), self.check_inside(name, artifact))
        except _Mismatch as mismatch:
            layer = self.first_difference(artifact)
            where = f"\nThe first layer that differs is {layer!r}." if layer else ""
            raise CheckFailed(f"{mismatch}{where}", layer=layer) from None

    def check_outputs(self, name: str, artifact: Artifact) -> float:
        worst, runners = 0.0, artifact.runners()
        while entry := _attempt(f"{name} does not load", next, runners, None):
            runtime, run = entry
            for case in self.reference.cases:
                results = _attempt(f"{name} does not run in {runtime} on {case}", run, case.inputs)
                worst = max(worst, self.compare(f"{name} in {runtime}", case, results))
        return worst

    def compare(self, name: str, case: Case, results: list[Any]) -> float:
        if len(results) != len(case.outputs):
            raise CheckFailed(f"{name} has {len(results)} outputs, not {len(case.outputs)}.")
        worst = 0.0
        for index, (port, wanted) in enumerate(zip(self.outputs, case.outputs, strict=True)):
            got, subject = to_array(results[index]), f"{name}: output {port.name!r}"
            if got.shape != wanted.shape:
                raise _Mismatch(f"{subject} has shape {got.shape}, not {wanted.shape}, on {case}.")
            scale = self.scales[index]
            if index in case.logits:
                scale = scale * comparison.logit_allowance(case.logits[index][1])
            worst = max(worst, self.within(subject, comparison.error(wanted, got, scale), case))
        return worst

    def check_inside(self, name: str, artifact: Artifact) -> float:
        worst, case = 0.0, self.reference.witness_case
        for layer, wanted in self.witnesses:
            tensors = itertools.chain(case.inputs, artifact.inner_tensors(case.inputs))
            found = _attempt(
                f"{name} cannot be opened up", comparison.closest, wanted, tensors, self.tolerance
            )
            subject = (
                f"{name}: the outputs agree, but hide that the input of {layer!r}'s activation"
            )
            worst = max(worst, self.within(subject, found, case))
        return worst

    def within(self, subject: str, error: float, case: Case) -> float:
        if error <= self.tolerance:
            return error
        amount = "differs or is NaN" if math.isinf(error) else f"is off by {error:.2g} of its size"
        raise _Mismatch(f"{subject} {amount} (tolerance {self.tolerance:.2g}), on {case}.")

    def first_difference(self, artifact: Artifact) -> str | None:
        """The first layer from which on nothing matches. Fused layers are skipped that way."""
        case = self.reference.witness_case
        points = self.reference.record(case).points
        try:
            tensors = list(artifact.inner_tensors(case.inputs))
        except Exception:
            # The failure at hand matters more than the failure to explain it.
            return None
        sound: set[Point] = set()
        for point in reversed(points):
            values = to_array(point.tensor)
            # A saturated or dead tensor matches whatever came before it.
            telling = not point.squashes and values.any()
            if point in sound or (telling and self.matches(values, tensors)):
                sound.update([point, *point.parents])
            elif point.before is not None and self.matches(to_array(point.before), tensors):
                sound.update(point.parents)
                if self.matches(values, tensors):
                    sound.add(point)
        return next((point.layer for point in points if point not in sound), None)

    def matches(self, values: Any, tensors: list[Any]) -> bool:
        return comparison.closest(values, tensors, self.tolerance) <= self.tolerance


class _Mismatch(Exception):
    """The file runs, with other results."""


def _attempt(failure: str, function: Callable[..., Any], *args: Any) -> Any:
    """A broken file can make its runtime raise anything."""
    try:
        return function(*args)
    except (InputError, MemoryError):
        raise
    except Exception as error:
        raise CheckFailed(f"{failure}: {gist(error)}") from error


def _linear_outputs(model: keras.Model) -> set[int]:
    """The outputs of a Dense or BN without activation, whose channels may have unlike units."""
    if not has_graph(model):
        return set()
    named = {layer.name: layer for layer in model.layers}
    return {
        index
        for index, layer in enumerate(map(named.get, output_names(model)))
        if isinstance(layer, BN_TYPES)
        or (isinstance(layer, layers.Dense) and layer.activation is keras.activations.linear)
    }
