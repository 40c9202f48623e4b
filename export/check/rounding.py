"""How far rounding can move each value of a model, measured by rounding worse on purpose.

The model is traced with a random nudge at each op that rounds. A saturated sigmoid, a deep
network that amplifies errors and a value on the edge between two integers then show by
themselves how much they can move. This is Monte Carlo arithmetic.
"""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from keras_bn.statistics import restoring

from ..formats.grappler import unoptimised
from ..formats.tracing import concrete, inner_functions_inlined
from ..model import Arrays, Inputs, recording, to_array
from . import ops

# Each pair of runs has the same nudges with opposite signs, so it sees both sides of an edge.
_PAIRS = 16
# Below this, numbers lose digits. Those of the other dtypes are too small to matter.
_SMALLEST_NORMAL = {"float16": 2.0**-14}
# The roundings of this many terms can add up to more than a nudge.
_LONG = 1024

# The index of an output, or the layer whose activation's input is meant.
Place = int | str


@dataclass
class _Range:
    """The least and greatest that each value has been so far. The next file starts from there."""

    low: np.ndarray
    high: np.ndarray
    runs: int = 0

    def add(self, values: np.ndarray | None) -> None:
        self.runs += 1
        if values is not None and values.shape == self.low.shape:
            self.low, self.high = np.fmin(self.low, values), np.fmax(self.high, values)

    @property
    def width(self) -> np.ndarray:
        return distance(self.low, self.high, missing=0.0)


class Rounding:
    """Traces the model on first use: most files are close enough without asking."""

    def __init__(self, model: keras.Model, inputs: Inputs, inside: set[str], nudge: float) -> None:
        self.model, self.inputs, self.inside, self.nudge = model, inputs, inside, nudge
        self.known: dict[tuple[int, Place], _Range] = {}

    def moves(self, arrays: Arrays, place: Place) -> Iterator[np.ndarray]:
        """How far each value at `place` has ranged, after more and more runs."""
        key = id(arrays), place
        if key not in self.known:
            if (plain := self.run(arrays, 0, 0.0).get(place)) is None:
                return
            self.known[key] = _Range(plain, plain)
        known = self.known[key]
        yield known.width
        while known.runs < 2 * _PAIRS:
            seed, sign = known.runs // 2, (-1) ** known.runs
            known.add(self.run(arrays, seed, sign * self.nudge).get(place))
            yield known.width

    def run(self, arrays: Arrays, seed: int, nudge: float) -> dict[Place, np.ndarray]:
        try:
            with restoring(self.model), unoptimised():
                outputs, inner = self.function(
                    list(map(tf.constant, arrays)), tf.constant(seed), tf.constant(nudge, "float64")
                )
        except tf.errors.OpError:
            # A nudge can push an index out of its table. Such a run excuses nothing.
            return {}
        return {place: to_array(y) for place, y in (*enumerate(outputs), *inner.items())}

    @functools.cached_property
    def function(self) -> Any:
        def call(x: list[tf.Tensor], seed: tf.Tensor, nudge: tf.Tensor) -> Any:
            with (
                recording(self.model, everything=bool(self.inside)) as record,
                ops.watching(_Nudger(seed, nudge), eager=False),
            ):
                outputs = tree.flatten(self.model(self.inputs.pack(x), training=False))
            points = [p for p in record.points if p.layer in self.inside and p.before is not None]
            return outputs, {point.layer: point.before for point in points}

        specs = [port.spec for port in self.inputs.ports]
        with inner_functions_inlined():
            return concrete(
                self.model, call, specs, tf.TensorSpec((), "int32"), tf.TensorSpec((), "float64")
            )


def distance(a: np.ndarray, b: np.ndarray, *, missing: float = np.inf) -> np.ndarray:
    """The difference between values: 0 or 1 for text, and `missing` where one is not finite."""
    if "O" in (a.dtype.kind, b.dtype.kind):
        return np.asarray(a != b, "float64")
    with np.errstate(invalid="ignore", over="ignore"):
        # Large integers that differ can be the same float.
        least = a != b if a.dtype.kind != "f" else 0.0
        apart = np.maximum(np.abs(np.subtract(a, b, dtype="float64")), least)
    return np.where(np.isfinite(apart), apart, missing)


class _Nudger:
    def __init__(self, seed: tf.Tensor, nudge: tf.Tensor) -> None:
        self.seed, self.nudge, self.count = seed, nudge, 0

    def __call__(self, kind: str, operands: ops.Tensors, results: ops.Tensors) -> Any:
        if kind in ops.SUMS and _holds_data(operands[0]):
            # Nudging the terms, not the sum, shows what is lost where they cancel.
            op, terms = results[0].op, self.nudged(operands[0])
            again = op.graph.create_op(kind, [terms, *operands[1:]], attrs=dict(op.node_def.attr))
            if _is_long_total(kind, operands, results[0]):
                return [self.drifted(terms, operands[1], again.outputs[0])]
            return again.outputs
        if not results or not _holds_data(results[0]):
            return None
        if kind in ops.APPROXIMATED:
            return [self.nudged(results[0], at_least=1.0)]
        if kind in ops.ARITHMETIC or (kind == "Cast" and results[0].dtype.size == 2):
            return [self.nudged(results[0])]
        return None

    def noise(self, x: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
        """Values between -`size` and `size`, in the shape of `x`, in float32 or wider."""
        self.count += 1
        dtype = "float64" if x.dtype == tf.float64 else "float32"
        uniform = tf.raw_ops.StatelessRandomUniform(
            shape=tf.shape(x), seed=[self.seed, self.count], dtype=dtype
        )
        size = tf.cast(size, dtype)
        return uniform * (2 * size) - size

    def nudged(self, x: tf.Tensor, at_least: float = 0.0) -> tf.Tensor:
        """`x`, moved by a share of its size, or of `at_least` where it is smaller."""
        noise = self.noise(x, self.nudge)
        wide = tf.cast(x, noise.dtype)
        moved = wide * (1 + noise)
        at_least = max(at_least, _SMALLEST_NORMAL.get(x.dtype.name, 0.0))
        if at_least:
            moved += noise * tf.nn.relu(at_least - tf.abs(wide))
        return tf.cast(moved, x.dtype)

    def drifted(self, terms: tf.Tensor, axes: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
        """Adding many equal terms rounds the same way each time, so the errors pile up.

        How far is measured: the terms are added one by one in float32, and in float64.
        """
        rank = terms.shape.rank
        summed = sorted(int(axis) % rank for axis in np.ravel(tf.get_static_value(axes)))
        order = [*(axis for axis in range(rank) if axis not in summed), *summed]
        rows = tf.reshape(tf.cast(tf.transpose(terms, order), "float32"), [tf.size(total), -1])
        wide = tf.cast(rows, "float64")
        lost = tf.cast(tf.cumsum(rows, 1)[:, -1], "float64") - tf.reduce_sum(wide, 1)
        share = tf.reduce_max(tf.math.divide_no_nan(tf.abs(lost), tf.reduce_sum(tf.abs(wide), 1)))
        noise = self.noise(total, 2 * share * tf.sign(self.nudge))
        return tf.cast(tf.cast(total, noise.dtype) * (1 + noise), total.dtype)


def _is_long_total(kind: str, operands: ops.Tensors, result: tf.Tensor) -> bool:
    if kind not in ("Sum", "Mean") or (axes := tf.get_static_value(operands[1])) is None:
        return False
    sizes = [operands[0].shape[int(axis)] for axis in np.ravel(axes)]
    return result.dtype != tf.float64 and math.prod(size or _LONG for size in sizes) >= _LONG


def _holds_data(x: tf.Tensor) -> bool:
    """Scalars and vectors of a known size are sizes and per-channel constants."""
    if not x.dtype.is_floating or x.shape.rank is None:
        return False
    return bool(x.shape.rank >= 2 or not x.shape.is_fully_defined())
