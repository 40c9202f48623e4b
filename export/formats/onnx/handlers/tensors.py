"""Write ONNX nodes into tf2onnx's graph as ordinary expressions."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import helper
from tf2onnx import utils

# tf2onnx's `Graph` and `Node`, which have no types.
Graph: TypeAlias = Any
Node: TypeAlias = Any
Shape: TypeAlias = tuple[int | None, ...]
Operand: TypeAlias = "Tensor | np.ndarray | np.generic | Sequence[int] | float"
# A builder gets a `Call` and its inputs, and returns its outputs, or None to leave it to tf2onnx.
Builder: TypeAlias = Callable[..., "Tensor | Sequence[Tensor] | None"]

END = np.iinfo("int64").max


class Unsupported(Exception):
    """This use of an op has no right form in ONNX. The message says why."""


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value in the graph. Operators make nodes; `/` on integers rounds towards zero."""

    graph: Graph
    name: str

    @property
    def dtype(self) -> np.dtype:
        return helper.tensor_dtype_to_np_dtype(self.graph.get_dtype(self.name))

    @property
    def is_float(self) -> bool:
        return self.dtype.kind == "f"

    @property
    def shape(self) -> Shape:
        """None stands for a free axis."""
        sizes = self.graph.get_shape(self.name)
        if sizes is None:
            raise Unsupported("its input has an unknown number of axes")
        return tuple(None if size < 0 else size for size in sizes)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def value(self) -> np.ndarray | None:
        """Its content, if it is a constant."""
        source = self._source()
        return source.get_tensor_value(as_list=False) if source.is_const() else None

    def fixed(self, what: str) -> Any:
        """Its content as Python numbers, where ONNX needs a constant."""
        if self.value is None:
            raise Unsupported(f"its {what} must be a constant")
        return self.value.tolist()

    def _source(self) -> Node:
        node = self.graph.get_node_by_output(self.name)
        while node.type == "Identity":
            node = node.inputs[0]
        return node

    def inputs_of(self, kind: str) -> "list[Tensor]":
        """The inputs of the node that made it, if that is a `kind`; else none."""
        source = self._source()
        return [Tensor(self.graph, name) for name in source.input] if source.type == kind else []

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> "Tensor":
        """A constant in the same graph, and by default in the same dtype."""
        array = np.asarray(value, dtype or self.dtype)
        return Tensor(self.graph, self.graph.make_const(utils.make_name("const"), array).output[0])

    def cast(self, dtype: DTypeLike) -> "Tensor":
        if self.dtype == dtype:
            return self
        if self.value is not None and np.dtype(dtype) != object:
            return self.constant(self.value.astype(dtype), dtype)
        return op("Cast", self, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def size(self, axis: int) -> "Tensor":
        """The length of an axis, as an int64 scalar."""
        if (known := self.shape[axis]) is not None:
            return self.constant(known, "int64")
        return op("Shape", self).at(axis)

    def at(self, index: "Tensor | int | list[int]", axis: int = 0) -> "Tensor":
        if isinstance(index, Tensor):
            return op("Gather", self, index, axis=axis)
        if self.value is not None:
            return self.constant(self.value.take(index, axis))
        return op("Gather", self, np.asarray(index, "int64"), axis=axis)

    def part(self, start: "Tensor | int", end: "Tensor | int", axis: int) -> "Tensor":
        return op("Slice", self, vector(self, start), vector(self, end), [axis])

    def reversed(self, *axes: int) -> "Tensor":
        count = len(axes)
        return op("Slice", self, [-1] * count, [-END] * count, axes, [-1] * count)

    def expanded(self, *axes: int) -> "Tensor":
        return op("Unsqueeze", self, axes)

    def reshaped(self, *sizes: "Tensor | int") -> "Tensor":
        """Each of `sizes` is one size or a vector of them."""
        return op("Reshape", self, vector(self, *sizes), allowzero=1)

    def transposed(self, *axes: int) -> "Tensor":
        return op("Transpose", self, perm=axes)

    def summed(self, axis: int = -1, *, keepdims: bool = False) -> "Tensor":
        return op("ReduceSum", self, [axis], keepdims=int(keepdims))

    def clipped(self, low: Operand, high: Operand) -> "Tensor":
        return op("Min", op("Max", self, low), high)

    def polynomial(self, *factors: float) -> "Tensor":
        """With the factor of the highest power first."""
        result = self.constant(factors[0])
        for factor in factors[1:]:
            result = result * self + factor
        return result

    def equals(self, other: Operand) -> "Tensor":
        return op("Equal", self, other)

    def __add__(self, other: Operand) -> "Tensor":
        return op("Add", self, other)

    def __sub__(self, other: Operand) -> "Tensor":
        return op("Sub", self, other)

    def __rsub__(self, other: float) -> "Tensor":
        return op("Sub", other, self)

    def __mul__(self, other: Operand) -> "Tensor":
        return op("Mul", self, other)

    def __truediv__(self, other: Operand) -> "Tensor":
        return op("Div", self, other)

    def __mod__(self, other: Operand) -> "Tensor":
        return op("Mod", self, other)

    def __neg__(self) -> "Tensor":
        return op("Neg", self)

    def __abs__(self) -> "Tensor":
        return op("Abs", self)

    def __lt__(self, other: Operand) -> "Tensor":
        return op("Less", self, other)

    def __le__(self, other: Operand) -> "Tensor":
        return op("LessOrEqual", self, other)

    def __gt__(self, other: Operand) -> "Tensor":
        return op("Greater", self, other)

    def __ge__(self, other: Operand) -> "Tensor":
        return op("GreaterOrEqual", self, other)

    def __and__(self, other: Operand) -> "Tensor":
        return op("And" if self.dtype == bool else "BitwiseAnd", self, other)

    def __or__(self, other: Operand) -> "Tensor":
        return op("Or" if self.dtype == bool else "BitwiseOr", self, other)

    def __xor__(self, other: Operand) -> "Tensor":
        return op("Xor" if self.dtype == bool else "BitwiseXor", self, other)

    def __invert__(self) -> "Tensor":
        return op("Not", self)

    def __lshift__(self, other: Operand) -> "Tensor":
        return op("BitShift", self, other, direction="LEFT")

    def __rshift__(self, other: Operand) -> "Tensor":
        return op("BitShift", self, other, direction="RIGHT")


@dataclass(frozen=True)
class Call:
    """The TensorFlow node that is being replaced."""

    graph: Graph
    node: Node

    @property
    def kind(self) -> str:
        return str(self.node.type)

    def output(self, index: int = 0) -> Tensor:
        """An output as TensorFlow has it, for its dtype and shape."""
        return Tensor(self.graph, self.node.output[index])

    def attribute(self, name: str, default: Any = None) -> Any:
        value = self.node.get_attr_value(name, default)
        return value.decode() if isinstance(value, bytes) else value


def op_outputs(kind: str, count: int, *inputs: Operand, **attributes: Any) -> list[Tensor]:
    """Add a node. A Python number gets the dtype of the data, and a list of them is int64."""
    # The first tensor, unless that is a condition.
    data = min((x for x in inputs if isinstance(x, Tensor)), key=lambda x: x.dtype == bool)

    def tensor(x: Operand) -> Tensor:
        if isinstance(x, Tensor):
            return x
        if isinstance(x, np.ndarray | np.generic):
            return data.constant(x, x.dtype)
        return data.constant(x, "int64" if isinstance(x, Sequence) else None)

    names = [tensor(x).name for x in inputs]
    node = data.graph.make_node(kind, names, attr=attributes, output_count=count)
    return [Tensor(data.graph, name) for name in node.output]


def op(kind: str, *inputs: Operand, **attributes: Any) -> Tensor:
    return op_outputs(kind, 1, *inputs, **attributes)[0]


def where(condition: Tensor, yes: Operand, no: Operand) -> Tensor:
    return op("Where", condition, yes, no)


def arange(stop: Tensor) -> Tensor:
    return op("Range", 0, stop, 1)


def vector(neighbour: Tensor, *parts: Tensor | int) -> Tensor:
    """Scalars and vectors, joined into one int64 vector in the graph of `neighbour`."""
    values = [part.value if isinstance(part, Tensor) else part for part in parts]
    known = [value for value in values if value is not None]
    if len(known) == len(parts):
        return neighbour.constant(np.hstack(known), "int64")
    pieces = [
        op("Reshape", part.cast("int64"), [-1]) if isinstance(part, Tensor) else [part]
        for part in parts
    ]
    return op("Concat", *pieces, axis=0)
