"""Keras's recurrent cells as ONNX's LSTM, GRU and RNN."""

from typing import Any, NamedTuple

import keras
import tensorflow as tf
from keras import activations, layers

from ..recurrent import Steps, Tensors, cell_weights
from .native import native

# Each cell's op, and where Keras keeps each of the gates that the op lists.
_OPS = {
    layers.LSTMCell: ("LSTM", (0, 3, 1, 2)),
    layers.GRUCell: ("GRU", (0, 1, 2)),
    layers.SimpleRNNCell: ("RNN", (0,)),
}


class _Activation(NamedTuple):
    name: str
    alpha: tuple[float, ...] = ()
    beta: tuple[float, ...] = ()


_ACTIVATIONS = {
    activations.tanh: _Activation("Tanh"),
    activations.sigmoid: _Activation("Sigmoid"),
    activations.relu: _Activation("Relu"),
    activations.softsign: _Activation("Softsign"),
    activations.linear: _Activation("Affine", (1.0,), (0.0,)),
    activations.hard_sigmoid: _Activation("HardSigmoid", (1 / 6,), (0.5,)),
}


def _functions(cell: keras.Layer) -> list[Any]:
    """The cell's activations, in the order of the op's `activations`."""
    if type(cell) is layers.SimpleRNNCell:
        return [cell.activation]
    repeats = 2 if type(cell) is layers.LSTMCell else 1
    return [cell.recurrent_activation, *[cell.activation] * repeats]


def _attributes(cell: keras.Layer) -> dict[str, Any]:
    used = [_ACTIVATIONS[function] for function in _functions(cell)]
    attributes = {
        "hidden_size": cell.units,
        "activations": [activation.name for activation in used],
        "activation_alpha": [alpha for activation in used for alpha in activation.alpha],
        "activation_beta": [beta for activation in used for beta in activation.beta],
        "linear_before_reset": int(type(cell) is layers.GRUCell and cell.reset_after),
    }
    return {name: value for name, value in attributes.items() if value}


def _is_zeros(state: tf.Tensor) -> bool:
    """The ops start from zeros by themselves, which spares the nodes that find the batch size."""
    return bool(state.op.type == "Fill" and tf.get_static_value(state.op.inputs[1]) == 0)


def _steps(
    cell: keras.Layer, x: tf.Tensor, states: Tensors, lengths: tf.Tensor | None
) -> tuple[tf.Tensor, Tensors]:
    op_type, gates = _OPS[type(cell)]

    def arranged(weight: tf.Tensor) -> tf.Tensor:
        parts = tf.split(tf.transpose(weight), len(gates))
        return tf.expand_dims(tf.concat([parts[gate] for gate in gates], 0), 0)

    kernel, recurrent_kernel, *biases = map(arranged, cell_weights(cell))
    starts = [None if _is_zeros(state) else tf.expand_dims(state, 0) for state in states]
    state_shape = (1, x.shape[1], cell.units)
    y, *finals = native(
        op_type,
        [x, kernel, recurrent_kernel, tf.concat(biases, 1), lengths, *starts],
        [(x.shape[0], *state_shape), *[state_shape] * len(states)],
        **_attributes(cell),
    )
    return tf.squeeze(y, 1), [tf.squeeze(final, 0) for final in finals]


def steps_for(cell: keras.Layer) -> Steps | None:
    """None for a cell that must stay a Loop. onnxruntime runs these ops in float32 only."""
    known = type(cell) in _OPS and all(f in _ACTIVATIONS for f in _functions(cell))
    return _steps if known and cell.compute_dtype != "float64" else None
