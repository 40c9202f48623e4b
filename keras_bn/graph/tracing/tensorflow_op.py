"""A layer for one TensorFlow op that a custom `call` used and `keras.ops` does not match."""

import functools
import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Any

import keras
import tensorflow as tf
from google.protobuf import json_format

from ..ir import SingleOp

# A setting such as "SAME" or "ab,bc->ac". Paths, addresses and callback tokens do not match.
_PLAIN_WORD = re.compile(rb"[A-Za-z0-9,.>-]*")
# A float constant of more elements than this is a weight. Smaller ones are in the config.
_LARGEST_LITERAL = 64


def is_pure(op: tf.Operation) -> bool:
    """Whether the op only computes numbers from numbers: it can reach no file, state or code."""
    if op.op_def.is_stateful or not op.inputs:
        return False
    if not all(x.dtype.is_numeric or x.dtype.is_bool for x in (*op.inputs, *op.outputs)):
        return False
    return all(
        not (value.HasField("func") or value.list.func or value.list.s)
        and _PLAIN_WORD.fullmatch(value.s)
        for name, value in op.node_def.attr.items()
        if not name.startswith("_")
    )


@dataclass(frozen=True)
class Description:
    """An op as JSON data.

    Attributes:
        node: Its type and attributes, as in a `NodeDef`.
        operands: For each input None if the caller passes it, else a constant's `dtype`, `shape`
            and, unless it is a weight, `value`.
        results: The `shape` and `dtype` of each output.
    """

    node: dict[str, Any]
    operands: list[dict[str, Any] | None]
    results: list[dict[str, Any]]

    @staticmethod
    def of(op: tf.Operation, constants: Sequence[tf.Tensor | None]) -> "Description":
        attributes = {k: v for k, v in op.node_def.attr.items() if not k.startswith("_")}
        node = json_format.MessageToDict(tf.compat.v1.NodeDef(op=op.type, attr=attributes))
        operands = [None if x is None else _operand(x) for x in constants]
        return Description(node, operands, list(map(_spec, op.outputs)))

    def run(self, operands: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """The op's outputs, given all its inputs."""
        if not tf.executing_eagerly():
            return self._add_to_graph(*operands)
        specs = [tf.TensorSpec(None, x.dtype) for x in operands]
        return list(self._function.get_concrete_function(*specs)(*operands))

    @functools.cached_property
    def _function(self) -> Any:
        return tf.function(lambda *operands: self._add_to_graph(*operands), autograph=False)

    def _add_to_graph(self, *operands: tf.Tensor) -> list[tf.Tensor]:
        node = json_format.ParseDict(self.node, tf.compat.v1.NodeDef())
        graph = tf.compat.v1.get_default_graph()
        op = graph.create_op(node.op, list(operands), attrs=dict(node.attr))
        # The description may come from anyone's file.
        if not is_pure(op):
            raise ValueError(f"The op {node.op} does more than compute, so it is not run.")
        for output, spec in zip(op.outputs, self.results, strict=True):
            output.set_shape(spec["shape"])
        return list(op.outputs)


@keras.saving.register_keras_serializable(package="keras_bn")
class TensorFlowOp(SingleOp):
    """Runs one op for which `is_pure` holds.

    Args:
        description: The fields of the op's `Description`.
        initial: The values of the operands that are weights; zeros by default.
        **kwargs: The arguments of every layer, such as `name`.
    """

    def __init__(
        self, description: dict[str, Any], initial: Sequence[tf.Tensor] = (), **kwargs: Any
    ) -> None:
        super().__init__(autocast=False, **kwargs)
        self.description = Description(**description)
        self.reads_only_shapes = self.description.node["op"] in ("Shape", "Size")
        specs = [spec for spec in self.description.operands if spec and "value" not in spec]
        for index, spec in enumerate(specs):
            start = keras.initializers.Constant(initial[index] if initial else 0)
            self.add_weight(
                name=f"operand_{index}", initializer=start, trainable=False, autocast=False, **spec
            )
        self.built = True

    @classmethod
    def like(cls, op: tf.Operation, constants: Sequence[tf.Tensor | None]) -> "TensorFlowOp":
        """The layer for `op`, given the value of each input that is constant."""
        weights = [x for x in constants if x is not None and _is_weight(x)]
        name = f"tf_{op.type.lower()}_{keras.backend.get_uid(op.type)}"
        return cls(asdict(Description.of(op, constants)), weights, name=name)

    def call(self, *inputs: tf.Tensor) -> Any:
        given, weights = iter(inputs), iter(self.weights)
        operands = []
        for operand in self.description.operands:
            if operand is None:
                operands.append(next(given))
            elif "value" in operand:
                operands.append(tf.constant(**operand))
            else:
                operands.append(tf.convert_to_tensor(next(weights)))
        return _single_or_list(self.description.run(operands))

    def compute_output_spec(self, *inputs: keras.KerasTensor) -> Any:
        return _single_or_list([keras.KerasTensor(**spec) for spec in self.description.results])

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "description": asdict(self.description)}


def _spec(tensor: tf.Tensor) -> dict[str, Any]:
    return {"shape": tensor.shape.as_list(), "dtype": tensor.dtype.name}


def _is_weight(constant: tf.Tensor) -> bool:
    return bool(constant.dtype.is_floating and constant.shape.num_elements() > _LARGEST_LITERAL)


def _operand(constant: tf.Tensor) -> dict[str, Any]:
    if _is_weight(constant):
        return _spec(constant)
    return _spec(constant) | {"value": constant.numpy().ravel().tolist()}


def _single_or_list(outputs: list[Any]) -> Any:
    return outputs[0] if len(outputs) == 1 else outputs
