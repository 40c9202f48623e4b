"""Swap Keras's BatchNormalization for `BatchNorm` in a trained model."""

import warnings

import keras

from .errors import InputError
from .graph.copying import Copier
from .graph.remaking import retyped
from .graph.structure import require_built, walk
from .layer import BN_TYPES, BatchNorm


def convert(model: keras.Model) -> keras.Model:
    """A copy of `model` with `BatchNorm` in the place of each BatchNormalization.

    The class, names, nesting, sharing, frozen layers and predictions stay, in subclassed models
    and custom layers too. Fine-tuning goes on from the trained statistics.

    Args:
        model: A built model. It is not changed.

    Returns:
        The copy, which is not compiled. A warning names each BN that stays because its class is
        a subclass, and each layer that cannot be copied, whose weights both models then share.

    Raises:
        InputError: If `model` is not a built Keras model, or cannot be copied itself.
    """
    # A model that only holds others, such as a GAN, is never built itself.
    if not (isinstance(model, keras.Model) and model.weights):
        require_built(model)
    copier = Copier()
    for path, layer in walk(model):
        if type(layer) is keras.layers.BatchNormalization:
            ours = copier.substitute(layer, retyped(layer, BatchNorm, layer.name))
            for old, new in zip(layer.weights, ours.weights, strict=True):
                copier.substitute(old, new)
        elif isinstance(layer, BN_TYPES) and not isinstance(layer, BatchNorm):
            message = f"{path!r} is a subclass of BatchNormalization, so it stays."
            warnings.warn(f"{message} Derive its class from BatchNorm.", stacklevel=2)
    copy = copier.model(model)
    remedy = "Keep layers and variables out of attributes such as a `tf.function`."
    if copy is model:
        raise InputError(f"{model.name!r} cannot be copied. {remedy}")
    for path in copier.shared(model):
        message = f"{path!r} cannot be copied, so both models share it, with any BN inside."
        warnings.warn(f"{message} {remedy}", stacklevel=2)
    return copy
