"""Read a file that Keras 2 wrote, with tf-keras."""

import json
import re
from typing import Any

import keras
import tensorflow as tf
import tf_keras
from tf_keras.src.saving.serialization_lib import SafeModeScope

from keras_bn import InputError

from ..stored import Config, Container, Stored, as_keras_names_it, dicts
from .guests import as_keras_2_class

# Names that old files use and tf-keras lacks: MobileNet's activation, and the backend in lambdas.
_CUSTOMARY = {"relu6": tf.nn.relu6, "K": tf_keras.backend}
# The modules of TensorFlow whose functions do nothing but compute.
_COMPUTING = re.compile(
    r"tensorflow\.python\.(ops\.(gen_|ragged\.ragged_|special_)?"
    r"(array|bitwise|clip|embedding|image|linalg|manip|math|nn|random|signal|sort|string|tensor)"
    r"|framework\.(ops|tensor_conversion)$)"
)


def read(stored: Stored, *, safe_mode: bool) -> tf_keras.Model:
    custom = _custom_objects(stored.config)
    if safe_mode:
        for item in dicts(stored.config):
            if code := _code_in(item, custom):
                raise InputError(
                    f"{stored.path} holds {code}, and loading it runs that code. "
                    "If you trust the file, pass --unsafe."
                )
    with (
        as_keras_names_it(stored.weights) as weights,
        tf_keras.saving.custom_object_scope(custom),
        SafeModeScope(safe_mode),
    ):
        if stored.container is not Container.JSON:
            return tf_keras.models.load_model(weights, custom, compile=False, safe_mode=safe_mode)
        model = tf_keras.models.model_from_json(json.dumps(stored.config), custom)
        # A checkpoint, unlike an .h5 file, may leave weights out without a word.
        if status := model.load_weights(weights):
            status.expect_partial().assert_existing_objects_matched()
        return model


def _custom_objects(config: Config) -> dict[str, Any]:
    """What the user has registered with either Keras. A scope can only be asked name by name."""
    names = {value for item in dicts(config) for value in item.values() if isinstance(value, str)}
    registered: dict[str, Any] = {}
    for library in (keras.saving, tf_keras.saving):
        found = {name: library.get_registered_object(name) for name in names}
        registered |= library.get_custom_objects() | {k: v for k, v in found.items() if v}
    return _CUSTOMARY | {
        name: as_keras_2_class(value)
        if isinstance(value, type) and issubclass(value, keras.Layer)
        else value
        for name, value in registered.items()
    }


def _code_in(item: Config, custom: dict[str, Any]) -> str | None:
    """What this part of a config would run. tf-keras's own `safe_mode` covers only .keras files."""
    kind = item.get("class_name")
    typed = any(key.endswith("_type") and value == "lambda" for key, value in item.items())
    if typed or kind in ("Lambda", "__lambda__"):
        return "a Python lambda"
    if kind in ("TFOpLambda", "SlicingOpLambda") and "config" in item:
        symbol = item["config"]["function"]
        if not _only_computes(symbol):
            return f"a call of tf.{symbol}"
    module = item.get("module")
    if kind and module and module.split(".")[0] not in ("keras", "tf_keras", "builtins"):
        name = item.get("config") if kind == "function" else item.get("registered_name")
        if name not in custom and not module.startswith("tensorflow.python.framework."):
            # tf-keras would import the module, whichever it is.
            raise ValueError(f"Unknown object {name if kind == 'function' else kind!r}")
    return None


def _only_computes(symbol: str) -> bool:
    function = tf_keras.layers.deserialize(
        {"class_name": "TFOpLambda", "config": {"function": symbol, "name": "probe"}}
    ).function
    return bool(_COMPUTING.match(function.__module__))
