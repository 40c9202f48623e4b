"""What the original model answers: the truth that every file is held to."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from keras_bn import InputError
from keras_bn.graph import standing_in, walk
from keras_bn.statistics import restoring

from ..data import batches
from ..errors import gist
from ..model import Arrays, Inputs, Original, Recording, recording, to_array
from . import ops
from .observation import Observation
from .probes import BATCH_WORK, Prober

# An eager loop takes milliseconds a step, and tracing one takes as long as this many.
_LONG_SEQUENCE = 64
# The user's rows count until the model has computed this many values on them.
_DATA_WORK = 2**28
# Of a larger output, as a language model gives for its whole vocabulary, a case keeps a part.
_KEPT_VALUES = 2**18


@dataclass
class Case:
    """One batch, what is in it, and the model's answer: the `shapes`, and the `kept` values."""

    name: str
    inputs: Arrays
    shapes: list[tuple[int, ...]]
    outputs: Arrays = field(default_factory=list)
    ordinary: bool = True

    def kept(self, y: np.ndarray) -> np.ndarray:
        """All of an ordinary answer, and some channels of a large one to any other batch."""
        if self.ordinary or y.ndim < 2 or y.size <= _KEPT_VALUES:
            return y
        return y[..., :: y.size // _KEPT_VALUES].copy()

    def __str__(self) -> str:
        return f"{self.name} of shape " + ", ".join(str(x.shape) for x in self.inputs)


class Reference:
    """Runs the original eagerly, so that no graph optimiser can vouch for itself.

    `data` has one batch for each shape of the user's rows. The model is left as it was.
    """

    def __init__(self, original: Original, inputs: Inputs, data: Sequence[Arrays]) -> None:
        self.model, self.truth, self.inputs = original.model, original.truth, inputs
        self.cases: list[Case] = []
        self.problem = ""
        self.loops = [
            (layer, {"call": _traced_if_long(layer.call)})
            for _, layer in walk(self.model)
            if isinstance(layer, keras.layers.RNN)
        ]
        with restoring(self.model):
            prober = Prober(self.model, inputs, self.offer)
            given = [self.take(rows) for rows in data]
            made_up = prober.ordinary()
            if not self.cases:
                raise InputError(
                    f"{self.model.name!r} {self.problem}\nThat was on made-up inputs. If the model "
                    "needs special shapes or values, pass real ones (--data, or data=)."
                )
            self.require_repeatable()
            base = given[0] if given and (_rows_differ(given[0][0]) or not made_up) else made_up
            if base:
                prober.awkward_values(*base)
                prober.every_token(*base)
            if made_up:
                prober.awkward_shapes(*made_up)
        self.notes = prober.notes

    def run(self, arrays: Arrays) -> Arrays:
        with standing_in(self.loops):
            return [to_array(y) for y in tree.flatten(self.inputs.call(self.truth, arrays))]

    def take(self, rows: Arrays) -> tuple[Arrays, Observation]:
        """Make cases of the user's rows, and return one of those batches."""
        pending = batches(self.inputs, rows, first=(2,))[:1]
        taken: list[tuple[Arrays, Observation]] = []
        while pending:
            if not (seen := self.offer("your data", batch := pending.pop(0), edge=False)):
                finite = all(np.isfinite(x).all() for x in batch if x.dtype.kind == "f")
                cause = "Check both." if finite else "The data has NaN or infinity. Remove or fill."
                raise InputError(
                    f"{self.model.name!r} {self.problem}\nThat was on your data. {cause}"
                )
            if not taken:
                # The first batch shows how many rows fit in the others.
                size = max(BATCH_WORK * len(batch[0]) // seen.work, 1)
                stop = max(_DATA_WORK * len(batch[0]) // seen.work, len(batch[0]) + 1)
                rest = [x[len(batch[0]) : stop] for x in rows]
                pending = batches(self.inputs, rest, first=[1, *[size] * len(rest[0])])
            taken.append((batch, seen))
        return max(taken, key=lambda pair: len(pair[0][0]))

    def offer(self, name: str, arrays: Arrays, *, edge: bool = True) -> Observation | None:
        """Keep this batch as a case, if the model has a proper answer to it."""
        seen = Observation(work=sum(x.size for x in arrays) + 1)
        try:
            with ops.watching(seen.doubt if edge else seen.learn, eager=True):
                outputs = self.run(arrays)
        except (ArithmeticError, LookupError, TypeError, ValueError, tf.errors.OpError) as error:
            self.problem = f"fails: {gist(error)}"
            return None
        finite = [np.isfinite(y) for y in outputs if y.dtype.kind == "f"]
        if not any(y.size for y in outputs):
            self.problem = "gives empty outputs."
        elif seen.luck or not all(mask.any() if edge else mask.all() for mask in finite):
            self.problem = "gives NaN or infinite outputs."
        else:
            case = Case(name, arrays, [y.shape for y in outputs], ordinary=not edge)
            case.outputs = list(map(case.kept, outputs))
            self.cases.append(case)
            return seen
        return None

    @functools.cached_property
    def usual(self) -> Case:
        """A small, ordinary batch of unlike rows, on which tensors inside are compared."""
        ordinary = [case for case in self.cases if case.ordinary]
        return next((case for case in ordinary if _rows_differ(case.inputs)), ordinary[0])

    def record(self, case: Case, *, everything: bool) -> tuple[Recording, list[tf.Tensor]]:
        """The tensors inside the model on this case, and its outputs."""
        with standing_in(self.loops), recording(self.model, everything=everything) as record:
            return record, tree.flatten(self.inputs.call(self.model, case.inputs))

    def require_repeatable(self) -> None:
        if all(map(_same, self.usual.outputs, self.run(self.usual.inputs))):
            return
        first, second = (self.record(self.usual, everything=True)[0].points for _ in range(2))
        pairs = zip(first, second, strict=False)
        point = next((a for a, b in pairs if not _same(*map(to_array, (a.tensor, b.tensor)))), None)
        layer = dict(walk(self.model)).get(point.layer) if point else self.model
        if any(getattr(part, "stateful", False) for _, part in walk(layer or self.model)):
            cause = "keeps a state between calls. Pass the state in and out, without stateful=True"
        elif point and point.training:
            cause = "is called with training=True. Remove that argument"
        else:
            cause = (
                "draws random numbers at inference. Have it return its mean when `training` is "
                "false, or make the noise an input"
            )
        raise InputError(
            f"{self.model.name!r} answers the same input differently each time, so no file can be "
            f"checked against it.\n{repr(point.layer) if point else 'Its `call`'} {cause}."
        )


def _same(a: np.ndarray, b: np.ndarray) -> bool:
    """Threads may add in another order each time."""
    if a.shape != b.shape or a.dtype.kind != "f":
        return np.array_equal(a, b)
    margin = 1e-5 * np.abs(a).max(initial=0, where=np.isfinite(a))
    return bool(np.allclose(a, b, rtol=0, atol=margin, equal_nan=True))


def _rows_differ(arrays: Arrays) -> bool:
    """One row, or a batch of zeros, would leave most weights untested."""
    return any((x != x[:1]).any() for x in arrays)


def _traced_if_long(call: Callable[..., Any]) -> Callable[..., Any]:
    traced = tf.function(call, reduce_retracing=True)

    def run(sequences: Any, *args: Any, **kwargs: Any) -> Any:
        steps = tree.flatten(sequences)[0].shape[1] or 0
        return (traced if steps > _LONG_SEQUENCE else call)(sequences, *args, **kwargs)

    return run
