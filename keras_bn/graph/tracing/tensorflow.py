"""Tracing on TensorFlow: `call` builds a graph, so it may use `tf.*` as well as `keras.ops`.

The ops between layers are recorded only when a layer or an output turns out to need them.
"""

import contextlib
import inspect
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from ..ir import Obstacle, Shape, Value
from ..stand_ins import standing_in
from .tensorflow_op import Description, TensorFlowOp, is_pure
from .tracer import ACTIVE, Record, Tracer, Unreadable
from .translations import as_keras_operation

_STATIC_SHAPE = tf.Tensor.shape.fget
_LIBRARIES = ("keras", "keras_bn", "tensorflow")


class _Sizes(tuple[Any, ...]):
    """A shape with a tensor for each free size, since None would pass a test unnoticed."""

    @property
    def rank(self) -> int:
        return len(self)

    ndims = rank

    def as_list(self) -> list[Any]:
        return list(self)

    def __getitem__(self, key: Any) -> Any:
        part = super().__getitem__(key)
        if not isinstance(key, slice):
            return part
        return _Sizes(part) if any(map(tf.is_tensor, part)) else tf.TensorShape(part)


def _shape(tensor: tf.Tensor) -> Any:
    """Stands in for `Tensor.shape` and `get_shape`. Only the user's code gets `_Sizes`."""
    shape, frame = _STATIC_SHAPE(tensor), inspect.currentframe()
    if ACTIVE.get() is None or shape.is_fully_defined() or not (frame and frame.f_back):
        return shape
    if frame.f_back.f_globals.get("__name__", "").split(".")[0] in _LIBRARIES:
        return shape
    return _Sizes(keras.ops.shape(tensor))


class TensorFlowTracer(Tracer):
    def __init__(self, block: keras.Layer, record: Record) -> None:
        super().__init__(block, record)
        self.graph = tf.__internal__.FuncGraph("block")

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        eagerly = tf.config.functions_run_eagerly()
        # So that a `@tf.function` inside adds its ops to this graph.
        tf.config.run_functions_eagerly(True)
        try:
            shapes = {"shape": property(_shape), "get_shape": _shape}
            with self.graph.as_default(), standing_in([(tf.Tensor, shapes)]):
                yield
        except tf.errors.OperatorNotAllowedInGraphError as error:
            raise Unreadable(Obstacle.BRANCH) from error
        finally:
            tf.config.run_functions_eagerly(eagerly)
        if any(op.type.startswith("Assign") for op in self.graph.get_operations()):
            raise Unreadable(Obstacle.OPAQUE)

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        if tf.compat.v1.get_default_graph() is not self.graph:
            # In the body of a `tf.cond` or a loop.
            raise Unreadable(Obstacle.BRANCH)
        with super().paused(), tf.init_scope():
            yield

    def placeholder(self, shape: Shape, dtype: str) -> tf.Tensor:
        return tf.compat.v1.placeholder(dtype, shape)

    def derive(self, leaf: Any) -> Any:
        if isinstance(leaf, keras.Variable | tf.Variable):
            return tf.convert_to_tensor(leaf)
        if isinstance(leaf, tf.SparseTensor | tf.RaggedTensor):
            raise Unreadable(Obstacle.OPAQUE)
        if not tf.is_symbolic_tensor(leaf):
            return leaf
        if leaf.op.type == "IdentityN":  # It only marks a custom gradient.
            return self.value(leaf.op.inputs[leaf.value_index])
        for tensor, result in zip(leaf.op.outputs, self.results(leaf.op), strict=True):
            self.known[id(tensor)] = tensor, result
        return self.known[id(leaf)][1]

    def results(self, op: tf.Operation) -> list[Any]:
        """Values for the op's outputs, or constants if it does not depend on the inputs."""
        if op.type == "Const":
            return [tf.constant(tf.get_static_value(op.outputs[0]), op.outputs[0].dtype)]
        if op.type == "Placeholder":
            return [self.captured(op.outputs[0])]
        operands = list(map(self.value, op.inputs))
        if op.type == "ReadVariableOp":
            return [tf.raw_ops.ReadVariableOp(resource=operands[0], dtype=op.outputs[0].dtype)]
        if not is_pure(op):
            branches = op.type.endswith(("If", "Case", "While"))
            raise Unreadable(Obstacle.BRANCH if branches else Obstacle.OPAQUE)
        values = [operand for operand in operands if isinstance(operand, Value)]
        if not values:
            return Description.of(op, [None] * len(operands)).run(operands)
        if translation := as_keras_operation(op, operands):
            operation, args = translation
            return [self.record(operation, *args)]
        constants = [None if isinstance(operand, Value) else operand for operand in operands]
        return list(keras.tree.flatten(self.record(TensorFlowOp.like(op, constants), *values)))

    def captured(self, placeholder: tf.Tensor) -> tf.Tensor:
        """The constant or variable from outside that the placeholder stands for."""
        for outer, inner in self.graph.captures:
            if inner is placeholder and not tf.is_symbolic_tensor(outer):
                return outer
        raise Unreadable(Obstacle.OPAQUE)
