"""Read a file that Keras 3 wrote, and see that the model is the one that the file describes."""

import copy
from collections.abc import Iterator
from typing import Any

import keras
from keras import tree

from keras_bn import InputError
from keras_bn.graph import walk

from .stored import Config, Container, Stored, as_keras_names_it, dicts


def read(stored: Stored, *, safe_mode: bool) -> keras.Layer:
    with as_keras_names_it(stored.weights) as weights:
        if stored.container is Container.ARCHIVE:
            model = keras.saving.load_model(weights, compile=False, safe_mode=safe_mode)
        else:
            model = _from_config(stored.config, safe_mode)
            model.load_weights(weights)
    for _, layer in walk(model):
        # It computes with a copy of its weights, which an .h5 file leaves stale in nested models.
        if isinstance(layer, keras.layers.Normalization):
            layer.finalize_state()
    _require_agreement(stored, model)
    return model


def _from_config(config: Config, safe_mode: bool) -> keras.Model:
    """Keras's own .h5 reader knows no arithmetic, and drops an `axis` that is None or several.

    So each entry is given its module, which sends it through the reader of .keras files.
    """
    config = copy.deepcopy(config)
    config.pop("compile_config", None)
    entries = [config, *(entry for item in dicts(config) for entry in _layer_entries(item))]
    operations = {kind.__name__: kind.__module__ for kind in _operation_types(keras.Operation)}
    for entry in entries:
        name, settings = entry["class_name"], entry["config"]
        # `Add` is both a layer and an operation. Only layers have a dtype policy and `trainable`.
        if name in operations and "trainable" not in settings:
            entry.setdefault("module", operations[name])
        elif name in ("Functional", "Sequential"):
            entry.setdefault("module", _MODEL_MODULES[name])
        else:
            entry.setdefault("module", "keras.layers" if hasattr(keras.layers, name) else None)
        if shape := settings.get("build_input_shape"):
            entry.setdefault("build_config", {"input_shape": shape})
    flags = copy.deepcopy(config)
    model = keras.saving.deserialize_keras_object(config, safe_mode=safe_mode)
    # An .h5 file lists a nested model's trainable weights first, so frozen layers must be known.
    for settings, layer in _described(flags["config"], model):
        layer.trainable = settings.get("trainable", True)
    return model


_MODEL_MODULES = {"Functional": "keras.src.models.functional", "Sequential": "keras"}


def _operation_types(base: Any) -> Iterator[type]:
    """The classes behind the functions of `keras.ops`."""
    for kind in base.__subclasses__():
        if kind.__module__.startswith("keras.") and not issubclass(kind, keras.Layer):
            yield kind
            yield from _operation_types(kind)


def _layer_entries(settings: Config) -> list[Config]:
    """The entries of the layers and operations in a model's settings."""
    entries = settings.get("layers")
    if not isinstance(entries, list):
        return []
    return [entry for entry in entries if isinstance(entry, dict) and "class_name" in entry]


def _described(settings: Config, layer: keras.Layer) -> Iterator[tuple[Config, keras.Layer]]:
    """The layer and each one inside it, outermost first, with the file's settings for it."""
    yield settings, layer
    inside = {part.name: part for part in getattr(layer, "layers", ()) if hasattr(part, "name")}
    for entry in _layer_entries(settings):
        if (part := inside.get(entry["config"].get("name"))) is not None:
            yield from _described(entry["config"], part)
    if isinstance(layer, keras.layers.Wrapper) and "layer" in settings:
        yield from _described(settings["layer"]["config"], layer.layer)


def _require_agreement(stored: Stored, model: keras.Layer) -> None:
    """Files are checked against the loaded model, so a setting lost here would go unseen."""
    for settings, layer in _described(stored.config["config"], model):
        if _layer_entries(settings):
            continue
        for key, loaded in layer.get_config().items():
            saved = settings.get(key)
            comparable = key in settings and key not in ("name", "trainable", "dtype", "seed")
            if comparable and _differ(saved, loaded) and (saved is not None or key == "axis"):
                raise InputError(
                    f"{stored.path} gives layer {layer.name!r} {key}={saved!r:.60}, but it loads "
                    f"with {loaded!r:.60}. Its `get_config` must return what `__init__` took."
                )


def _differ(saved: Any, loaded: Any) -> bool:
    """Whether two plain values differ. Lists and tuples are alike, and objects are not compared."""
    leaves = tree.flatten([saved, loaded])
    plain = all(isinstance(leaf, int | float | str | None) for leaf in leaves)
    if not plain or any(dicts([saved, loaded])):
        return False
    pairs = [[None if leaf != leaf else leaf for leaf in tree.flatten(x)] for x in (saved, loaded)]
    return pairs[0] != pairs[1]
