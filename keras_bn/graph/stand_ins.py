"""Replace a layer's `call`, or any other attribute, for the length of a block."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping

_ABSENT = object()


@contextlib.contextmanager
def standing_in(changes: Iterable[tuple[object, Mapping[str, object]]]) -> Iterator[None]:
    """Give each object or class the attributes that it is paired with, and its own back after.

    They go straight into an object's `__dict__`, so Keras neither tracks nor refuses them.
    """
    with contextlib.ExitStack() as undo:
        for target, attributes in list(changes):
            for name, value in attributes.items():
                undo.callback(_put, target, name, vars(target).get(name, _ABSENT))
                _put(target, name, value)
        yield


def _put(target: object, name: str, value: object) -> None:
    if isinstance(target, type):
        if value is _ABSENT:
            delattr(target, name)
        else:
            setattr(target, name, value)
    elif value is _ABSENT:
        del vars(target)[name]
    else:
        vars(target)[name] = value
