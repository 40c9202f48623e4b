"""Load a user's model file, or say what is wrong with it."""

import contextlib
import importlib
import json
import shutil
import sys
import tempfile
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import h5py
import keras

from keras_bn import InputError
from keras_bn.graph import building

from ..errors import gist

_SAVE_WHOLE = "Save the whole model with model.save('model.keras')."
_FROM_KERAS_2 = "Build the model in Keras 3, call load_weights on this file, and save it as .keras."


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


def load_model(path: Path, *, safe_mode: bool = True) -> keras.Model:
    """A `.keras` or `.h5` model, told apart by content: Keras 2 wrote HDF5 under both names."""
    suffix, version, config = _describe(path)
    old = not version.startswith("3")
    items = list(_dicts(config))
    if old and any(v == "hard_sigmoid" for item in items for k, v in item.items() if k != "name"):
        raise InputError(
            f"{path} is from Keras {version} and uses hard_sigmoid, which was 0.2 x + 0.5 there "
            "and is x / 6 + 0.5 in Keras 3, so it would load with other numbers. Build the model "
            "in Keras 3 with the old formula as its activation, and call load_weights on this file."
        )
    try:
        with _named(path, suffix) as named, building(len(items)):
            model = keras.saving.load_model(named, compile=False, safe_mode=safe_mode)
    except Exception as error:
        raise InputError(f"{path} {_diagnosis(error, items, version, safe_mode)}") from error
    if not isinstance(model, keras.Model):
        raise InputError(f"{path} holds a {type(model).__name__}, not a model. {_SAVE_WHOLE}")
    return model


def _describe(path: Path) -> tuple[str, str, Any]:
    """The suffix that suits the content, the version of Keras that wrote it, and the config."""
    if (path / "saved_model.pb").exists() or path.name == "saved_model.pb":
        raise InputError(
            f"{path} is a SavedModel, which has no Keras layers left to fold. "
            "Pass the .keras or .h5 file that it was made from."
        )
    if not path.is_file():
        problem = "is a folder" if path.is_dir() else "does not exist"
        raise InputError(f"{path} {problem}. Pass a .keras or .h5 file.")
    try:
        with path.open("rb") as stream:
            start = stream.read(4)
        if start.startswith(b"PK"):
            with zipfile.ZipFile(path) as archive:
                metadata, config = (
                    json.loads(archive.read(f"{n}.json")) for n in ("metadata", "config")
                )
            return ".keras", str(metadata["keras_version"]), config
        if start == b"\x89HDF":
            with h5py.File(path) as file:
                config, version = (file.attrs.get(k) for k in ("model_config", "keras_version"))
            if config is None:
                raise InputError(f"{path} holds weights alone, without the layers. {_SAVE_WHOLE}")
            return (
                ".h5",
                version.decode() if isinstance(version, bytes) else str(version),
                json.loads(config),
            )
    except PermissionError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except (OSError, zipfile.BadZipFile, json.JSONDecodeError) as error:
        raise InputError(f"{path} is truncated or damaged. Copy or save it again.") from error
    except KeyError:
        pass
    raise InputError(f"{path} is not a Keras model file. {_SAVE_WHOLE}")


@contextlib.contextmanager
def _named(path: Path, suffix: str) -> Iterator[Path]:
    """Keras picks its reader by the file's name."""
    if path.suffix == suffix:
        yield path
        return
    with tempfile.TemporaryDirectory() as folder:
        yield Path(shutil.copy(path, Path(folder) / f"model{suffix}"))


def _dicts(config: Any) -> Iterator[dict[str, Any]]:
    stack = [config]
    while stack:
        item = stack.pop()
        if isinstance(item, dict):
            yield item
        if isinstance(item, dict | list):
            stack += item.values() if isinstance(item, dict) else item


def _diagnosis(error: Exception, items: list[dict[str, Any]], version: str, safe_mode: bool) -> str:
    chain, cause = [], error
    while cause is not None and cause not in chain:
        chain.append(cause)
        cause = cause.__cause__ or cause.__context__  # type: ignore[assignment]
    text = " ".join(map(str, chain))
    if safe_mode and "safe_mode" in text:
        return (
            "holds a Python lambda, and loading it runs that code. "
            "If you trust the file, pass --unsafe."
        )
    if any(isinstance(link, zipfile.BadZipFile) for link in chain):
        return "is truncated or damaged. Copy or save it again."
    if any(words in text for words in ("Could not locate", "Unknown layer", "Could not interpret")):
        names = [item.get(key) for item in items for key in ("class_name", "config", "activation")]
        reason = gist(chain[-1])
        unknown = [name for name in names if isinstance(name, str) and f"'{name}'" in reason]
        if not unknown or unknown[0] not in (
            "TFOpLambda",
            "SlicingOpLambda",
            "Functional",
            "Sequential",
        ):
            return (
                f"uses {repr(unknown[0]) if unknown else 'an object'}, which Keras does not know. "
                "Name the module that defines it: --import MODULE."
            )
    if not version.startswith("3"):
        return f"is from Keras {version} and does not load: {gist(chain[-1])}\n{_FROM_KERAS_2}"
    return f"does not load: {gist(chain[-1])}\nCheck that keras.saving.load_model reads it."
