"""A layer of one Keras inside a model of the other. Both compute on TensorFlow's tensors."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
import tf_keras

from keras_bn import InputError
from keras_bn.graph import walk

from ..stored import Config


class Keras2Call(keras.Layer):
    """One call of a layer that has no translation, from a list of tensors to a list of tensors."""

    def __init__(
        self,
        run: Callable[[list[tf.Tensor]], Any],
        takes: list[tf.TensorSpec],
        gives: list[tf.TensorSpec],
        tables: list[tf.saved_model.experimental.TrackableResource],
        name: str,
    ) -> None:
        floats = [spec.dtype.name for spec in gives if spec.dtype.is_floating]
        super().__init__(name=name, autocast=False, dtype=floats[0] if floats else "float32")
        self.run, self.supports_masking = run, True
        # A SavedModel has to be told of the lookup tables that its graph reads.
        self.tables = tables
        self.dtypes = [spec.dtype.name for spec in takes]
        self.gives = [(tuple(spec.shape), spec.dtype.name) for spec in gives]

    def call(self, inputs: Any, mask: Any = None) -> Any:
        tensors = keras.tree.flatten(inputs)
        masks = [None] * len(tensors) if mask is None else keras.tree.flatten(mask)
        given = [tf.cast(x, dtype) for x, dtype in zip(tensors, self.dtypes, strict=True)]
        for x, x_mask in zip(given, masks, strict=True):
            if x_mask is not None:
                # Both versions keep a tensor's mask here, so masks also come back this way.
                x._keras_mask = x_mask
        return one_or_all(tf.nest.flatten(self.run(given)))

    def compute_mask(self, inputs: Any, previous_mask: Any) -> None:
        return None

    def compute_output_spec(self, inputs: Any, mask: Any = None) -> Any:
        return one_or_all([keras.KerasTensor(shape, dtype) for shape, dtype in self.gives])

    def compute_output_shape(self, input_shape: Any) -> Any:
        return one_or_all([tuple(shape) for shape, _ in self.gives])

    def get_config(self) -> Config:
        raise NotImplementedError(f"{self.name!r} is a Keras 2 layer that Keras 3 lacks.")


def one_or_all(items: list[Any]) -> Any:
    return items[0] if len(items) == 1 else items


class Keras3Layer(tf_keras.layers.Layer):
    """A custom layer of a Keras 2 file, whose class the user has written for Keras 3."""

    guest_type: type[keras.Layer]

    def __init__(self, **config: Any) -> None:
        shape = config.pop("batch_input_shape", None)
        shared = {key: config[key] for key in ("name", "trainable", "dtype") if key in config}
        super().__init__(**shared, **({"batch_input_shape": shape} if shape else {}))
        guest = self.guest_type.from_config(config | {"dtype": self.dtype_policy.name})
        # Inside a function, tf-keras does not take it for a part of its own.
        self.guest: Callable[[], keras.Layer] = lambda: guest
        self.supports_masking = guest.supports_masking

    def build(self, input_shape: Any) -> None:
        guest = self.guest()
        with tf.init_scope():
            guest(tf.nest.map_structure(lambda s: keras.KerasTensor(tuple(s)), input_shape))
        for _, part in walk(guest):
            if any(value is keras.activations.hard_sigmoid for value in vars(part).values()):
                raise InputError(
                    f"Layer {self.name!r} uses hard_sigmoid, which has another formula in Keras 3. "
                    "Write its class with `import tf_keras as keras`."
                )
        self.values = [weight.value for weight in guest.weights]

    def call(self, inputs: Any, training: bool | None = None) -> Any:
        return self.guest()(inputs, training=training)


def as_keras_2_class(kind: type[keras.Layer]) -> type[Keras3Layer]:
    return type(kind.__name__, (Keras3Layer,), {"guest_type": kind})
