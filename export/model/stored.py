"""What a model file holds, learnt without running anything in it."""

import contextlib
import enum
import json
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import h5py
from google.protobuf.message import DecodeError
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from keras_bn import InputError

Config: TypeAlias = dict[str, Any]

DAMAGED = "is truncated or damaged. Copy or save it again."
SAVE_WHOLE = "Save the whole model with model.save('model.keras')."
# A TensorFlow checkpoint is several files, of which one is the index.
_WEIGHT_SUFFIXES = (".h5", ".hdf5", ".index")


class Container(enum.Enum):
    ARCHIVE = "a .keras file, or the folder that `zipped=False` writes"
    HDF5 = "an .h5 file"
    SAVED_MODEL = "a SavedModel folder with Keras 2's description of the layers"
    JSON = "the result of `to_json`, with the weights in another file"


@dataclass(frozen=True)
class Stored:
    """`config` describes the layers, `weights` is where their values are, and `training` holds
    the arguments of `compile`."""

    container: Container
    path: Path
    weights: Path
    version: str
    config: Config
    training: Config | None = None

    @property
    def from_keras_3(self) -> bool:
        return self.version.startswith("3")


def describe(path: Path) -> Stored:
    """Tell the containers apart by content: Keras 2 wrote HDF5 under any name."""
    try:
        if path.name in ("saved_model.pb", "keras_metadata.pb") and path.is_file():
            return _saved_model(path.parent)
        if path.is_dir():
            return _folder(path)
        if path.is_file():
            return _file(path)
    except PermissionError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from error
    except (OSError, zipfile.BadZipFile, json.JSONDecodeError, DecodeError) as error:
        raise InputError(f"{path} {DAMAGED}") from error
    except KeyError as error:
        raise InputError(f"{path} is not a Keras model file. {SAVE_WHOLE}") from error
    raise InputError(f"{path} does not exist. Pass a .keras or .h5 file.")


def _file(path: Path) -> Stored:
    with path.open("rb") as stream:
        start = stream.read(4)
    if start.startswith(b"PK"):
        with zipfile.ZipFile(path) as archive:
            return _archive(path, archive.read("metadata.json"), archive.read("config.json"))
    if start == b"\x89HDF":
        with h5py.File(path) as file:
            config, version = (file.attrs.get(key) for key in ("model_config", "keras_version"))
            training = json.loads(file.attrs.get("training_config", "null"))
        if config is None:
            return _weights_alone(path)
        version = version.decode() if isinstance(version, bytes) else str(version)
        return Stored(Container.HDF5, path, path, version, json.loads(config), training)
    if path.suffix == ".index":
        return _weights_alone(path)
    if path.suffix.lower() == ".json" and _describes_model(json.loads(path.read_bytes())):
        return _layers_alone(path)
    raise InputError(f"{path} is not a Keras model file. {SAVE_WHOLE}")


def _folder(path: Path) -> Stored:
    if (path / "saved_model.pb").exists():
        return _saved_model(path)
    metadata, config = path / "metadata.json", path / "config.json"
    if metadata.exists() and config.exists():
        return _archive(path, metadata.read_bytes(), config.read_bytes())
    raise InputError(f"{path} is a folder that holds no saved model. Pass a .keras or .h5 file.")


def _archive(path: Path, metadata: bytes, config: bytes) -> Stored:
    version, model = str(json.loads(metadata)["keras_version"]), json.loads(config)
    return Stored(Container.ARCHIVE, path, path, version, model, model.get("compile_config"))


def _saved_model(path: Path) -> Stored:
    """Keras 2 describes each layer in a file of its own or, up to 2.4, inside the graph."""
    if (path / "keras_metadata.pb").exists():
        from tf_keras.protobuf.saved_metadata_pb2 import SavedMetadata

        nodes = SavedMetadata.FromString((path / "keras_metadata.pb").read_bytes()).nodes
    else:
        graphs = SavedModel.FromString((path / "saved_model.pb").read_bytes()).meta_graphs
        nodes = [node.user_object for graph in graphs for node in graph.object_graph_def.nodes]
    parts = [json.loads(node.metadata) for node in nodes if node.metadata]
    if not parts:
        raise InputError(
            f"{path} is a SavedModel for serving, which has no Keras layers left to fold. "
            "Pass the .keras or .h5 file that it was made from."
        )
    version, training = str(parts[0].get("keras_version", "2")), parts[0].get("training_config")
    return Stored(Container.SAVED_MODEL, path, path, version, {"parts": parts}, training)


def _describes_model(content: object) -> bool:
    return isinstance(content, dict) and {"class_name", "config"} <= content.keys()


def _layers_alone(path: Path) -> Stored:
    candidates = [p for p in path.parent.iterdir() if p.suffix.lower() in _WEIGHT_SUFFIXES]
    if not candidates:
        raise InputError(f"{path} holds layers alone. Put the file with their weights beside it.")
    return _pair(path, _partner(path, candidates))


def _weights_alone(path: Path) -> Stored:
    candidates = []
    for candidate in path.parent.glob("*.json"):
        with contextlib.suppress(OSError, ValueError):
            if _describes_model(json.loads(candidate.read_bytes())):
                candidates.append(candidate)
    if not candidates:
        raise InputError(
            f"{path} holds weights alone, without the layers. {SAVE_WHOLE} "
            "Or put the model's JSON file beside it."
        )
    return _pair(_partner(path, candidates), path)


def _partner(path: Path, candidates: list[Path]) -> Path:
    """The one candidate with the stem of `path`, or else the only one."""

    def stem(file: Path) -> str:
        return file.stem.removesuffix(".weights").removesuffix("_weights")

    found = [candidate for candidate in candidates if stem(candidate) == stem(path)] or candidates
    if len(found) > 1:
        names = ", ".join(sorted(candidate.name for candidate in found)[:4])
        raise InputError(
            f"{path} is half of a model, and several files beside it could be the other half: "
            f"{names}. Pass the right one of those, or put the two in a folder of their own."
        )
    return found[0]


def _pair(layers: Path, weights: Path) -> Stored:
    config = json.loads(layers.read_bytes())
    # Only Keras 3 leaves its version out.
    return Stored(Container.JSON, layers, weights, str(config.get("keras_version", "3")), config)


@contextlib.contextmanager
def as_keras_names_it(path: Path) -> Iterator[str]:
    """`path`, or a copy whose name suits its content. Keras picks its reader by the name."""
    if path.is_dir() or path.suffix == ".index":
        yield str(path).removesuffix(".index")
        return
    suffix = ".keras"
    if h5py.is_hdf5(path):
        with h5py.File(path) as file:
            by_layer_name = "layer_names" in file.attrs or "model_weights" in file
        suffix = ".h5" if by_layer_name else ".weights.h5"
    if suffix == (".weights.h5" if path.name.endswith(".weights.h5") else path.suffix):
        yield str(path)
        return
    with tempfile.TemporaryDirectory() as folder:
        yield str(shutil.copy(path, Path(folder) / f"model{suffix}"))


def dicts(config: object) -> Iterator[Config]:
    """Every dict in a config, at any depth."""
    stack = [config]
    while stack:
        item = stack.pop()
        if isinstance(item, dict):
            yield item
            stack += item.values()
        elif isinstance(item, list):
            stack += item
