"""Independent copies of layers."""

from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from ..layer import BatchNorm
from .structure import is_standard, walk

# Calls a new layer, which builds it, and returns the outputs.
Call = Callable[[keras.Layer], Any]


def to_numpy(tensor: Any) -> np.ndarray[Any, Any]:
    """A tensor or variable of any backend as float64."""
    return np.asarray(ops.convert_to_numpy(tensor), np.float64)


def live_config(layer: keras.Layer) -> dict[str, Any]:
    """The layer's config, with functions left as they are: they may not be registered."""
    config: dict[str, Any] = layer.get_config()
    for key in config:
        if key.endswith(("activation", "initializer", "regularizer", "constraint")):
            value = getattr(layer, key, None)
            if callable(value) and not isinstance(value, keras.Layer) and is_standard(layer):
                config[key] = value
    return config


def known_classes(layer: keras.Layer) -> Any:
    """A scope in which Keras can find the custom layers inside `layer`, registered or not."""
    # BatchNorm is registered, and has the `__name__` of Keras's layer.
    classes = {type(part) for _, part in walk(layer) if not is_standard(part)} - {BatchNorm}
    return keras.saving.custom_object_scope({kind.__name__: kind for kind in classes})


def from_config(layer: keras.Layer, /, **changes: Any) -> keras.Layer:
    """An unbuilt layer like `layer`."""
    with known_classes(layer):
        return type(layer).from_config(live_config(layer) | changes)


def duplicate(layer: keras.Layer, call: Call, name: str) -> tuple[keras.Layer, Any] | None:
    """A copy of `layer` and the outputs of `call(copy)`; None if no true copy can be made."""
    parts = [part for _, part in walk(layer)]
    # A Lambda's config drops its globals, and a vocabulary is in neither config nor weights.
    if any(isinstance(p, keras.layers.Lambda) or hasattr(p, "save_assets") for p in parts):
        return None
    try:
        copy = from_config(layer, **({} if name == layer.name else {"name": name}))
        outputs = call(copy)
        for old, new in zip(layer.variables, copy.variables, strict=True):
            # A copy, because JAX would share the array, and training one model frees it.
            new.assign(ops.copy(old.value))
        copies = [part for _, part in walk(copy)]
        pairs = list(zip(parts, copies, strict=True))
    except Exception:
        # The user's `get_config` and `__init__` may raise anything.
        return None
    if not all(map(is_standard, parts)) and not all(_same_settings(*pair) for pair in pairs):
        return None
    for old, new in pairs:
        new.trainable = old.trainable
        if isinstance(new, keras.layers.Normalization):
            new.finalize_state()
    for old, new in zip(layer.weights, copy.weights, strict=True):
        new.trainable = old.trainable
    return copy, outputs


def _same_settings(old: keras.Layer, new: keras.Layer) -> bool:
    """Whether the config carried everything: a custom `get_config` may forget an argument."""
    if type(old) is not type(new) or old.dtype_policy.name != new.dtype_policy.name:
        return False
    inherited = vars(keras.Model(name="probe")).keys() | vars(keras.Layer(name="probe")).keys()
    return all(
        _same_value(value, vars(new).get(key))
        for key, value in vars(old).items()
        if key not in inherited and not key.startswith(("_self_", "_build_", "_parent_"))
    )


def _same_value(old: Any, new: Any) -> bool:
    if isinstance(old, dict):
        return isinstance(new, dict) and _same_value(list(old.values()), list(new.values()))
    if isinstance(old, list | tuple):
        alike = isinstance(new, list | tuple) and len(old) == len(new)
        return alike and all(map(_same_value, old, new))
    if isinstance(old, int | float | str | np.generic | np.ndarray | None):
        return bool(np.array_equal(old, new))  # type: ignore[arg-type]
    if hasattr(old, "__code__"):
        return bool(old.__code__ is getattr(new, "__code__", None))
    if ops.is_tensor(old):
        return ops.is_tensor(new) and bool(np.array_equal(to_numpy(old), to_numpy(new)))
    return type(old) is type(new)


def retype_batch_norm(layer: keras.Layer, new_type: Any, shape: Any, name: str) -> keras.Layer:
    """`layer`, a BN of either kind, as a built BN of `new_type` with the same state."""
    config = live_config(layer) | {"name": name}
    if new_type is not BatchNorm and layer.variable_dtype in ("float16", "bfloat16"):
        # Keras's layer keeps statistics in its variable dtype, where ours would overflow.
        config["dtype"] = f"mixed_{layer.variable_dtype}"
    copy = new_type.from_config(config)
    copy.build(shape)
    state = {weight.name: weight for weight in layer.weights}
    for weight in copy.weights:
        weight.assign(to_numpy(state[weight.name]))
    return copy
