"""The `BatchNorm` layer: mode, state and config around a stateless kernel."""

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
from keras import constraints, initializers, ops, regularizers

from . import averages, kernels
from . import renorm as renormalization
from .kernels import Tensor
from .kernels.portable import along

Shape = tuple[int | None, ...]

_PLAIN_OPTIONS = (
    *("axis", "momentum", "epsilon", "center", "scale", "synchronized"),
    *("renorm", "renorm_clipping", "renorm_momentum"),
)
_OBJECT_OPTIONS = (
    *("beta_initializer", "gamma_initializer"),
    *("moving_mean_initializer", "moving_variance_initializer"),
    *("beta_regularizer", "gamma_regularizer", "beta_constraint", "gamma_constraint"),
)


@keras.saving.register_keras_serializable(package="keras_bn")
class BatchNorm(keras.layers.Layer):
    """Batch normalization (Ioffe and Szegedy, 2015).

        y = gamma * (x - mean) / sqrt(variance + epsilon) + beta

    In training, mean and variance are the batch's. At inference, and whenever `trainable` is
    False, they are moving averages. The arguments are those of
    `keras.layers.BatchNormalization`, with the same meaning.

    The averages warm up: update t uses the momentum `min(momentum, t / (t + 10))`. So the layer
    has one weight more than Keras's, the count `updates`. Use `keras_bn.convert` to take over a
    trained model; statistics assigned by hand are overwritten by the first training step.
    """

    def __init__(
        self,
        axis: int = -1,
        momentum: float = 0.99,
        epsilon: float = 1e-3,
        center: bool = True,
        scale: bool = True,
        beta_initializer: Any = "zeros",
        gamma_initializer: Any = "ones",
        moving_mean_initializer: Any = "zeros",
        moving_variance_initializer: Any = "ones",
        beta_regularizer: Any = None,
        gamma_regularizer: Any = None,
        beta_constraint: Any = None,
        gamma_constraint: Any = None,
        renorm: bool = False,
        renorm_clipping: Mapping[str, float] | None = None,
        renorm_momentum: float = 0.99,
        synchronized: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if not isinstance(axis, int | np.integer):
            raise TypeError(f"`axis` must be one integer, the channel axis. Received: {axis!r}")
        for name, value in (("momentum", momentum), ("renorm_momentum", renorm_momentum)):
            if not 0 <= value <= 1:
                raise ValueError(f"`{name}` must be between 0 and 1. Received: {value}")
        if not epsilon >= 0:
            raise ValueError(f"`epsilon` must not be negative. Received: {epsilon}")
        if synchronized and keras.config.backend() != "tensorflow":
            raise ValueError(
                "`synchronized=True` needs the TensorFlow backend. "
                f"Received it on {keras.config.backend()}."
            )
        self.axis = int(axis)
        self.momentum = float(momentum)
        self.epsilon = float(epsilon)
        self.center = center
        self.scale = scale
        self.beta_initializer = initializers.get(beta_initializer)
        self.gamma_initializer = initializers.get(gamma_initializer)
        self.moving_mean_initializer = initializers.get(moving_mean_initializer)
        self.moving_variance_initializer = initializers.get(moving_variance_initializer)
        self.beta_regularizer = regularizers.get(beta_regularizer)
        self.gamma_regularizer = regularizers.get(gamma_regularizer)
        self.beta_constraint = constraints.get(beta_constraint)
        self.gamma_constraint = constraints.get(gamma_constraint)
        self.renorm = renorm
        self.renorm_clipping = (
            renormalization.checked_clipping(renorm_clipping) if renorm else renorm_clipping
        )
        self.renorm_momentum = float(renorm_momentum)
        self.synchronized = synchronized
        self.supports_masking = True
        self.gamma = self.beta = None

    def build(self, input_shape: Shape) -> None:
        rank = len(input_shape)
        if not -rank <= self.axis < rank or input_shape[self.axis] is None:
            raise ValueError(
                "`axis` must be an axis of known size. "
                f"Received: axis={self.axis} for an input of shape {tuple(input_shape)}"
            )
        self.channels = input_shape[self.axis]
        self.input_spec = keras.InputSpec(ndim=rank, axes={self.axis: self.channels})
        if self.scale:
            self.gamma = self._add_parameter("gamma")
        if self.center:
            self.beta = self._add_parameter("beta")
        self.moving_mean = self.add_statistic("moving_mean", self.moving_mean_initializer)
        self.moving_variance = self.add_statistic(
            "moving_variance", self.moving_variance_initializer
        )
        if self.renorm:
            renormalization.add_weights(self)
        self.updates = self.add_statistic("updates", "zeros", shape=())

    def _add_parameter(self, name: str) -> keras.Variable:
        return self.add_weight(
            name=name,
            shape=(self.channels,),
            initializer=getattr(self, f"{name}_initializer"),
            regularizer=getattr(self, f"{name}_regularizer"),
            constraint=getattr(self, f"{name}_constraint"),
            autocast=False,
        )

    def add_statistic(
        self, name: str, initializer: Any, shape: Shape | None = None
    ) -> keras.Variable:
        """Add untrained state, in float32 or wider: half precision overflows and stalls."""
        return self.add_weight(
            name=name,
            shape=(self.channels,) if shape is None else shape,
            initializer=initializer,
            dtype=keras.backend.result_type(self.variable_dtype, "float32"),
            trainable=False,
            autocast=False,
        )

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape

    def call(self, inputs: Tensor, training: bool | None = None, mask: Tensor = None) -> Tensor:
        if mask is not None and len(mask.shape) != len(inputs.shape) - 1:
            raise ValueError(
                "`mask` must have the input's shape without the channel axis. Received: "
                f"a mask of shape {tuple(mask.shape)} for an input of shape {tuple(inputs.shape)}"
            )
        dtype = working_dtype(inputs)
        x = ops.cast(inputs, dtype)
        gamma = ops.cast(self.gamma, dtype) if self.scale else None
        beta = ops.cast(self.beta, dtype) if self.center else None
        if training and self.trainable:
            y = self._train(x, gamma, beta, mask)
        else:
            mean, variance = (ops.cast(v, dtype) for v in (self.moving_mean, self.moving_variance))
            y = ops.batch_normalization(x, mean, variance, self.axis, beta, gamma, self.epsilon)
        return ops.cast(y, self.compute_dtype)

    def _train(self, x: Tensor, gamma: Tensor, beta: Tensor, mask: Tensor) -> Tensor:
        rank = len(x.shape)
        axis = self.axis % rank
        gamma = ops.ones((self.channels,), x.dtype) if gamma is None else gamma
        beta = ops.zeros((self.channels,), x.dtype) if beta is None else beta
        # Renorm needs the batch's moments before it can say what gamma and beta become.
        first = (ops.ones_like(gamma), ops.zeros_like(beta)) if self.renorm else (gamma, beta)
        across = kernels.replica_sum() if self.synchronized else None
        y, batch = kernels.normalize(
            x, *first, axis=axis, epsilon=self.epsilon, mask=mask, across=across
        )
        if self.renorm:
            r, d = renormalization.correction(self, batch)
            y = y * along(r * gamma, axis, rank) + along(d * gamma + beta, axis, rank)
        self._update(averages.sample(batch, pool_replicas=not self.synchronized))
        return y

    def _update(self, sample: averages.Sample) -> None:
        updates = ops.convert_to_tensor(self.updates)
        weight = averages.rate(self.momentum, updates)
        averages.blend(self.moving_mean, sample.mean, weight, sample.usable)
        if self.renorm:
            renormalization.update(self, sample, weight, updates)
        else:
            averages.blend(self.moving_variance, sample.variance, weight, sample.usable)
        self.updates.assign(updates + ops.cast(sample.usable, updates.dtype))

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Take this layer's weights, or those of Keras's layer, which then count as warm."""
        if len(weights) == len(self.weights) - 1:
            weights = [*weights, np.array(averages.WARM)]
        super().set_weights(weights)

    def get_config(self) -> dict[str, Any]:
        serialize = keras.saving.serialize_keras_object
        return {
            **super().get_config(),
            **{name: getattr(self, name) for name in _PLAIN_OPTIONS},
            **{name: serialize(getattr(self, name)) for name in _OBJECT_OPTIONS},
        }


def working_dtype(x: Tensor) -> str:
    """The dtype that statistics of `x` are computed in."""
    return "float64" if keras.backend.standardize_dtype(x.dtype) == "float64" else "float32"


# The exact types whose inference is known. A subclass may compute anything.
BN_TYPES = (BatchNorm, keras.layers.BatchNormalization)
