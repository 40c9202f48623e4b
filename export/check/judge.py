"""One model, with all that is needed to check any file against it."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import keras

from ..errors import CheckFailed
from ..formats import Format
from ..formats.artifact import Artifact, Subject
from ..formats.keras_file import KerasModel
from ..formats.tracing import traced_outputs
from ..model import Arrays, Inputs, Original, outputs_of
from .comparison import default_tolerance
from .reference import Reference
from .verifier import Verifier, attempt


class Judge:
    """`lighter` may be the model's folded copy, which gives the outputs' shapes in less time."""

    def __init__(
        self,
        original: Original,
        inputs: Inputs,
        data: Sequence[Arrays],
        tolerance: float | None,
        lighter: keras.Model | None = None,
    ) -> None:
        self.original, self.data, self.tolerance = original, data, tolerance
        model = original.model
        self.reference = Reference(original, inputs, data)
        outputs = outputs_of(model, inputs, traced_outputs(lighter or model, inputs))
        self.subject = Subject(model, inputs, outputs)
        self.verifiers: dict[tuple[object, float], Verifier] = {}

    def check(
        self, path: Path, kind: Format, *, float32: bool, trusted: bool
    ) -> tuple[float, float]:
        """The file's error and its tolerance. `float32` excuses a file for not using float64."""
        subject = dataclasses.replace(self.subject, trusted=trusted)
        artifact = attempt(f"{path.name} does not load", kind.code.load, subject, path)
        verifier = self.verifier(artifact, "float32" if float32 else "float64")
        return verifier.check(path.name, artifact), verifier.tolerance

    def try_out(self, path: Path, kind: Format) -> None:
        """Run a file that is not meant to be exact on one batch, and compare the shapes."""
        artifact = attempt(f"{path.name} does not load", kind.code.load, self.subject, path)
        case = self.reference_for(artifact).usual
        _, run = attempt(f"{path.name} does not load", next, artifact.runners())
        results = attempt(f"{path.name} does not run on {case}", run, case.inputs)
        if [tuple(y.shape) for y in results] != case.shapes:
            raise CheckFailed(f"{path.name} gives outputs of other shapes than the model.", "int8")

    def blame(self, failure: CheckFailed, folded: keras.Model) -> CheckFailed:
        """`failure`, put down to the first step whose result is already wrong in Keras."""
        steps = [("fold", "fold", folded)]
        if self.original.truth is not self.original.model:
            steps.insert(0, ("translation", "conversion", self.original.model))
        for step, stage, model in steps:
            artifact = KerasModel(Original(model, model), self.subject.inputs)
            try:
                self.verifier(artifact, "float64").check(f"The {step}", artifact)
            except CheckFailed as earlier:
                return CheckFailed(f"The {step} failed its check. {earlier}", stage, earlier.layer)
        message = f"The conversion failed its check. {failure}"
        return CheckFailed(message, "conversion", failure.layer)

    def verifier(self, artifact: Artifact, at_best: str) -> Verifier:
        tolerance = self.tolerance
        if tolerance is None:
            tolerance = default_tolerance(self.original.model, at_best)
        key = artifact.shapes, tolerance
        if key not in self.verifiers:
            reference = self.reference_for(artifact)
            self.verifiers[key] = Verifier(reference, self.subject.outputs, tolerance)
        return self.verifiers[key]

    def reference_for(self, artifact: Artifact) -> Reference:
        """A file that has to fix an axis is checked at that size."""
        inputs = self.subject.inputs
        if artifact.shapes == inputs.shapes:
            return self.reference
        narrow = inputs.with_shapes(artifact.shapes)
        fitting = [
            arrays
            for arrays in self.data
            if all(
                port.spec.shape[1:].is_compatible_with(x.shape[1:])
                for port, x in zip(narrow.ports, arrays, strict=True)
            )
        ]
        return Reference(self.original, narrow, fitting)
