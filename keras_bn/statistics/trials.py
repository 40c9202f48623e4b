"""Run a model and watch its layers, without changing it."""

import contextlib
import functools
import textwrap
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np
from keras import ops

from ..data import Data
from ..errors import InputError
from ..graph import call_parameters, standing_in
from ..kernels import Tensor


@contextlib.contextmanager
def trial() -> Iterator[None]:
    """Whatever is assigned to a Keras variable in this block holds only until it ends."""
    with contextlib.ExitStack() as stack:
        if keras.config.backend() == "torch":
            import torch

            stack.enter_context(torch.no_grad())
        elif keras.config.backend() == "tensorflow":
            import tensorflow as tf

            # A `tf.function` in the model would hide its layers' calls, and keep what it traced.
            stack.callback(tf.config.run_functions_eagerly, tf.config.functions_run_eagerly())
            tf.config.run_functions_eagerly(True)
        stack.enter_context(keras.StatelessScope())
        yield


@contextlib.contextmanager
def restoring(model: keras.Model) -> Iterator[None]:
    """Put back, on leaving, the state that running the model at inference changes."""
    # Frozen kernels are non-trainable too, but large, and inference does not change them.
    state = [v for v in model.non_trainable_variables if "kernel" not in v.name]
    saved = [(v, ops.convert_to_numpy(v).copy()) for v in state]
    try:
        yield
    finally:
        for variable, value in saved:
            variable.assign(value)


def tapped(
    layers: Iterable[keras.Layer], tap: Callable[..., Tensor]
) -> contextlib.AbstractContextManager[None]:
    """Hand each call of the layers to `tap`, as the layer, its own `call` and the arguments."""

    def stand_in(layer: keras.Layer, own_call: Callable[..., Tensor]) -> Callable[..., Tensor]:
        @functools.wraps(own_call)
        def tapped_call(*args: Any, **kwargs: Any) -> Tensor:
            if not args:
                # The tensor was passed by its name, which a subclass may have changed.
                args = (kwargs.pop(call_parameters(layer)[0]),)
            return tap(layer, own_call, *args, **kwargs)

        return tapped_call

    return standing_in((layer, {"call": stand_in(layer, layer.call)}) for layer in layers)


def to_tensor(array: np.ndarray) -> Tensor:
    return ops.convert_to_tensor(array, "string" if array.dtype == object else None)


def call(data: Data, tensors: list[Tensor], *, training: bool | None) -> None:
    """Run the model that `data` was opened for. `training=None` passes no such argument."""
    options = {} if training is None else {"training": training}
    try:
        data.model(data.pack(tensors), **options)
    except Exception as error:
        cause = textwrap.shorten(str(error).split("Arguments received by")[0], 300)
        raise InputError(
            f"{data.model.name!r} does not run on this data with training={training}: {cause}"
        ) from error
