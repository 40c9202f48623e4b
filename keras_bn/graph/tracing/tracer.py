"""What tracing needs from a backend: tensors without data that stand for Values, and back."""

import abc
import contextlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any

import keras
from keras import tree

from ..ir import Obstacle, Shape, Value

# Takes an operation and its arguments, with Values for tensors, and returns its output Values.
Record = Callable[..., Any]

# Set while the user's code runs, in that thread alone.
ACTIVE: ContextVar["Tracer | None"] = ContextVar("tracer", default=None)


class Unreadable(BaseException):
    """No graph says what this `call` does.

    It passes through the user's code and Keras's, which must neither catch nor reword it.
    """

    def __init__(self, obstacle: Obstacle) -> None:
        super().__init__(obstacle)
        self.obstacle = obstacle


class Tracer(abc.ABC):
    """One run of the `call` of `block`."""

    def __init__(self, block: keras.Layer, record: Record) -> None:
        self.block, self.record = block, record
        self.entered = False
        # Holding each tensor keeps its id from being used again.
        self.known: dict[int, tuple[Any, Any]] = {}
        # By the id of each masked tensor, and by its own, the mask that it was given.
        self.masks: dict[int, Any] = {}

    @abc.abstractmethod
    def running(self) -> AbstractContextManager[None]:
        """The scope in which the user's code runs."""

    @abc.abstractmethod
    def placeholder(self, shape: Shape, dtype: str) -> Any:
        """A tensor without data."""

    @abc.abstractmethod
    def derive(self, leaf: Any) -> Any:
        """The Value or constant for an argument or result that is not yet known."""

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """A scope in which layers and tensors behave as usual."""
        token = ACTIVE.set(None)
        try:
            yield
        finally:
            ACTIVE.reset(token)

    def tensor(self, leaf: Any) -> Any:
        """What the user's code gets for a Value."""
        if not isinstance(leaf, Value):
            return leaf
        # The first axis is always free: a Sequential model runs on batches it was not built on.
        shape = (None, *leaf.shape[1:]) if leaf.shape else ()
        tensor = self.placeholder(shape, leaf.dtype)
        self.known[id(tensor)] = tensor, leaf
        if leaf.masked:
            # A mask has no Value. This one shows whether the code reads it.
            mask = tensor._keras_mask = self.placeholder(shape[:-1], "bool")
            self.masks[id(tensor)] = self.masks[id(mask)] = mask
        return tensor

    def value(self, leaf: Any) -> Any:
        """The Value or constant for what the user's code passes or returns."""
        # This holds for a tensor whose mask the code has set, and for a mask itself.
        if getattr(leaf, "_keras_mask", None) is not self.masks.get(id(leaf)):
            raise Unreadable(Obstacle.MASK)
        return self.known[id(leaf)][1] if id(leaf) in self.known else self.derive(leaf)

    def values(self, structure: Any) -> Any:
        with self.paused():
            return tree.map_structure(self.value, structure)

    def call(self, operation: keras.Operation, args: Any, kwargs: dict[str, Any]) -> Any:
        """Record a call that the user's code makes, and return tensors for its outputs."""
        args, kwargs = self.values((args, kwargs))
        with self.paused():
            outputs = self.record(operation, *args, **kwargs)
        return tree.map_structure(self.tensor, outputs)
