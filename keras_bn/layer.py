"""The `BatchNorm` layer: Keras's state and config around a stateless kernel."""

from typing import Any

import keras
import numpy as np
from keras import ops

from . import averages, kernels, old_files, replicas
from . import renorm as renormalization
from .kernels import Tensor, quick_ops
from .kernels.portable import along

Shape = tuple[int | None, ...]


@keras.saving.register_keras_serializable(package="keras_bn")
class BatchNorm(keras.layers.BatchNormalization):
    """Batch normalization (Ioffe and Szegedy, 2015).

        y = gamma * (x - mean) / sqrt(variance + epsilon) + beta

    In training, mean and variance are the batch's. At inference, and whenever `trainable` is
    False, they are moving averages. The arguments and the weights are those of
    `keras.layers.BatchNormalization`, so either layer loads what the other saved.

    Averages that start at mean 0 and variance 1 warm up: update t uses the momentum
    `min(momentum, t / (t + 10))`. Any others, such as loaded ones, use `momentum` throughout.

    Args:
        axis: The channel axis.
        *args: The further arguments of `keras.layers.BatchNormalization`, in its order.
        **kwargs: The same by name: `momentum`, `epsilon`, `center`, `scale`, the initializers,
            regularizers and constraints, `renorm`, `renorm_clipping`, `renorm_momentum`,
            `synchronized`, and those of every layer, such as `name` and `dtype`.

    Raises:
        TypeError: If `axis` is not one integer.
        ValueError: If a momentum is outside 0 to 1, `epsilon` is negative, `renorm_clipping` is
            inconsistent, or `synchronized` is set on a backend other than TensorFlow.
    """

    # Keras has these settings from 3.14 on.
    renorm, renorm_momentum = False, 0.99

    def __init__(self, axis: int = -1, *args: Any, **kwargs: Any) -> None:
        if not isinstance(axis, int | np.integer):
            raise TypeError(f"`axis` must be one integer, the channel axis. Received: {axis!r}")
        kwargs["name"] = kwargs.get("name") or _next_name()
        super().__init__(axis, *args, **kwargs)
        for name in ("momentum", "renorm_momentum"):  # Keras 3.11 checks neither.
            if not 0 <= getattr(self, name) <= 1:
                raise ValueError(
                    f"`{name}` must be between 0 and 1. Received: {getattr(self, name)}"
                )
        if not self.epsilon >= 0:
            raise ValueError(f"`epsilon` must not be negative. Received: {self.epsilon}")
        self.span: keras.Variable = None
        self.last_averages: keras.Variable = None

    def build(self, input_shape: Shape) -> None:
        rank = len(input_shape)
        if not -rank <= self.axis < rank or input_shape[self.axis] is None:
            raise ValueError(
                "`axis` must be an axis of known size. "
                f"Received: axis={self.axis} for an input of shape {tuple(input_shape)}"
            )
        super().build(input_shape)
        # The warm-up's state: how far it has come, and what the last update wrote.
        # It starts at -1, which no variance is.
        start = keras.initializers.Constant(-1)
        for name, shape in (("span", ()), ("last_averages", (2, input_shape[self.axis]))):
            variable = self.add_weight(name=name, shape=shape, initializer=start, trainable=False)
            setattr(self, name, variable)
            # Out of `weights`, and so out of files. A seed generator's state is kept likewise.
            self._untrack_variable(variable)

    def add_weight(self, *args: Any, **kwargs: Any) -> keras.Variable:
        """Keep untrained state in float32 or wider: half precision overflows and stalls."""
        if not kwargs.get("trainable", True):
            wide = keras.backend.result_type(self.variable_dtype, "float32")
            kwargs = {"dtype": wide, "autocast": False} | kwargs
        return super().add_weight(*args, **kwargs)

    @property
    def variables(self) -> list[keras.Variable]:
        """The weights and the warm-up's state: all that a stateless call has to carry."""
        warm_up = [] if self.last_averages is None else [self.span, self.last_averages]
        return [*super().variables, *warm_up]

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        """A `tf.train.Checkpoint` holds what it holds of Keras's layer; a SavedModel needs all."""
        children: dict[str, Any] = super()._trackable_children(save_type, **kwargs)
        if save_type == "checkpoint":
            children.pop("span", None)
            children.pop("last_averages", None)
        return children

    def _lookup_dependency(self, name: str, cached_dependencies: object = None) -> object:
        """A checkpoint of version 0.1 holds `updates`. `span` takes it, and is then ignored."""
        return super()._lookup_dependency("span" if name == "updates" else name)

    def load_own_variables(self, store: old_files.Store) -> None:
        super().load_own_variables(old_files.without_count(store, len(self.weights)))

    def call(self, inputs: Tensor, training: bool | None = None, mask: Tensor = None) -> Tensor:
        if mask is not None and len(mask.shape) != len(inputs.shape) - 1:
            raise ValueError(
                "`mask` must have the input's shape without the channel axis. Received: "
                f"a mask of shape {tuple(mask.shape)} for an input of shape {tuple(inputs.shape)}"
            )
        if not (training and self.trainable):
            return super().call(inputs, training=False)
        return quick_ops.cast(self._train(inputs, mask), self.compute_dtype)

    def _train(self, x: Tensor, mask: Tensor) -> Tensor:
        rank, dtype = len(x.shape), working_dtype(x)
        axis = self.axis % rank
        shape = tuple(self.moving_mean.shape)
        gamma = quick_ops.cast(self.gamma.value, dtype) if self.scale else ops.ones(shape, dtype)
        beta = quick_ops.cast(self.beta.value, dtype) if self.center else ops.zeros(shape, dtype)
        # Renorm needs the batch's moments before it can say what gamma and beta become.
        first = (ops.ones_like(gamma), ops.zeros_like(beta)) if self.renorm else (gamma, beta)
        across = replicas.replica_sum() if self.synchronized else None
        y, batch = kernels.normalize(
            x, *first, axis=axis, epsilon=self.epsilon, mask=mask, across=across
        )
        if self.renorm:
            r, d = renormalization.correction(self, batch)
            y = y * along(r * gamma, axis, rank) + along(d * gamma + beta, axis, rank)
        blend = renormalization.blend if self.renorm else averages.blend
        averages.update(self, batch if self.synchronized else replicas.pooled(batch), blend)
        return y


# Keras files a layer's weights under its class's `__name__`, so ours has to be the same.
# Configs go by the registered name, which stays "keras_bn>BatchNorm".
BatchNorm.__name__ = keras.layers.BatchNormalization.__name__


def _next_name() -> str:
    """batch_norm, batch_norm_1, ..., as Keras numbers its layers."""
    number = keras.backend.get_uid("batch_norm") - 1
    return f"batch_norm_{number}" if number else "batch_norm"


def working_dtype(x: Tensor) -> str:
    """The dtype that statistics of `x` are computed in."""
    return "float64" if keras.backend.standardize_dtype(x.dtype) == "float64" else "float32"


# The exact types whose inference is known. A subclass may compute anything.
BN_TYPES = (BatchNorm, keras.layers.BatchNormalization)
