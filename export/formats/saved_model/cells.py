"""Keras's recurrent cells in as few TensorFlow ops a step as possible."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras import activations, layers, tree

from ..recurrent import Steps, Tensors, cell_weights, with_steps

# The gates' shares of one step's input, and the state before, give the state after.
_Step = Callable[[Sequence[tf.Tensor], tf.Tensor], tf.Tensor]
# A turn of a loop costs as much as several small ops, so each turn takes this many steps.
_BLOCK = 8
# Sequences are padded to whole blocks. Under this length that would cost more than it saves.
_SHORTEST_IN_BLOCKS = 4 * _BLOCK
# The fused LSTM stores seven values for each step and unit. With more than this many in a step,
# over all rows, that costs more than Keras's loop does where it has no mask to apply.
_WIDEST_FUSED = 2048


def _finals(histories: Tensors, lengths: tf.Tensor | None) -> Tensors:
    if lengths is None:
        return [history[-1] for history in histories]
    last = tf.stack([lengths - 1, tf.range(tf.size(lengths))], axis=1)
    return [tf.gather_nd(history, last) for history in histories]


def _fused_lstm(
    cell: keras.Layer, x: tf.Tensor, states: Tensors, lengths: tf.Tensor | None
) -> tuple[tf.Tensor, Tensors]:
    """TensorFlow has one op for all the steps of a standard LSTM, with the gates in this order."""
    kernel, recurrent_kernel, bias, _ = cell_weights(cell)
    no_peephole = tf.zeros(cell.units)
    result = tf.raw_ops.BlockLSTMV2(
        seq_len_max=tf.shape(x, tf.int64)[0],
        x=x,
        h_prev=states[0],
        cs_prev=states[1],
        w=tf.concat([kernel, recurrent_kernel], 0),
        b=bias,
        wci=no_peephole,
        wcf=no_peephole,
        wco=no_peephole,
    )
    return result.h, _finals([result.h, result.cs], lengths)


def _scan(
    step: _Step, x: tf.Tensor, shares: list[tuple[tf.Tensor, tf.Tensor]], h: tf.Tensor
) -> tf.Tensor:
    """The state after each step. `shares` has the kernels and biases that apply to the input."""
    time, batch, units = tf.shape(x)[0], tf.shape(x)[1], h.shape[-1]

    def in_blocks(size: int) -> tf.Tensor:
        turns = (time + size - 1) // size
        rows = tf.reshape(tf.pad(x, ((0, turns * size - time), (0, 0), (0, 0))), (-1, x.shape[-1]))
        inputs = [
            tf.reshape(tf.nn.bias_add(rows @ kernel, bias), (turns, size, batch, kernel.shape[1]))
            for kernel, bias in shares
        ]

        def turn(index: tf.Tensor, blocks: tf.TensorArray, h: tf.Tensor) -> tuple[object, ...]:
            block = []
            for parts in zip(*(tf.unstack(part[index], size) for part in inputs), strict=True):
                block.append(h := step(parts, h))
            return index + 1, blocks.write(index, tf.stack(block)), h

        start = (0, tf.TensorArray(x.dtype, turns), h)
        blocks = tf.while_loop(lambda index, *_: index < turns, turn, start)[1]
        return tf.reshape(blocks.stack(), (turns * size, batch, units))[:time]

    if x.shape[0] is None:
        y = tf.cond(time < _SHORTEST_IN_BLOCKS, lambda: in_blocks(1), lambda: in_blocks(_BLOCK))
    elif x.shape[0] < _SHORTEST_IN_BLOCKS:
        y = in_blocks(max(size for size in range(1, _BLOCK + 1) if x.shape[0] % size == 0))
    else:
        y = in_blocks(_BLOCK)
    return tf.ensure_shape(y, (*x.shape[:2], units))


def _gru(
    cell: keras.Layer, x: tf.Tensor, states: Tensors, lengths: tf.Tensor | None
) -> tuple[tf.Tensor, Tensors]:
    # The update gate is negated, to give the candidate's share: sigmoid(-a) = 1 - sigmoid(a).
    # A state that the gate holds then gathers no rounding errors.
    signs = tf.repeat([-1.0, 1.0, 1.0], cell.units)
    kernel, recurrent_kernel, bias, recurrent_bias = (
        tf.split(weight * signs, (2 * cell.units, cell.units), -1) for weight in cell_weights(cell)
    )

    def step(parts: Sequence[tf.Tensor], h: tf.Tensor) -> tf.Tensor:
        change, reset = tf.split(tf.sigmoid(parts[0] + h @ recurrent_kernel[0]), 2, 1)
        if cell.reset_after:
            past = reset * tf.nn.bias_add(h @ recurrent_kernel[1], recurrent_bias[1])
        else:
            past = (reset * h) @ recurrent_kernel[1]
        return h + change * (cell.activation(parts[1] + past) - h)

    shares = [(kernel[0], bias[0] + recurrent_bias[0]), (kernel[1], bias[1])]
    y = _scan(step, x, shares, states[0])
    return y, _finals([y], lengths)


def _simple_rnn(
    cell: keras.Layer, x: tf.Tensor, states: Tensors, lengths: tf.Tensor | None
) -> tuple[tf.Tensor, Tensors]:
    kernel, recurrent_kernel, bias, _ = cell_weights(cell)

    def step(parts: Sequence[tf.Tensor], h: tf.Tensor) -> tf.Tensor:
        return cell.activation(parts[0] + h @ recurrent_kernel)

    y = _scan(step, x, [(kernel, bias)], states[0])
    return y, _finals([y], lengths)


def _steps_for(cell: keras.Layer) -> Steps | None:
    """None for a cell that keeps Keras's own loop."""
    kind = type(cell)
    if getattr(cell, "compute_dtype", None) != "float32":
        return None
    if kind is layers.LSTMCell:
        gates = cell.activation, cell.recurrent_activation
        return _fused_lstm if gates == (activations.tanh, activations.sigmoid) else None
    if kind is layers.GRUCell:
        return _gru if cell.recurrent_activation is activations.sigmoid else None
    return _simple_rnn if kind is layers.SimpleRNNCell else None


def recurrent(layer: layers.RNN) -> dict[str, Any]:
    """The attributes that make `layer` run in the faster way, if there is one."""
    changes = with_steps(layer, _steps_for)
    if not changes or type(layer.cell) is not layers.LSTMCell or layer.unroll:
        return changes
    fused, own = changes["inner_loop"], layer.inner_loop

    def inner_loop(
        sequences: tf.Tensor, initial_state: Tensors, mask: Any, training: bool = False
    ) -> Any:
        if mask is not None:
            return fused(sequences, initial_state, mask, training)

        def through(loop: Callable[..., Any]) -> Callable[[], Tensors]:
            return lambda: tree.flatten(loop(sequences, initial_state, mask, training))

        narrow = tf.size(initial_state[0]) <= _WIDEST_FUSED
        last, outputs, *states = tf.cond(narrow, through(fused), through(own))
        return last, outputs, states

    return {"inner_loop": inner_loop}
