"""Which BNs learn their statistics in training, and which only use them."""

from collections.abc import Callable
from typing import Any

import keras

from ..data import Data
from ..graph import batch_norms, call_parameters, to_numpy
from ..kernels import Tensor
from .trials import call, tapped, to_tensor, trial


def learning_batch_norms(data: Data, *, by_fit: bool) -> dict[str, keras.Layer]:
    """The BNs that normalize with the batch's own statistics whenever training calls them.

    Only their stored statistics can be stale. The layers behind any other BN were trained on what
    its stored statistics give. A BN may be frozen, be called with `training=False` or decide for
    itself, so the model is run as in training, to see which calls update a moving mean.

    Args:
        data: The data, opened for the model.
        by_fit: Whether `fit` trains the model, rather than a loop that passes `training=True`.

    Returns:
        Those BNs, by path.
    """
    model = data.model
    layers = {path: layer for path, layer in batch_norms(model).items() if layer.trainable}
    updates: dict[int, bool] = {}

    def tap(layer: keras.Layer, own_call: Callable[..., Tensor], *args: Any, **kw: Any) -> Tensor:
        with keras.StatelessScope() as scope:
            outputs = own_call(*args, **kw)
        updated = scope.get_current_value(layer.moving_mean) is not None
        updates[id(layer)] = updated and updates.get(id(layer), True)
        return outputs

    if layers:
        training = None if by_fit and _fit_omits_training(model) else True
        with trial(), tapped(layers.values(), tap):
            call(data, [to_tensor(x) for x in data.first.arrays], training=training)
    return {path: layer for path, layer in layers.items() if updates.get(id(layer))}


def _fit_omits_training(model: keras.Model) -> bool:
    """Keras's own `train_step` passes `training=True` only to a `call` that names it."""
    own_step = type(model).train_step is keras.Model.train_step
    return own_step and "training" not in call_parameters(model)


def never_trained(layer: keras.Layer) -> bool:
    """Whether a BN still has the mean 0 and the variance 1 that it started with."""
    mean, variance = to_numpy(layer.moving_mean), to_numpy(layer.moving_variance)
    return bool(not mean.any() and (variance == 1).all())
