"""LiteRT files, run here without the product's reader."""

import sys

import keras
import numpy as np
import pytest
import tensorflow as tf
import tf_keras
from ai_edge_litert.interpreter import Interpreter
from keras import layers as L

from keras_bn import BatchNorm, InputError
from keras_bn_export import CheckFailed, export, verify
from keras_bn_export.formats.litert.flatbuffer import ops_in
from tests.support import assert_same_outputs, chain, graph, lifelike, randomised, sample


def run(path, x):
    """By position, as most programs do. The second run shows any state that the first left."""
    runtime = Interpreter(model_content=path.read_bytes())
    pairs = list(zip(runtime.get_input_details(), keras.tree.flatten(x), strict=True))
    for details, array in pairs:
        runtime.resize_tensor_input(details["index"], array.shape, strict=True)
    runtime.allocate_tensors()
    for _ in range(2):
        for details, array in pairs:
            runtime.set_tensor(details["index"], array)
        runtime.invoke()
    return [runtime.get_tensor(details["index"]) for details in runtime.get_output_details()]


def op_names(path):
    return [name for name, _ in ops_in(path.read_bytes())]


def padded(model):
    x = sample(model, batch=5, free=11)
    for array in keras.tree.flatten(x):
        array[0, -2:], array[1, :1] = 0, 0
    return x


def assert_exports(model, folder, tolerance=1e-5):
    report, x = export(model, folder, formats=["litert"]), padded(model)
    assert_same_outputs(model(x, training=False), run(folder / "model.tflite", x), tolerance)
    assert "CUSTOM" not in op_names(folder / "model.tflite")
    return report


def test_a_bn_after_a_relu_leaves_no_op(tmp_path):
    assert_exports(chain((6,), L.Dense(5, "relu"), BatchNorm(), L.Dense(2, "softmax")), tmp_path)
    assert op_names(tmp_path / "model.tflite") == ["FULLY_CONNECTED"] * 2 + ["SOFTMAX"]


def with_state(x):
    return L.LSTM(3, return_state=True)(x, initial_state=L.LSTM(3, return_state=True)(x)[1:])


STEPS = {"return_sequences": True}
MODELS = {
    "augmentation": lambda: chain((8, 8, 3), L.RandomRotation(0.1), L.Conv2D(2, 3), BatchNorm()),
    "free sizes": lambda: chain((None, None, 3), L.Conv2D(2, 3, 2, "same"), L.UpSampling2D((3, 2))),
    "3D pools": lambda: chain((5, 4, 6, 2), L.MaxPooling3D(2, 1), L.AveragePooling3D(3, 2, "same")),
    "lookup": lambda: chain((3,), L.IntegerLookup(vocabulary=[3, 1]), dtype="int64"),
    "masked": lambda: chain((None, 4), L.Masking(), L.Bidirectional(L.GRU(3, **STEPS))),
    "states": lambda: graph((5, 4), with_state),
    "cells": lambda: chain((5, 4), L.RNN([L.LSTMCell(2), L.GRUCell(3)], go_backwards=True)),
    "images in time": lambda: chain((3, 5, 5, 2), L.ConvLSTM2D(2, 3, **STEPS)),
}


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[] if n == "masked" else pytest.mark.thorough) for n in MODELS]
)
def test_free_axes_stay_free(name, tmp_path):
    """Layers that return sequences need TensorFlow's private `dynamic_update_slice`."""
    assert not any("fixed" in note for note in assert_exports(MODELS[name](), tmp_path).notes)


def test_ends_have_the_models_names_and_order(tmp_path):
    inputs = [keras.Input((size,), name=name) for size, name in enumerate(["z", "a b", "m"], 2)]
    outputs = [L.Dense(index + 1, name=f"y{9 - index}")(inputs[index % 3]) for index in range(4)]
    assert_exports(randomised(keras.Model(inputs, outputs)), tmp_path)
    (signature,) = Interpreter(str(tmp_path / "model.tflite")).get_signature_list().values()
    assert set(signature["inputs"]) == {"z", "ax20b", "m"}
    assert set(signature["outputs"]) == {"y9", "y8", "y7", "y6"}


@pytest.mark.thorough
@pytest.mark.parametrize("policy", ["mixed_float16", "mixed_bfloat16"])
def test_half_precision_becomes_float32(policy, tmp_path):
    keras.config.set_dtype_policy(policy)
    model = chain((4, 3), L.Conv1D(3, 2, activation="gelu"), BatchNorm(), L.LSTM(2))
    assert "computes in float32" in " ".join(assert_exports(model, tmp_path, 3e-2).notes)


def test_an_op_that_needs_a_fixed_batch(tmp_path):
    """tf-keras's own loop, which a time-major layer keeps, converts only at a known size."""
    x = tf_keras.Input((4, 3), name="x")
    y = tf_keras.layers.SimpleRNN(2, time_major=True)(tf.transpose(x, (1, 0, 2)))
    old = tf_keras.Model(x, y)
    assert "takes x of shape (1, 4, 3)" in export(old, tmp_path, formats=["litert"]).notes[-1]
    row = np.ones((1, 4, 3), "float32")
    assert_same_outputs(old(row), run(tmp_path / "model.tflite", row))


def test_an_op_that_litert_lacks(tmp_path):
    model = chain((5, 5, 1), L.Resizing(3, 4, "bicubic", name="shrink"))
    with pytest.raises(InputError, match="Layer 'shrink'.*no built-in op for ResizeBicubic"):
        export(model, tmp_path / "out", formats=["litert"])
    assert not (tmp_path / "out").exists()


def test_without_the_runtime(model, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ai_edge_litert", None)
    with pytest.raises(InputError, match=r"keras-bn\[litert\]"):
        export(model, tmp_path, formats=["litert"])


def convert(model, shape, path):
    """As another exporter might: with fixed sizes, and without a signature."""
    function = tf.function(model).get_concrete_function(tf.TensorSpec(shape))
    path.write_bytes(tf.lite.TFLiteConverter.from_concrete_functions([function]).convert())
    return path


@pytest.mark.parametrize("batch", [1, 2, None])
def test_verify_takes_other_exporters_files(batch, tmp_path):
    model = chain((None, 3), L.Conv1D(4, 2), L.GlobalAveragePooling1D(), L.Dense(3, "softmax"))
    path = convert(model, (batch, 6, 3), tmp_path / "other.tflite")
    verify(model, path)
    model.layers[0].kernel.assign(model.layers[0].kernel * 1.01)
    with pytest.raises(CheckFailed):
        verify(model, path)


def test_verify_refuses_what_does_not_fit(tmp_path):
    (tmp_path / "cut.tflite").write_bytes(b"\0" * 40)
    model = chain((5,), L.ReLU())
    for path in (
        tmp_path / "cut.tflite",
        convert(chain((4,), L.ReLU()), (1, 4), tmp_path / "a.tflite"),
    ):
        with pytest.raises(CheckFailed, match="does not load"):
            verify(model, path)


def export_int8(model, folder, x, **options):
    return export(model, folder, formats=["litert"], data=x, int8=True, **options)


@pytest.mark.parametrize("recurrent", [False, pytest.param(True, marks=pytest.mark.thorough)])
def test_int8(recurrent, tmp_path, rng):
    x = rng.uniform(-1, 1, (300, 6, 3)).astype("float32")
    summary = L.LSTM(8) if recurrent else L.GlobalAveragePooling1D()
    model = chain((None, 3), L.Conv1D(8, 3, activation="relu"), BatchNorm(), summary, L.Dense(4))
    report = export_int8(lifelike(model, x), tmp_path, x, int8_tolerance=0.15)
    path = tmp_path / "model.int8.tflite"
    assert not any(floats for _, floats in ops_in(path.read_bytes()))
    assert ("(None, 6, 3)" in str(report)) == recurrent
    runtime = Interpreter(str(path))
    (scale, zero), (out_scale, out_zero) = (
        side[0]["quantization"]
        for side in (runtime.get_input_details(), runtime.get_output_details())
    )
    (y,) = run(path, np.clip(np.rint(x / scale) + zero, -128, 127).astype("int8"))
    assert_same_outputs(model(x), (y.astype("float32") - out_zero) * out_scale, 0.1)
    verify(model, tmp_path, data=x)


def test_int8_is_behind_the_gate(model, tmp_path, rng):
    x = rng.normal(size=(300, 4)).astype("float32")
    with pytest.raises(CheckFailed) as failure:
        export_int8(lifelike(model, x), tmp_path / "out", x, int8_tolerance=1e-6)
    assert failure.value.stage == "int8"
    assert not (tmp_path / "out").exists()


def test_int8_says_what_stays_float(tmp_path, rng):
    x = rng.uniform(-1, 1, (300, 4)).astype("float32")
    report = export_int8(chain((4,), L.Dense(8, "elu"), L.Dense(2)), tmp_path, x)
    assert "only floats for ELU" in str(report)
