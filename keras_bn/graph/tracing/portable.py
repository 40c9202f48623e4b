"""Tracing on any backend: `call` runs on Keras's symbolic tensors, so it may use `keras.ops`."""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import keras
from keras import ops, tree

from ..ir import Obstacle, Shape
from ..stand_ins import standing_in
from .tracer import ACTIVE, Tracer, Unreadable

_SYMBOLIC_CALL = keras.Operation.symbolic_call


def _branch(*_: object) -> NoReturn:
    raise Unreadable(Obstacle.BRANCH)


class _FreeSize:
    """The size of a free axis. None would pass a test or a slice as if it were a number."""

    __bool__ = __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __mod__ = _branch


class _Traced(keras.KerasTensor):
    __bool__ = _branch

    @property
    def shape(self) -> tuple[int | _FreeSize, ...]:
        return tuple(_FreeSize() if size is None else size for size in super().shape)


class PortableTracer(Tracer):
    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        changes = [
            (keras.Operation, {"symbolic_call": _operation_call}),
            (self.block, {"symbolic_call": self.block.call}),
        ]
        with standing_in(changes):
            yield

    def placeholder(self, shape: Shape, dtype: str) -> keras.KerasTensor:
        return _Traced(shape, dtype, name="traced")

    def derive(self, leaf: Any) -> Any:
        if isinstance(leaf, keras.KerasTensor) or _is_unrecordable(leaf):
            raise Unreadable(Obstacle.OPAQUE)
        constant = isinstance(leaf, keras.Variable) or ops.is_tensor(leaf)
        return ops.convert_to_numpy(leaf) if constant else leaf


def _operation_call(operation: keras.Operation, /, *args: Any, **kwargs: Any) -> Any:
    tracer = ACTIVE.get()
    if tracer is None:
        return _SYMBOLIC_CALL(operation, *args, **kwargs)
    settings = [value for name, value in vars(operation).items() if not name.startswith("_")]
    if any(map(_is_unrecordable, tree.flatten(settings))):
        raise Unreadable(Obstacle.OPAQUE)
    return tracer.call(operation, args, kwargs)


def _is_unrecordable(leaf: object) -> bool:
    """A free size, a function such as a loop's body, or a tensor outside the arguments."""
    if isinstance(leaf, slice):
        return any(map(_is_unrecordable, (leaf.start, leaf.stop, leaf.step)))
    return isinstance(leaf, _FreeSize | _Traced) or callable(leaf)
