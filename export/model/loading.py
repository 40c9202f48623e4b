"""Load a user's model file, or say what is wrong with it."""

import importlib
import sys
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import keras

from keras_bn import InputError
from keras_bn.graph import building

from ..errors import gist
from . import keras3
from .stored import DAMAGED, SAVE_WHOLE, Container, Stored, dicts

_UNKNOWN = ("Could not locate", "Could not interpret", "Unknown ", "Cannot deserialize object")


def import_modules(names: Iterable[str]) -> None:
    """Import modules, or .py files, from the current folder too, and register their layers."""
    for name in names:
        folder, stem = (
            (Path(name).parent, Path(name).stem) if name.endswith(".py") else (Path(), name)
        )
        sys.path.insert(0, str(folder.resolve()))
        try:
            module = importlib.import_module(stem)
        except Exception as error:
            raise InputError(f"--import {name} failed: {gist(error)}") from error
        for key, value in vars(module).items():
            if callable(value) and getattr(value, "__module__", "").startswith(module.__name__):
                keras.saving.get_custom_objects().setdefault(key, value)


def load_model(stored: Stored, *, safe_mode: bool) -> Any:
    """A model of the Keras that wrote the file: Keras 3, or tf-keras for Keras 2."""
    read = keras3.read
    if not stored.from_keras_3:
        from .keras2.reading import read
    try:
        with building(sum(1 for _ in dicts(stored.config))):
            model = read(stored, safe_mode=safe_mode)
    except InputError:
        raise
    except Exception as error:
        raise InputError(f"{stored.path} {_diagnosis(error, stored, safe_mode)}") from error
    if not hasattr(model, "predict"):
        raise InputError(f"{stored.path} holds a {type(model).__name__}, not a model. {SAVE_WHOLE}")
    return model


def _diagnosis(error: BaseException, stored: Stored, safe_mode: bool) -> str:
    chain = [error]
    while (cause := chain[-1].__cause__ or chain[-1].__context__) and cause not in chain:
        chain.append(cause)
    text, reason = " ".join(map(str, chain)), gist(chain[-1])
    if safe_mode and "safe_mode" in text:
        return (
            "holds a Python lambda, and loading it runs that code. "
            "If you trust the file, pass --unsafe."
        )
    if "marshal" in text:
        return (
            "holds a lambda as bytecode of another Python version. Load it with that version, and "
            "save it as a SavedModel or with the lambda replaced by a layer."
        )
    if any(isinstance(link, zipfile.BadZipFile) for link in chain):
        return DAMAGED
    if any(words in text for words in _UNKNOWN):
        keys = ("class_name", "config", "activation", "function")
        names = [item.get(key) for item in dicts(stored.config) for key in keys]
        quoted = (n for n in names if isinstance(n, str) and f"'{n}'" in reason.replace("`", "'"))
        if name := next(quoted, None):
            return (
                f"uses {name!r}, which Keras does not know. "
                "Name the module that defines it: --import MODULE."
            )
    if stored.container is Container.JSON:
        return f"does not load with the weights in {stored.weights.name}: {reason}"
    if stored.from_keras_3:
        return f"does not load: {reason}\nCheck that keras.saving.load_model reads it."
    return (
        f"is from Keras {stored.version} and does not load: {reason}\n"
        "Check that tf_keras.models.load_model reads it."
    )
