"""Large weights take a way round the converter, and the file's axes have honest names."""

import keras
import numpy as np
import onnx
import pytest
import tensorflow as tf
from keras import layers as L
from keras import ops

from keras_bn_export import export
from keras_bn_export.formats.onnx.runtime import session
from tests.export.judge import assert_files_match, run_onnx
from tests.support import assert_same_outputs, chain, sample

WORDS = [f"word number {index}" for index in range(9000)]


def test_large_weights_inside_a_loop_end_up_in_the_one_file(tmp_path):
    model = chain((None, 3), L.GRU(150, "silu", reset_after=False))
    export(model, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {
        "model.onnx",
        "report.json",
        "saved_model",
    }
    assert_files_match(model, tmp_path, sample(model))


class Names(keras.Layer):
    def call(self, x):
        return tf.gather(tf.constant(WORDS), tf.cast(tf.abs(tf.sign(x)), "int32"))

    def compute_output_spec(self, x):
        return keras.KerasTensor(x.shape, "string")


def test_a_large_constant_of_text(tmp_path):
    export(chain((2,), Names()), tmp_path, formats=["onnx"])
    (names,) = run_onnx(tmp_path / "model.onnx", np.array([[0, 3]], "float32"))
    assert names.tolist() == [WORDS[:2]]


def test_a_full_disk_under_onnxruntime_is_an_os_error(tmp_path):
    resource = pytest.importorskip("resource")
    export(chain((300,), L.Dense(300)), tmp_path, formats=["onnx"])
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises(OSError, match="in full"):
            session(tmp_path / "model.onnx", save_to=tmp_path / "a.onnx", weights_to="a.data")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def first_axes(path):
    graph = onnx.load(path).graph
    return [end.type.tensor_type.shape.dim[0].dim_param for end in (*graph.input, *graph.output)]


def test_the_rows_of_one_input_are_the_batch(tmp_path):
    export(chain((4,), L.Dense(2, "softmax")), tmp_path, formats=["onnx"])
    assert first_axes(tmp_path / "model.onnx") == ["batch", "batch"]


def test_inputs_may_differ_in_their_rows(tmp_path):
    a, b = keras.Input((4,), name="a"), keras.Input((4,), name="b")
    model = keras.Model([a, b], ops.tanh(b * 2) @ ops.transpose(ops.tanh(a * 2)))
    export(model, tmp_path, formats=["onnx"])
    assert first_axes(tmp_path / "model.onnx") == ["a_batch", "b_batch", "b_batch"]
    x = [sample(model, 3)[0], sample(model, 2)[1]]
    assert_same_outputs(model(x), run_onnx(tmp_path / "model.onnx", x))
