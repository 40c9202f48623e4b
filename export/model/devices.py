"""Run any model on the CPU, in the same form on every machine.

Keras picks ops by the devices it sees: cuDNN for recurrent layers, and channels-first kernels
that only a GPU or oneDNN has. A GPU also multiplies in TF32, which moves outputs by 5e-4.
"""

import contextlib
import inspect
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from keras import layers, ops

from keras_bn.graph import standing_in

_WINDOW_OPS = (
    *("convolution", "conv2d", "conv_transpose", "conv2d_transpose", "conv3d_transpose"),
    *("depthwise_conv2d", "separable_conv2d", "avg_pool", "max_pool"),
)
# Arguments that may have one entry for each axis of the input.
_BY_AXIS = ("strides", "dilations", "ksize", "output_shape", "padding")


@contextlib.contextmanager
def on_the_cpu() -> Iterator[None]:
    """Inside this block, models run and trace as on a plain CPU. Their settings do not change."""
    changes: list[tuple[Any, dict[str, Any]]] = [
        (module, {name: _channels_last(getattr(module, name)) for name in _WINDOW_OPS})
        for module in (tf.nn, tf.compat.v1.nn)
    ]
    changes += [(kind, {"inner_loop": layers.RNN.inner_loop}) for kind in (layers.LSTM, layers.GRU)]
    changes += [
        (kind, {"convolution_op": _convolution_op})
        for kind in (layers.Conv1D, layers.Conv2D, layers.Conv3D)
    ]
    with tf.device("/CPU:0"), standing_in(changes):
        yield


def _convolution_op(layer: layers.Conv2D, inputs: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """Keras compiles a channels-first convolution with XLA, but only if it sees no GPU."""
    first = layer.data_format == "channels_first"
    x = ops.moveaxis(inputs, 1, -1) if first else inputs
    padding = "valid" if layer.padding == "causal" else layer.padding
    y = ops.conv(x, kernel, list(layer.strides), padding, "channels_last", layer.dilation_rate)
    return ops.moveaxis(y, -1, 1) if first else y


def _channels_last(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    """`function`, computing a channels-first call between two transposes."""
    signature = inspect.signature(function)

    def call(*args: Any, **kwargs: Any) -> tf.Tensor:
        given = signature.bind(*args, **kwargs).arguments
        layout = given.get("data_format") or ""
        if not layout.startswith("NC"):
            return function(*args, **kwargs)
        rank, first = len(layout), next(iter(given))
        order = [0, *range(2, rank), 1]
        for name in given.keys() & _BY_AXIS:
            value = given[name]
            if tf.is_tensor(value):
                given[name] = tf.gather(value, order)
            elif isinstance(value, list | tuple) and len(value) == rank:
                given[name] = [value[axis] for axis in order]
        given |= {first: tf.transpose(given[first], order), "data_format": f"N{layout[2:]}C"}
        return tf.transpose(function(**given), [0, rank - 1, *range(1, rank - 1)])

    return call
