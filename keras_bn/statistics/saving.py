"""Do something just before a model is saved, whoever saves it."""

import contextlib
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import keras

_SAVERS = ("save", "save_weights")
# Keras does not tell callbacks that `fit` was interrupted, so the block below may never end. The
# model therefore holds no action itself: it keeps none alive, and hands none to its copies.
_ACTIONS: weakref.WeakKeyDictionary[keras.Model, weakref.WeakMethod[Callable[[], None]]] = (
    weakref.WeakKeyDictionary()
)


@contextlib.contextmanager
def before_saving(model: keras.Model, method: Callable[[], None]) -> Iterator[None]:
    """In this block, `model.save` and `model.save_weights` call the bound `method` first."""
    action = _ACTIONS[model] = weakref.WeakMethod(method)
    vars(model).update({name: types.MethodType(_hook(name), model) for name in _SAVERS})
    try:
        yield
    finally:
        # An abandoned block ends when it is collected, which may be during a later one.
        if _ACTIONS.get(model) is action:
            del _ACTIONS[model]
            for name in _SAVERS:
                del vars(model)[name]


def _hook(name: str) -> Callable[..., Any]:
    def save(model: keras.Model, *args: Any, **kwargs: Any) -> Any:
        if model in _ACTIONS and (action := _ACTIONS[model]()):
            action()
        return getattr(type(model), name)(model, *args, **kwargs)

    return save
