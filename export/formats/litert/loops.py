"""Recurrent layers in LiteRT's built-in ops.

Keras's loop keeps its steps in TensorFlow's tensor lists, which the converter takes only at a
fixed batch size. This one reads and writes plain tensors.
"""

from typing import Any

import keras
import tensorflow as tf
from keras import layers, ops, tree
from tensorflow.compiler.tf2xla.python.xla import dynamic_update_slice

from keras_bn.graph import call_parameters


def has_stock_loop(layer: keras.Layer) -> bool:
    return isinstance(layer, layers.RNN) and type(layer).inner_loop.__module__.startswith("keras.")


def builtin_loop(layer: layers.RNN, *, unrolled: bool) -> dict[str, Any]:
    """The attributes to replace on `layer`. Unrolled, the graph has each step's ops anew."""

    def inner_loop(
        sequences: tf.Tensor, initial_state: Any, mask: Any, training: Any = None
    ) -> Any:
        options = {"training": training} if "training" in call_parameters(layer.cell) else {}
        x, keep = _swapped(sequences), tree.flatten(mask)[0]
        keep = None if keep is None else _swapped(tf.cast(keep, tf.bool))
        length = ops.shape(x)[0]

        def advance(x_t: tf.Tensor, states: list[tf.Tensor]) -> list[tf.Tensor]:
            """The output, then the states."""
            nested = tree.pack_sequence_as(initial_state, states)
            flat: list[tf.Tensor] = tree.flatten(layer.cell(x_t, nested, **options))
            return flat

        def step(count: Any, carried: list[tf.Tensor]) -> list[tf.Tensor]:
            time = length - 1 - count if layer.go_backwards else count
            fresh = advance(tf.gather(x, time), carried[1:])
            if keep is None:
                return fresh
            # A masked step leaves the states as they are, and repeats the last output or is zero.
            idle = tf.zeros((), fresh[0].dtype) if layer.zero_output_for_mask else carried[0]
            keep_t = tf.gather(keep, time)
            return [_where(keep_t, *pair) for pair in zip(fresh, [idle, *carried[1:]], strict=True)]

        states = tree.flatten(initial_state)
        # Only the shape of this step is used, so it is not left in the file.
        output = advance(x[0], states)[0]
        first = [tf.zeros((ops.shape(sequences)[0], *ops.shape(output)[1:]), output.dtype), *states]
        run = _unrolled if unrolled else _looped
        (last, *states), outputs = run(step, length, first, layer.return_sequences)
        return last, outputs, tree.pack_sequence_as(initial_state, states)

    return {"inner_loop": inner_loop}


def _swapped(x: tf.Tensor) -> tf.Tensor:
    """The batch and time axes change places."""
    return tf.transpose(x, (1, 0, *range(2, len(x.shape))))


def _where(keep: tf.Tensor, new: tf.Tensor, old: tf.Tensor) -> tf.Tensor:
    return tf.where(keep[(..., *[None] * (len(new.shape) - len(keep.shape)))], new, old)


def _unrolled(step: Any, length: int, carried: list[tf.Tensor], every_output: bool) -> Any:
    outputs = []
    for count in range(length):
        carried = step(count, carried)
        outputs.append(carried[0])
    return carried, tf.stack(outputs, 1) if every_output else carried[0]


def _looped(step: Any, length: Any, carried: list[tf.Tensor], every_output: bool) -> Any:
    shapes = [x.shape for x in carried]

    def body(count: tf.Tensor, carried: list[tf.Tensor], outputs: list[tf.Tensor]) -> Any:
        carried = list(map(tf.ensure_shape, step(count, carried), shapes))
        place = tf.stack([count, *[0] * shapes[0].rank])
        return (
            count + 1,
            carried,
            [dynamic_update_slice(y, carried[0][None], place) for y in outputs],
        )

    room = [tf.zeros((length, *ops.shape(carried[0])), carried[0].dtype)]
    _, carried, outputs = tf.while_loop(
        lambda count, *_: count < length, body, (0, carried, room if every_output else [])
    )
    return carried, _swapped(outputs[0]) if every_output else carried[0]
