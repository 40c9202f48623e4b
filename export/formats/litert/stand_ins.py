"""Stock layers that trace to an op which LiteRT lacks, put in terms of ops that it has."""

from types import SimpleNamespace
from typing import Any

import keras
import tensorflow as tf
from keras import layers, ops

from keras_bn.graph import walk

from .loops import builtin_loop, has_stock_loop


def builtin_stand_ins(model: keras.Model, *, unrolled: bool) -> list[tuple[Any, dict[str, Any]]]:
    """What to replace while the model is traced, as `standing_in` takes it."""
    gelu = tf.nn.gelu

    def in_float32(features: tf.Tensor, approximate: bool = False, name: Any = None) -> tf.Tensor:
        # The converter knows a GELU by its constants, which half precision would round.
        return tf.cast(gelu(tf.cast(features, tf.float32), approximate, name), features.dtype)

    changes = [(layer, _for_layer(layer, unrolled=unrolled)) for _, layer in walk(model)]
    return [(tf.nn, {"gelu": in_float32}), *changes]


def _for_layer(layer: keras.Layer, *, unrolled: bool) -> dict[str, Any]:
    if has_stock_loop(layer):
        return builtin_loop(layer, unrolled=unrolled)
    if type(layer) is layers.IntegerLookup:
        return {"lookup_table": _by_comparison(layer.lookup_table)}
    if getattr(layer, "data_format", None) != "channels_last":
        return {}
    if type(layer) is layers.UpSampling2D and layer.interpolation == "nearest":
        return {"call": lambda inputs: _enlarged(inputs, layer.size)}
    pools = {layers.MaxPooling3D: ops.max_pool, layers.AveragePooling3D: ops.average_pool}
    if type(layer) in pools:
        return {"call": lambda inputs: _in_two_passes(layer, pools[type(layer)], inputs)}
    return {}


def _by_comparison(table: tf.lookup.StaticHashTable) -> SimpleNamespace:
    """LiteRT's tables have text on one side. This one compares each number with every key."""
    keys, values = (x.numpy() for x in table.export())

    def lookup(x: tf.Tensor) -> tf.Tensor:
        same = tf.cast(x[..., None] == keys, tf.int32)
        # Place 0 is for numbers that match no key.
        place = tf.reduce_sum(same * tf.range(1, len(keys) + 1), -1)
        return tf.gather(tf.constant([table.default_value.numpy(), *values], tf.int64), place)

    return SimpleNamespace(lookup=lookup, size=lambda: tf.constant(len(keys), tf.int64))


def _enlarged(x: tf.Tensor, factors: tuple[int, int]) -> tf.Tensor:
    """One op, where Keras's six are slow and lose the shape if the batch is free."""
    sizes = [size * factor for size, factor in zip(ops.shape(x)[1:3], factors, strict=True)]
    return tf.image.resize(x, sizes, "nearest")


def _in_two_passes(layer: keras.Layer, pool: Any, x: tf.Tensor) -> tf.Tensor:
    """A maximum or mean over a box is one over each plane, and then one across the planes."""
    size, strides, channels = layer.pool_size, layer.strides, x.shape[-1]
    batch, depth, height, width, _ = ops.shape(x)
    y = ops.reshape(x, (-1, height, width, channels))
    y = pool(y, size[1:], strides[1:], layer.padding, "channels_last")
    _, height, width, _ = ops.shape(y)
    y = ops.reshape(y, (batch, depth, height * width, channels))
    y = pool(y, (size[0], 1), (strides[0], 1), layer.padding, "channels_last")
    return ops.reshape(y, (batch, ops.shape(y)[1], height, width, channels))
