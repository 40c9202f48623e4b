"""A sample of the table for the default run, and what only whole models show."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L
from keras import ops

from keras_bn import BatchNorm
from keras_bn_export import export
from keras_bn_export.formats.onnx import kernels
from tests.export.judge import assert_files_match, op_types, run_onnx
from tests.export.ops import functions, layers, tensorflow_ops
from tests.export.ops.differential import differences, packs, trials
from tests.support import chain, graph

CASES = [*functions.FUNCTIONS, *layers.LAYERS, *tensorflow_ops.TENSORFLOW]
SAMPLE = {
    "float32": {"where", "floor", "greater", "log1p", "max", "one_hot", "reshape", "stft", "map"}
    | {"extract_patches", "CenterCrop", "Resizing", "HashedCrossing"},
    "int64": {"floor_divide", "mod", "less", "sum", "top_k", "pad", "right_shift"},
}


@pytest.mark.parametrize("dtype", SAMPLE)
def test_a_sample_of_the_table(dtype, tmp_path):
    found = trials([case for case in CASES if case.subject in SAMPLE[dtype]], dtype)
    assert {trial.case.subject for trial in found} == SAMPLE[dtype]
    assert [line for pack in packs(found) for line in differences(pack, "onnx", tmp_path)] == []


def test_a_feature_space_with_crosses_and_hashes(tmp_path, rng):
    kinds = {
        "age": "float_discretized",
        "city": "string_categorical",
        "id": "integer_hashed",
        "pay": "float_normalized",
    }
    table = {
        "age": rng.uniform(0, 90, (32, 1)).astype("float32"),
        "city": rng.choice(["Oslo", "Köln"], (32, 1)).astype(object),
        "id": rng.integers(-(2**31), 2**31, (32, 1), "int32"),
        "pay": rng.normal(size=(32, 1)).astype("float32"),
    }
    space = keras.utils.FeatureSpace(kinds, crosses=[("age", "city")], num_discretization_bins=4)
    space.adapt(tf.data.Dataset.from_tensor_slices(table).batch(32))
    model = keras.Model(space.get_inputs(), L.Dense(2)(BatchNorm()(space.get_encoded_features())))
    export(model, tmp_path)
    table["city"][0] = "Lima"
    assert_files_match(model, tmp_path, table)


def test_a_rounded_quotient_keeps_its_last_bit(tmp_path):
    """In float32, 41 * (1 / 41) is under 1."""
    export(graph((3,), lambda x: ops.floor(x / 41.0)), tmp_path)
    x = np.float32([[41, 82, 164]])
    served = tf.saved_model.load(str(tmp_path / "saved_model")).serve(x)
    assert (
        run_onnx(tmp_path / "model.onnx", x)[0].tolist() == [[1, 2, 4]] == served.numpy().tolist()
    )


def test_the_common_ops_stay_single_nodes(tmp_path):
    parts = [L.Conv2D(4, 3), L.ReLU(), L.MaxPooling2D(), L.GlobalMaxPooling2D(), L.Softmax()]
    export(chain((8, 8, 3), *parts), tmp_path, formats=["onnx"])
    moving = ("Transpose", "Flatten", "Reshape", "Squeeze")
    computing = [kind for kind in op_types(tmp_path / "model.onnx") if kind not in moving]
    assert len(computing) == len(parts), computing


def test_variables_inside_a_called_function_become_constants(tmp_path):
    """This rests on TensorFlow's private convert_variables_to_constants_v2_as_graph."""
    kernel = tf.Variable(np.arange(6, dtype="float32").reshape(3, 2))
    inner = tf.function(lambda x: x @ kernel).get_concrete_function(tf.TensorSpec((None, 3)))
    export(chain((3,), L.Lambda(lambda x: inner(x), (2,))), tmp_path, formats=["onnx"])
    assert run_onnx(tmp_path / "model.onnx", np.float32([[1, 0, 1]]))[0].tolist() == [[4, 6]]


def test_onnxruntime_still_lists_its_kernels():
    """The list comes from its private get_all_opkernel_def."""
    assert "tensor(float)" in kernels._kernels(18)["Conv", "T"]
    assert "tensor(int64)" not in kernels._kernels(18)["Conv", "T"]
