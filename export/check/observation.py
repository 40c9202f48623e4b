"""What the ops of one eager call show about a model, and about the input it was given."""

from dataclasses import dataclass, field

import numpy as np
import tensorflow as tf

from . import ops

_MAX_LANDMARKS = 64


@dataclass
class Observation:
    """`landmarks` are the constants that the model compares with or clips at.

    `work` counts the values that it computed. `luck` says why the answer, even if it looks
    sound, rests on behaviour that no two runtimes share.
    """

    landmarks: set[float] = field(default_factory=set)
    handles_missing: bool = False
    work: int = 0
    luck: str | None = None

    def learn(self, kind: str, operands: ops.Tensors, results: ops.Tensors) -> None:
        if kind != "ReadVariableOp":
            self.work += sum(y.shape.num_elements() or 0 for y in results)
        if kind in ops.TESTS_FOR_MISSING:
            self.handles_missing = True
        elif kind == "Relu6":
            self.landmarks.add(6)
        elif kind in ops.COMPARISONS:
            # x != x is a test for NaN.
            self.handles_missing |= operands[0] is operands[1]
            for operand in operands:
                if _is_scalar(operand) and len(self.landmarks) < _MAX_LANDMARKS:
                    value = _array(operand)
                    if value.dtype.kind in "if" and np.isfinite(value):
                        self.landmarks.add(value.item())

    def doubt(self, kind: str, operands: ops.Tensors, results: ops.Tensors) -> None:
        """Note an op whose result is not defined for these operands."""
        if self.luck or not operands or not results:
            return
        if kind in ops.SUMS or kind.startswith("__inference"):
            if not all(np.isfinite(x).all() for x in _floats(operands[:1])):
                self.luck = f"{kind} is given NaN or infinity"
        elif kind in ops.CHOICES:
            if any(np.isnan(x).any() for x in _floats(operands)):
                self.luck = f"{kind} is given NaN"
        elif kind == "Cast" and results[0].dtype.is_integer:
            low, high = results[0].dtype.min - 1.0, results[0].dtype.max + 1.0
            if not all(((x > low) & (x < high)).all() for x in _floats(operands)):
                self.luck = f"a value does not fit {results[0].dtype.name}"
        if (kind in ops.SUMS or kind in ops.CHOICES) and 0 in results[0].shape:
            self.luck = f"{kind} has no room for its window"


def _is_scalar(operand: tf.Tensor | float) -> bool:
    """An op may be given a Python number or list as it is."""
    return bool(
        operand.shape.rank == 0 if isinstance(operand, tf.Tensor) else np.ndim(operand) == 0
    )


def _array(operand: tf.Tensor | float) -> np.ndarray:
    """Half precision becomes float32, which NumPy knows."""
    half = isinstance(operand, tf.Tensor) and operand.dtype in (tf.float16, tf.bfloat16)
    return np.asarray(tf.cast(operand, "float32") if half else operand)


def _floats(operands: ops.Tensors) -> list[np.ndarray]:
    return [_array(x) for x in operands if isinstance(x, tf.Tensor) and x.dtype.is_floating]
