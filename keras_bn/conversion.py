"""Swap Keras's BatchNormalization for `BatchNorm` in a trained model."""

import warnings
from typing import Any

import keras

from .errors import InputError
from .graph.copying import duplicate, retype_batch_norm
from .graph.reading import replay
from .graph.structure import batch_norms, building, has_graph, new_inputs
from .layer import BN_TYPES, BatchNorm


def convert(model: keras.Model) -> keras.Model:
    """A copy of `model` with `BatchNorm` in the place of each BatchNormalization.

    Names, nesting, sharing, frozen layers and predictions stay. The statistics count as warm, so
    fine-tuning goes on from them. The copy is not compiled.
    """
    if not has_graph(model):
        raise InputError(
            f"{model.name!r} is unbuilt or has a `call` of its own, so there is no graph to copy. "
            "Start a Sequential model with keras.Input; in a subclass, use BatchNorm directly."
        )
    converter = _Converter()
    with building(len(model.layers)):
        copy = converter.model(model)
    for message in converter.warnings:
        warnings.warn(message, stacklevel=2)
    return copy


class _Converter:
    def __init__(self) -> None:
        self.copies: dict[int, Any] = {}
        self.warnings: list[str] = []

    def model(self, source: keras.Model) -> keras.Model:
        inputs = new_inputs(source)
        outputs = replay(source, inputs, self.call)
        if isinstance(source, keras.Sequential):
            layers = [self.copies[id(layer)] for layer in source.layers]
            copy = keras.Sequential([inputs, *layers], name=source.name)
        else:
            copy = keras.Model(inputs, outputs, name=source.name)
        if not source.trainable:
            # The setter reaches every layer inside, so thaw again those that were not frozen.
            thawed = [layer for layer in copy.layers if layer.trainable]
            copy.trainable = False
            for layer in thawed:
                layer.trainable = True
        return copy

    def call(self, source: Any, *args: Any, **kwargs: Any) -> Any:
        if id(source) not in self.copies:
            self.copies[id(source)] = self.layer(source, args, kwargs)
        return self.copies[id(source)](*args, **kwargs)

    def layer(self, source: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if not isinstance(source, keras.Layer):
            return source
        if has_graph(source):
            return self.model(source)
        x: Any = args[0] if args else kwargs.get("inputs")
        if type(source) in BN_TYPES:
            return retype_batch_norm(source, BatchNorm, x.shape, source.name)
        if type(source) is keras.layers.TimeDistributed:
            step = keras.Input(batch_shape=(x.shape[0], *x.shape[2:]), dtype=x.dtype)
            self.call(source.layer, step)
            inner = self.copies[id(source.layer)]
            return keras.layers.TimeDistributed(inner, name=source.name, dtype=source.dtype_policy)
        if not all(isinstance(bn, BatchNorm) for bn in batch_norms(source).values()):
            self.warnings.append(
                f"{source.name!r} is a custom layer, so its BatchNormalization stays. "
                "Use BatchNorm in its class."
            )
        if copied := duplicate(source, lambda copy: copy(*args, **kwargs), source.name):
            return copied[0]
        if source.trainable_weights:
            self.warnings.append(
                f"{source.name!r} cannot be copied, so both models share its weights. "
                "Give it a complete `get_config`."
            )
        return source
