"""Run the user's `call`, and refuse the trace if another run could go differently."""

import contextlib
import functools
import pickle
import random
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import tree

from ...layer import BN_TYPES
from ..copying import keras_attributes
from ..ir import Obstacle, Value
from ..stand_ins import standing_in
from ..structure import is_standard
from .tracer import ACTIVE, Record, Tracer, Unreadable

if keras.config.backend() == "tensorflow":
    from .tensorflow import TensorFlowTracer as BackendTracer
else:
    from .portable import PortableTracer as BackendTracer  # type: ignore[assignment]

# The stand-ins are set on classes, so two threads must not put them up at once.
_ONE_AT_A_TIME = threading.RLock()
_LAYER_CALL = keras.Layer.__call__


def trace(block: keras.Layer, args: Any, kwargs: dict[str, Any], record: Record) -> Any:
    """Call `block`, and `record` each call that it makes. Its outputs come back as Values.

    Args:
        block: A layer or model with a `call` of its own. It is not changed.
        args: The positional arguments, with Values for tensors.
        kwargs: The keyword arguments, likewise.
        record: Gets an operation and its arguments, and returns its outputs.

    Raises:
        Unreadable: If the recorded calls might not do what `call` does.
    """
    given = [leaf for leaf in tree.flatten((args, kwargs)) if isinstance(leaf, Value)]
    if block.supports_masking and any(value.masked for value in given):
        raise Unreadable(Obstacle.MASK)
    tracer = BackendTracer(block, record)
    try:
        with _ONE_AT_A_TIME, _unchanged(block), _watching(tracer):
            args, kwargs = tree.map_structure(tracer.tensor, (args, kwargs))
            outputs = tracer.values(block(*args, **kwargs))
    except Exception as error:
        # Without data, the user's code may raise anything.
        raise Unreadable(Obstacle.OPAQUE) from error
    leaves = tree.flatten(outputs)
    if not leaves or not all(isinstance(leaf, Value) for leaf in leaves):
        raise Unreadable(Obstacle.OPAQUE)
    return outputs


@contextlib.contextmanager
def _watching(tracer: Tracer) -> Iterator[None]:
    token = ACTIVE.set(tracer)
    try:
        guards = [(kind, {"call": _not_traced_through(kind.call)}) for kind in BN_TYPES]
        with standing_in([(keras.Layer, {"__call__": _layer_call}), *guards]), tracer.running():
            yield
    finally:
        ACTIVE.reset(token)


def _not_traced_through(call: Callable[..., Any]) -> Callable[..., Any]:
    """A BN that is run as in `self.bn.call(x)` would become arithmetic and leave the report."""

    @functools.wraps(call)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if ACTIVE.get():
            raise Unreadable(Obstacle.OPAQUE)
        return call(*args, **kwargs)

    return guarded


def _layer_call(layer: keras.Layer, /, *args: Any, **kwargs: Any) -> Any:
    tracer = ACTIVE.get()
    if tracer is None:
        return _LAYER_CALL(layer, *args, **kwargs)
    if layer is tracer.block and not tracer.entered:
        tracer.entered = True
        return _LAYER_CALL(layer, *args, **kwargs)
    if not is_standard(layer) and type(layer).__call__ is not _layer_call:
        # Its own `__call__` has run already, and would run again.
        raise Unreadable(Obstacle.OPAQUE)
    if any(isinstance(leaf, Value) for leaf in tree.flatten(tracer.values((args, kwargs)))):
        return tracer.call(layer, args, kwargs)
    return _LAYER_CALL(layer, *args, **kwargs)


@contextlib.contextmanager
def _unchanged(block: keras.Layer) -> Iterator[None]:
    """Undo what `call` does to its layer. Refuse if that, or chance, could steer a later call."""
    attributes = dict(vars(block))
    own = {name: attributes[name] for name in attributes.keys() - keras_attributes().keys()}
    scratch = {name: value.copy() for name, value in own.items() if isinstance(value, list | dict)}
    numbers = {name: value for name, value in own.items() if isinstance(value, int | float | str)}
    generators = _generator_states()
    try:
        vars(block).update(scratch)
        with keras.StatelessScope() as scope:
            yield
        counted = any(vars(block).get(name) != value for name, value in numbers.items())
    finally:
        vars(block).clear()
        vars(block).update(attributes)
    if scope.state_mapping:
        raise Unreadable(Obstacle.OPAQUE)
    if counted or _generator_states() != generators:
        raise Unreadable(Obstacle.BRANCH)


def _generator_states() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))
