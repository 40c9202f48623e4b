"""Recurrent layers become each format's own ops, and stay right for every mask."""

import itertools

import keras
import numpy as np
import onnx
import onnx_ir as ir
import pytest
from keras import layers as L

from keras_bn_export import export
from tests.export.judge import assert_files_match
from tests.support import chain, randomised, sample

pytestmark = pytest.mark.filterwarnings("ignore:.*does not support masking")
CELLS = {"LSTM": L.LSTM, "GRU": L.GRU, "RNN": L.SimpleRNN}


def ops_in(folder):
    graph = ir.from_proto(onnx.load(folder / "model.onnx")).graph
    return [node.op_type for node in ir.traversal.RecursiveGraphIterator(graph)]


def every_mask(rng, steps=4):
    """Rows of three features, with each pattern of zeroed steps."""
    keep = np.array(list(itertools.product((0, 1), repeat=steps)))
    return (rng.normal(size=(len(keep), steps, 3)) * keep[..., None]).astype("float32")


def assert_right_at_any_length(model, folder, rng):
    export(model, folder)
    long = np.tile(every_mask(rng), (1, 9, 1))[:, :35]
    for x in (every_mask(rng), long, long[-1:, :1], np.zeros((2, 3, 3), "float32")):
        assert_files_match(model, folder, x)


@pytest.mark.parametrize(
    ("op", "masked"),
    [
        pytest.param(*case, marks=() if case == ("LSTM", True) else pytest.mark.thorough)
        for case in itertools.product(CELLS, (False, True))
    ],
)
def test_states_directions_and_masks(op, masked, tmp_path, rng):
    x = keras.Input((None, 3))
    steps = L.Masking()(x) if masked else x
    start = [L.Dense(2)(x[:, 0]) for _ in range(2 if op == "LSTM" else 1)]
    both = {"return_sequences": True, "return_state": True}
    outputs = [
        *CELLS[op](2, **both)(steps, initial_state=start),
        *CELLS[op](2, go_backwards=True, zero_output_for_mask=True, **both)(steps),
        *CELLS[op](2, go_backwards=True, return_state=True)(steps, initial_state=start),
        CELLS[op](2, zero_output_for_mask=True, use_bias=False, dropout=0.5)(steps),
    ]
    assert_right_at_any_length(randomised(keras.Model(x, outputs)), tmp_path, rng)
    assert ops_in(tmp_path).count(op) == 4
    assert "Loop" not in ops_in(tmp_path)
    assert ("TopK" in ops_in(tmp_path)) == masked


class Encoder(keras.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.parts = {"both": L.Bidirectional(L.GRU(2, return_sequences=True, reset_after=False))}
        self.last = L.Bidirectional(L.RNN(L.LSTMCell(2)), merge_mode="sum")

    def call(self, x):
        mask = keras.ops.any(x != 0, axis=-1)
        return self.last(self.parts["both"](x, mask=mask), mask=mask)


@pytest.mark.thorough
def test_bidirectional_inside_a_subclass_inside_a_nested_model(tmp_path, rng):
    assert_right_at_any_length(chain((None, 3), chain((None, 3), Encoder())), tmp_path, rng)
    assert [op for op in ops_in(tmp_path) if op in (*CELLS, "Loop")] == ["GRU"] * 2 + ["LSTM"] * 2


@pytest.mark.thorough
@pytest.mark.parametrize("op", CELLS)
def test_other_activations(op, tmp_path):
    x = keras.Input((5, 3))
    gates = {} if op == "RNN" else {"recurrent_activation": "hard_sigmoid"}
    names = ("relu", "linear", "softsign", "sigmoid", "hard_sigmoid")
    model = randomised(keras.Model(x, [CELLS[op](2, name, **gates)(x) for name in names]))
    export(model, tmp_path)
    assert_files_match(model, tmp_path, 3 * sample(model))
    assert ops_in(tmp_path).count(op) == len(names)


def test_large_kernels_and_unrolled_layers_are_single_ops(tmp_path):
    model = chain((40, 3), L.LSTM(40, return_sequences=True, unroll=True), L.GRU(40))
    export(model, tmp_path)
    assert_files_match(model, tmp_path, sample(model))
    assert ops_in(tmp_path) == ["Transpose", "LSTM", "Squeeze", "GRU", "Squeeze"]


def test_a_saved_lstm_is_right_on_few_rows_and_on_many(tmp_path):
    model = chain((5, 3), L.LSTM(40, return_sequences=True, go_backwards=True), L.LSTM(4))
    export(model, tmp_path)
    for rows in (1, 600):
        assert_files_match(model, tmp_path, sample(model, rows))
    assert b"BlockLSTMV2" in (tmp_path / "saved_model/saved_model.pb").read_bytes()


class Leaky(L.SimpleRNNCell):
    def call(self, x, states, training=False):
        y = 0.5 * (super().call(x, states)[0] + states[0])
        return y, [y]


OTHERS = {
    "own cell": lambda: L.RNN(Leaky(2), return_sequences=True),
    "stacked cells": lambda: L.RNN([L.GRUCell(2), L.LSTMCell(2)], go_backwards=True),
    "activation that ONNX lacks": lambda: L.LSTM(2, "silu", return_sequences=True),
    "float64": lambda: L.GRU(2, dtype="float64"),
}


@pytest.mark.thorough
@pytest.mark.parametrize("name", OTHERS)
def test_anything_else_is_a_right_loop(name, tmp_path, rng):
    assert_right_at_any_length(chain((None, 3), L.Masking(), OTHERS[name]()), tmp_path, rng)
    assert "Loop" in ops_in(tmp_path)


@pytest.mark.thorough
@pytest.mark.parametrize("length", [4, None])
def test_loops_without_a_mask_beside_rewritten_ops(length, tmp_path):
    convolutional = [L.Reshape((-1, 2, 1)), L.ConvLSTM1D(2, 1)]
    loop = L.LSTM(2, "gelu", return_sequences=True)
    model = chain((length, 3), L.Dense(2, "gelu"), loop, *convolutional)
    export(model, tmp_path)
    assert_files_match(model, tmp_path, sample(model))
    assert ops_in(tmp_path).count("Loop") == 2


@pytest.mark.thorough
def test_unrolled_backwards_layer_keeps_the_answer_of_keras(tmp_path, rng):
    layer = L.Bidirectional(L.SimpleRNN(2, return_sequences=True, unroll=True))
    model = chain((4, 3), L.Masking(), layer)
    export(model, tmp_path)
    assert_files_match(model, tmp_path, every_mask(rng))


def test_half_precision(tmp_path):
    model = chain((None, 3), L.Masking(), L.LSTM(2, dtype="mixed_float16"))
    export(model, tmp_path)
    assert_files_match(model, tmp_path, sample(model), 1e-2)
    assert "LSTM" in ops_in(tmp_path)
