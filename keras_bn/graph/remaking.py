"""New stock layers from the configs of old ones, with other settings or weights."""

import functools
import inspect
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import keras
from keras import ops

from ..layer import BatchNorm
from .ir import Group, Node
from .stand_ins import standing_in
from .structure import is_standard, walk

# Every layer has these settings, and no config holds them.
_FLAGS = ("autocast", "supports_jit", "supports_masking")


def known_classes(layer: keras.Layer) -> AbstractContextManager[object]:
    """A scope in which Keras can find the custom layers inside `layer`, registered or not."""
    # BatchNorm is registered, and has the `__name__` of Keras's layer.
    classes = {type(part) for _, part in walk(layer) if not is_standard(part)} - {BatchNorm}
    scope: AbstractContextManager[object] = keras.saving.custom_object_scope(
        {kind.__name__: kind for kind in classes}
    )
    return scope


def edited(layer: keras.Layer, node: Node, name: str) -> keras.Layer:
    """A built layer like `layer`, with the settings and weights of the node's edit."""
    assert node.edit
    with known_classes(layer):
        new = type(layer).from_config(_live_config(layer) | node.edit.config | {"name": name})
    groups = list(node.edit.groups.values())
    initial = groups[0] if len(groups) == 1 else {}
    hooks = [
        (part, {"add_weight": functools.partial(_add_weight, part.add_weight, initial)})
        for _, part in walk(new)
    ]
    with standing_in(hooks):
        new.build_from_config(_build_config(layer, node))
    if not initial:
        new.set_weights([weight for group in groups for weight in group.values()])
    _keep_settings(layer, new)
    return new


def retyped(layer: keras.Layer, kind: type[keras.Layer], name: str) -> keras.Layer:
    """`layer`, a BN of either kind, as a BN of `kind` with the same settings and weights."""
    config = _live_config(layer) | {"name": name}
    if kind is not BatchNorm and layer.variable_dtype in ("float16", "bfloat16"):
        # Keras's layer keeps statistics in its variable dtype, where ours would overflow.
        config["dtype"] = f"mixed_{layer.variable_dtype}"
    new = kind.from_config(config)
    new.build_from_config(layer.get_build_config())
    for old, weight in zip(layer.weights, new.weights, strict=True):
        weight.assign(ops.convert_to_numpy(old))
        weight.trainable = old.trainable
    _keep_settings(layer, new)
    return new


def _live_config(layer: keras.Layer) -> dict[str, Any]:
    """The layer's config, with functions left as they are: they may not be registered."""
    config: dict[str, Any] = layer.get_config()
    for key in config:
        if key.endswith(("activation", "initializer", "regularizer", "constraint")):
            value = getattr(layer, key, None)
            if callable(value) and not isinstance(value, keras.Layer):
                config[key] = value
    return config


def _build_config(layer: keras.Layer, node: Node) -> dict[str, Any]:
    """What `layer` was built on. A window that lost its padding needs the new input's sizes."""
    if node.edit and "padding" in node.edit.config:
        return {"input_shape": node.inputs[0].shape}
    config: dict[str, Any] = layer.get_build_config()
    return config


def _add_weight(
    add_weight: Callable[..., keras.Variable], initial: Group, *args: Any, **options: Any
) -> keras.Variable:
    """Skip the random start: for a large kernel it takes time, and several times its memory."""
    weight = initial.get(options["name"])

    def initializer(shape: tuple[int, ...], dtype: str) -> Any:
        return ops.zeros(shape, dtype) if weight is None else ops.convert_to_tensor(weight, dtype)

    return add_weight(*args, **options | {"initializer": initializer})


def _keep_settings(source: keras.Layer, copy: keras.Layer) -> None:
    """Carry over what the configs leave out, such as `use_cudnn`."""
    for (_, old), (_, new) in zip(walk(source), walk(copy), strict=True):
        arguments = inspect.signature(type(old).__init__).parameters.keys()
        forgotten = (arguments & vars(old).keys()) - old.get_config().keys()
        for name in (*_FLAGS, *forgotten):
            if isinstance(value := getattr(old, name), int | float | str):
                setattr(new, name, value)
