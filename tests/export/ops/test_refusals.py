"""A refusal names the layer at fault, the cause, and a remedy that works."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L
from keras import ops

from keras_bn import InputError
from keras_bn_export import export
from tests.support import chain, graph


def odd(x):
    return tf.math.lgamma(x * x + 1)


class Block(keras.Layer):
    """Has sublayers on both sides of its own op."""

    def __init__(self, function, **kwargs):
        super().__init__(**kwargs)
        self.function = function
        self.parts = {"first": L.Dense(3, name="first"), "last": L.Dense(3, name="last")}

    def call(self, x):
        return self.parts["last"](self.function(self.parts["first"](x)))


class Cell(L.SimpleRNNCell):
    def call(self, x, states, training=False):
        y, states = super().call(x, states, training=training)
        return odd(y), states


def nested(layer):
    """Folding flattens the inner model, so its name is in no path."""
    inner = keras.Sequential([keras.Input((2, 3)), L.Dense(3), layer, L.Dense(3)], name="inner")
    return chain((2, 3), L.Dense(3), inner, L.Dense(3))


MODELS = {
    r"Layer 'block' \(Block\).*Lgamma": lambda: nested(Block(odd, name="block")),
    r"Layer 'block/odd' \(Lambda\).*Lgamma": lambda: nested(
        Block(L.Lambda(odd, name="odd"), name="block")
    ),
    r"Layer 'loop/cell' \(Cell\).*Lgamma": lambda: nested(L.RNN(Cell(3, name="cell"), name="loop")),
    r"The operation Lgamma in 'functional.*Lgamma": lambda: graph(
        (3,), lambda x: L.Dense(2)(ops.lgamma(x * x + 1))
    ),
    # The first Lambda uses the same op, in a way that converts.
    r"Layer 'second' \(Lambda\).*Bitcast.*bits of one dtype": lambda: chain(
        (3,),
        L.Lambda(lambda x: ops.copysign(2.0, x)),
        L.Lambda(lambda x: tf.bitcast(x, tf.int32), name="second"),
    ),
}


@pytest.mark.parametrize("message", MODELS)
def test_the_innermost_layer_is_named(message, tmp_path):
    with pytest.raises(InputError, match=message + r".*\n.*--format saved_model"):
        export(MODELS[message](), tmp_path, formats=["onnx"])


def test_both_remedies_for_text_work(tmp_path):
    hashing, rest = L.Hashing(5, name="hash"), L.Embedding(5, 2)
    model = chain((2,), hashing, rest, dtype="string")
    with pytest.raises(InputError, match=r"'hash'.*cannot hash strings.*\n.*saved_model.*before"):
        export(model, tmp_path, formats=["onnx"])
    export(model, tmp_path, formats=["saved_model"])
    export(chain((2,), rest, dtype="int64"), tmp_path, formats=["onnx"])


def test_python_code_is_not_sent_to_another_format(tmp_path):
    def in_python(x):
        return tf.ensure_shape(tf.numpy_function(np.tanh, [x], x.dtype), x.shape)

    model = chain((3,), L.Lambda(in_python, name="python"))
    with pytest.raises(InputError, match=r"'python'.*into Python.*\nWrite that layer with keras"):
        export(model, tmp_path, formats=["onnx"])


def test_a_layer_that_cannot_be_traced_is_named(tmp_path):
    model = nested(L.Lambda(lambda x: ops.array(np.tanh(x)), (2, 3), name="numpy"))
    with pytest.raises(InputError, match=r"'numpy' \(Lambda\) cannot be traced.*numpy array"):
        export(model, tmp_path, formats=["onnx"])
