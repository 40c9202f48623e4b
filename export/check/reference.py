"""What the original model answers: the truth that every file is held to."""

from dataclasses import dataclass, field

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from keras_bn import InputError
from keras_bn.graph import walk
from keras_bn.statistics import restoring

from ..data import batches
from ..errors import gist
from ..model import Arrays, Inputs, Original, Point, Recording, recording, to_array
from . import probes

# Of the largest output. About 800 roundings of float32, and 10 and 6 of the half types.
TOLERANCES = {"float64": 1e-9, "float32": 1e-4, "float16": 1e-2, "bfloat16": 5e-2}
# Below this, runtimes differ in how they flush tiny products to zero.
_NEGLIGIBLE = 1e-25


def default_tolerance(model: keras.Model, at_best: str = "float64") -> float:
    """That of the least precise dtype which any layer computes in."""
    working = (layer for _, layer in walk(model) if not isinstance(layer, keras.Model))
    dtypes = {
        layer.compute_dtype for layer in working if not isinstance(layer, keras.layers.InputLayer)
    }
    return max(
        TOLERANCES[dtype] for dtype in (dtypes & TOLERANCES.keys() or {"float32"}) | {at_best}
    )


@dataclass
class Case:
    """One batch, the model's outputs, and the logits of those that a softmax or its kin made."""

    inputs: Arrays
    outputs: Arrays
    logits: dict[int, tuple[str, np.ndarray]] = field(default_factory=dict)

    def __str__(self) -> str:
        return "inputs of shape " + ", ".join(str(x.shape) for x in self.inputs)


class Reference:
    """Runs the model, and leaves its state as it found it."""

    def __init__(self, original: Original, inputs: Inputs, data: Arrays | None) -> None:
        model = original.model
        self.model, self.truth, self.inputs = model, original.truth, inputs
        self.cases: list[Case] = []
        self.problem = ""
        with restoring(model):
            for batch in batches(inputs, data, first=(1, 3)) if data else ():
                if not self.accept(batch):
                    raise InputError(f"{model.name!r} {self.problem} on this data. Check both.")
            if not data or not _rows_differ(data) or probes.has_free_axes(inputs):
                probes.seeded_probes(
                    probes.first_readers(model, len(inputs.ports)), inputs, self.accept
                )
            if not self.cases:
                raise InputError(
                    f"{model.name!r} {self.problem} on made-up inputs. Check its weights, "
                    "or pass real inputs (--data, or data=)."
                )
            self.require_repeatable()

    def run(self, arrays: Arrays) -> Arrays:
        return [to_array(y) for y in tree.flatten(self.inputs.call(self.truth, arrays))]

    def accept(self, arrays: Arrays) -> bool:
        """Keep this batch as a case, if the model has a proper answer to it."""
        try:
            with recording(self.model, everything=False) as record:
                case = Case(arrays, self.run(arrays))
        except (ValueError, TypeError, tf.errors.OpError) as error:
            self.problem = f"fails ({gist(error)})"
            return False
        floats = {i: y for i, y in enumerate(case.outputs) if y.dtype.kind == "f"}
        if not all(np.isfinite(y).all() for y in floats.values()) or not any(
            y.size for y in case.outputs
        ):
            self.problem = "gives NaN, infinite or empty outputs"
            return False
        for index, output in floats.items():
            if point := record.point_of(output):
                case.logits[index] = point.layer, to_array(point.before)
        self.cases.append(case)
        return True

    def require_repeatable(self) -> None:
        case = self.cases[0]
        for first, second in zip(case.outputs, self.run(case.inputs), strict=True):
            floats = first.dtype.kind == "f"
            margin = 1e-5 * np.abs(first).max(initial=0) if floats else 0
            if (np.abs(first - second) > margin if floats else first != second).any():
                raise InputError(
                    f"{self.model.name!r} answers the same input differently each time, so no "
                    "file can be checked against it. Remove training=True and stateful=True."
                )

    @property
    def witness_case(self) -> Case:
        """A small batch of unlike rows, on which inner tensors are compared."""
        return next((case for case in self.cases if _rows_differ(case.inputs)), self.cases[0])

    def record(self, case: Case) -> Recording:
        with restoring(self.model), recording(self.model, everything=True) as record:
            self.run(case.inputs)
        return record

    def witnesses(self, tolerance: float) -> list[tuple[str, np.ndarray]]:
        """Inner tensors that show a fault where an output would hide it.

        These are the logits behind each softmax, sigmoid or tanh. Where an output hardly changes
        from row to row, the nearest input of a nonlinearity that does change is added.
        """
        case = self.witness_case
        found = list(case.logits.values())
        flat = [
            output
            for index, output in enumerate(case.outputs)
            if output.dtype.kind != "O"
            and _flat(case.logits.get(index, ("", output))[1], tolerance)
        ]
        record = self.record(case) if flat else None
        for output in flat:
            end = record and (record.point_of(output) or next(reversed(record.points), None))
            found += _first_lively(end, tolerance) if end else []
        return [
            (layer, tensor)
            for layer, tensor in found
            if np.isfinite(tensor).all() and np.abs(tensor).max(initial=0) > _NEGLIGIBLE
        ]


def _rows_differ(arrays: Arrays) -> bool:
    """One row, or a batch of zeros, would leave most weights untested."""
    return any((x != x[:1]).any() for x in arrays)


def _flat(tensor: np.ndarray, tolerance: float) -> bool:
    """Whether a fault of 1% in what varies between rows would stay under the tolerance."""
    if tensor.ndim == 0 or len(tensor) < 2:
        return False
    values = tensor.astype("float64")
    return bool(np.ptp(values, axis=0).max() <= min(100 * tolerance, 0.01) * np.abs(values).max())


def _first_lively(end: Point, tolerance: float) -> list[tuple[str, np.ndarray]]:
    for point in end.ancestors():
        if point.before is not None and not _flat(tensor := to_array(point.before), tolerance):
            return [(point.layer, tensor)]
    return []
