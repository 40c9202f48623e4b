"""Hand the steps of a stock recurrent layer to a format's own, faster code.

That code only ever runs forwards over rows without gaps. Masks and `go_backwards` are dealt with
here: the steps that count are moved to the front of each row, and their results moved back.
"""

from collections.abc import Callable
from typing import Any, Protocol

import keras
import tensorflow as tf
from keras import layers, ops, tree

Tensors = list[tf.Tensor]


class Steps(Protocol):
    def __call__(
        self, cell: keras.Layer, x: tf.Tensor, states: Tensors, lengths: tf.Tensor | None
    ) -> tuple[tf.Tensor, Tensors]:
        """Run `cell` over `x`, of shape (time, batch, features), starting from `states`.

        Returns the output of every step, and each row's states after its `lengths` steps (1 or
        more), or after all. Outputs past a row's length are never read.
        """


def cell_weights(cell: keras.Layer) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor]:
    """A stock cell's kernel, recurrent kernel, and the bias that goes with each."""
    dtype = cell.compute_dtype
    kernel, recurrent_kernel = ops.cast(cell.kernel, dtype), ops.cast(cell.recurrent_kernel, dtype)
    zeros = tf.zeros(kernel.shape[1], dtype)
    bias = ops.cast(cell.bias, dtype) if cell.use_bias else zeros
    bias, recurrent_bias = (bias[0], bias[1]) if len(bias.shape) == 2 else (bias, zeros)
    return kernel, recurrent_kernel, bias, recurrent_bias


def _rows(x: tf.Tensor, indices: tf.Tensor) -> tf.Tensor:
    """Vectors of the 3-D `x`, by their place in its first two axes taken as one."""
    return tf.gather(tf.reshape(x, (-1, x.shape[-1])), indices)


def _unmasked(
    layer: layers.RNN, steps: Steps, x: tf.Tensor, states: Tensors
) -> tuple[tf.Tensor, tf.Tensor, Tensors]:
    x = tf.transpose(x, (1, 0, 2))
    y, finals = steps(layer.cell, x[::-1] if layer.go_backwards else x, states, None)
    return finals[0], tf.transpose(y, (1, 0, 2)), finals


def _masked(
    layer: layers.RNN, steps: Steps, x: tf.Tensor, states: Tensors, mask: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor, Tensors]:
    batch, time = tf.shape(x)[0], tf.shape(x)[1]
    row = tf.range(batch)[:, None]
    keep = tf.broadcast_to(tf.cast(tf.cast(mask, tf.bool), tf.int32), (batch, time))
    keep = keep[:, ::-1] if layer.go_backwards else keep
    taken = tf.cumsum(keep, axis=1)
    lengths = tf.maximum(taken[:, -1], 1)
    # Kept steps score above 0 and the others do not, and earlier ones score higher.
    longest = tf.maximum(tf.reduce_max(lengths), 1)
    order = tf.math.top_k(keep * time - tf.range(time), longest).indices
    order = time - 1 - order if layer.go_backwards else order
    y, finals = steps(layer.cell, _rows(x, tf.transpose(row * time + order)), states, lengths)
    # A masked step repeats the last output, or is zero. `shown` counts from 1, and 0 means zeros.
    shown = taken * keep if layer.zero_output_for_mask else taken
    outputs = _rows(tf.pad(y, ((1, 0), (0, 0), (0, 0))), shown * batch + row)
    last = tf.where(shown[:, -1:] > 0, finals[0], tf.zeros((), y.dtype))
    finals = [tf.where(taken[:, -1:] > 0, *pair) for pair in zip(finals, states, strict=True)]
    return last, tf.ensure_shape(outputs, (*x.shape[:2], y.shape[-1])), finals


def with_steps(
    layer: layers.RNN, steps_for: Callable[[keras.Layer], Steps | None]
) -> dict[str, Any]:
    """The attributes that make `layer` run `steps_for(its cell)`; none if that is None."""
    steps = steps_for(layer.cell)
    stock_loops = [kind.inner_loop for kind in (layers.RNN, layers.LSTM, layers.GRU)]
    if steps is None or type(layer).inner_loop not in stock_loops:
        return {}
    original, cell = layer.inner_loop, layer.cell
    # Unrolled, Keras zeroes these outputs by the mask without reversing it. Its answer stands.
    unreversed_mask = layer.unroll and layer.go_backwards and layer.zero_output_for_mask

    def inner_loop(
        sequences: tf.Tensor, initial_state: Tensors, mask: Any, training: bool = False
    ) -> Any:
        first = tree.flatten(mask)[0]
        drops = training and (cell.dropout or cell.recurrent_dropout)
        odd_mask = first is not None and (len(first.shape) != 2 or unreversed_mask)
        if drops or odd_mask or len(sequences.shape) != 3:
            return original(sequences, initial_state, mask, training)
        x = ops.cast(sequences, cell.compute_dtype)
        x = tf.ensure_shape(x, (None, None, cell.kernel.shape[0]))
        if first is None:
            return _unmasked(layer, steps, x, initial_state)
        return _masked(layer, steps, x, initial_state, first)

    return {"inner_loop": inner_loop}
