"""Replace a layer's `call`, or any other attribute, for the length of a block."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

_ABSENT = object()


@contextlib.contextmanager
def standing_in(changes: Iterable[tuple[Any, Mapping[str, Any]]]) -> Iterator[None]:
    """Give each object the attributes that it is paired with, and its own back on leaving.

    They go straight into the object's `__dict__`, so Keras neither tracks nor refuses them.
    """
    replaced = []
    try:
        for target, attributes in list(changes):
            for name, value in attributes.items():
                replaced.append((vars(target), name, vars(target).get(name, _ABSENT)))
                vars(target)[name] = value
        yield
    finally:
        for namespace, name, old in reversed(replaced):
            if old is _ABSENT:
                del namespace[name]
            else:
                namespace[name] = old
