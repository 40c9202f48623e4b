"""Layers that a format spells in its own way still give Keras's answers."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L
from keras import ops
from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

from keras_bn import InputError
from keras_bn_export import export
from keras_bn_export.formats.tracing import all_nodes
from tests.export.judge import assert_files_match, op_types
from tests.support import chain, graph, sample


def operations(model, folder):
    """The ops of the ONNX file and of the SavedModel, both checked."""
    export(model, folder)
    assert_files_match(model, folder, sample(model))
    saved = SavedModel.FromString((folder / "saved_model/saved_model.pb").read_bytes())
    nodes = all_nodes(saved.meta_graphs[0].graph_def)
    return op_types(folder / "model.onnx"), [node.op for node in nodes]


@pytest.mark.parametrize("length", [5, None])
def test_attention_is_matrix_products(length, tmp_path):
    def connect(x):
        x = L.LayerNormalization()(x + L.MultiHeadAttention(2, 3)(x, x, use_causal_mask=True))
        x = L.MultiHeadAttention(2, 3, 4, dropout=0.1, use_bias=False)(x, x[:, 1:])
        return L.Dense(3, "softmax")(L.Dense(5, "relu")(x))

    in_onnx, in_tensorflow = operations(graph((length, 4), connect), tmp_path)
    assert "Einsum" not in in_onnx
    assert in_onnx.count("LayerNormalization") == 1
    assert in_tensorflow.count("MatMul") == 10


def test_other_einsums_are_left_alone(tmp_path):
    def connect(x):
        return [
            L.EinsumDense("...c,cd->...d", 2, "tanh", "d")(x),
            L.EinsumDense("abc,cde->abde", (3, 2, 2), bias_axes="e")(x),
            L.EinsumDense("abc,cd->abd", (3, 2), bias_axes="bd")(x),
            L.EinsumDense("abc,bcd->abd", (3, 3))(x),
            L.EinsumDense("abc,bcd->ad", 2, bias_axes="d")(x),
            *(ops.einsum(e, x, x + 1) for e in ("abc,adb->adc", "abc,abd->adc", "abc,abc->ab")),
            ops.einsum("abb,abd->ad", x, x),
        ]

    operations(graph((3, 3), connect), tmp_path)


def test_layer_normalization_of_every_kind(tmp_path):
    options = [{"scale": False}, {"center": False, "epsilon": 1}, {"axis": 1}, {"axis": [1, 2]}]
    model = graph((3, 4), lambda x: [L.LayerNormalization(**o)(x) for o in options])
    assert operations(model, tmp_path)[0].count("LayerNormalization") == 2


def test_upsampling_is_one_op(tmp_path):
    def connect(x):
        kinds = [(2, "nearest"), ((4, 1), "bilinear"), ((3, 7), "nearest")]
        return [L.UpSampling2D(size, interpolation=how)(x) for size, how in kinds]

    in_onnx, in_tensorflow = operations(graph((None, None, 2), connect), tmp_path)
    assert in_onnx.count("Resize") == in_tensorflow.count("ResizeNearestNeighbor") == 2


@pytest.mark.parametrize("size", [4, None])
def test_transposed_convolutions(size, tmp_path):
    windows = [(2, 2), (4, 2), (6, 2), (6, 3), (3, 2)]

    def connect(x):
        return [
            L.Conv2DTranspose(3, *window, padding, activation="tanh")(x)
            for window in windows
            for padding in ("same", "valid")
        ]

    in_onnx, in_tensorflow = operations(graph((size, 5, 2), connect), tmp_path)
    assert in_tensorflow.count("DepthToSpace") == 8
    assert size is None or "Add" not in in_onnx


def test_one_channel_needs_no_transpose(tmp_path):
    model = chain((6, 5, 1), L.Conv2D(2, 3), L.Conv2D(1, 3))
    assert operations(model, tmp_path)[0] == ["Reshape", "Conv", "Conv", "Reshape"]


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_an_embedding_is_one_gather(dtype, tmp_path):
    model = chain((3,), L.Embedding(5, 2), dtype=dtype)
    assert operations(model, tmp_path)[0] == ["Gather"]
    assert_files_match(model, tmp_path, np.array([[-5, -1, 4]], dtype))


def test_a_rounded_quotient_stays_a_division(tmp_path):
    model = graph((50,), lambda x: ops.floor(x / 41.0))
    export(model, tmp_path)
    assert_files_match(model, tmp_path, 41 * np.arange(50, dtype="float32")[None])


@pytest.mark.parametrize(("kind", "says"), [("onnx", "ONNX|Python"), ("saved_model", "Python")])
def test_a_call_into_python_is_refused(kind, says, tmp_path):
    def negated(x):
        return tf.ensure_shape(tf.numpy_function(np.negative, [x], x.dtype, False), x.shape)

    model = keras.Sequential([keras.Input((2,)), L.Lambda(negated, (2,))])
    with pytest.raises(InputError, match=says):
        export(model, tmp_path, formats=[kind])
