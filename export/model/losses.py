"""The names of the losses that a model was compiled with, which tell what its outputs mean."""

from collections.abc import Mapping
from typing import Any

import keras

from keras_bn.graph import output_names

from .signature import declares_inputs


def loss_names(model: keras.Model, loss: Any) -> tuple[str, ...]:
    """One name for each output, "" where it is unknown; none if the model was not compiled.

    `loss` is the argument of `compile`, as it was given or as a file stores it. A subclassed model
    does not declare its outputs, so there a single loss stands for all of them.
    """
    if not loss:
        return ()
    declared = declares_inputs(model)
    if isinstance(loss, Mapping) and loss.get("class_name") == "__tuple__":
        loss = loss.get("items") or loss["config"]["value"]
    if isinstance(loss, list | tuple):
        return tuple(map(_name, loss))
    if not isinstance(loss, Mapping) or "class_name" in loss:
        return (_name(loss),) * (len(model.outputs) if declared else 1)
    if not declared:
        return tuple(_name(loss[key]) for key in sorted(loss))
    keyed = not isinstance(model, keras.Sequential) and isinstance(model.output, Mapping)
    keys = sorted(model.output) if keyed else output_names(model)
    pairs = zip(keys, output_names(model), strict=False)
    return tuple(_name(loss.get(key, loss.get(layer))) for key, layer in pairs)


def _name(loss: Any) -> str:
    if isinstance(loss, Mapping):
        kind = loss.get("class_name")
        loss = loss.get("config") if kind == "function" else kind
    if loss is None or isinstance(loss, str):
        return loss or ""
    return str(getattr(loss, "__name__", type(loss).__name__))
