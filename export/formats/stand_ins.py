"""Stock layers whose traced graph does not do what the layer does when it is called."""

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras import layers, ops


def _center_crop(layer: layers.CenterCrop) -> dict[str, Any]:
    """Keras enlarges an image that is smaller than the crop, but only if it knows the size."""
    crop = layer.transform_images
    axes = slice(-2, None) if layer.data_format == "channels_first" else slice(-3, -1)
    size = (layer.height, layer.width)

    def transform_images(images: tf.Tensor, *args: Any, **kwargs: Any) -> tf.Tensor:
        if images.shape[axes].is_fully_defined():
            return crop(images, *args, **kwargs)
        images = ops.cast(images, layer.compute_dtype)

        def enlarged() -> tf.Tensor:
            resized = keras.preprocessing.image.smart_resize(
                images, size, data_format=layer.data_format, backend_module=layer.backend
            )
            return ops.cast(resized, images.dtype)

        shape = images.shape.as_list()
        shape[axes] = size
        fits = tf.reduce_all(tf.shape(images)[axes] >= size)
        return tf.ensure_shape(tf.cond(fits, lambda: crop(images), enlarged), shape)

    return {"transform_images": transform_images}


_STAND_INS: dict[type, Callable[[Any], dict[str, Any]]] = {layers.CenterCrop: _center_crop}


def stand_ins(layer: keras.Layer) -> dict[str, Any]:
    """The attributes to replace on `layer` while it is traced; none for most layers."""
    kinds = [kind for kind in _STAND_INS if isinstance(layer, kind)]
    return _STAND_INS[kinds[0]](layer) if kinds else {}
