"""Runs exported files without the product's verifier."""

import keras
import numpy as np
import onnx
import onnxruntime
import tensorflow as tf

from keras_bn_export.model import on_the_cpu
from tests.support import assert_same_outputs


def run_onnx(path, x):
    session = onnxruntime.InferenceSession(path)
    names = [port.name for port in session.get_inputs()]
    return session.run(None, dict(zip(names, keras.tree.flatten(x), strict=True)))


def assert_files_match(model, folder, x, tolerance=2e-5):
    tensors = keras.tree.map_structure(tf.constant, x)
    with on_the_cpu():
        wanted = model(tensors, training=False)
    loaded = tf.saved_model.load(str(folder / "saved_model"))
    served = loaded.serve(tensors)
    keras.tree.assert_same_structure(wanted, served)
    assert_same_outputs(wanted, served, tolerance)
    assert_same_outputs(wanted, run_onnx(folder / "model.onnx", x), tolerance)
    proto = onnx.load(folder / "model.onnx")
    onnx.checker.check_model(proto)
    assert {node.domain for node in proto.graph.node} <= {"", "ai.onnx.ml"}


def op_types(path):
    return [node.op_type for node in onnx.load(path).graph.node]


def damage(source, target, shape, change):
    """Copy an ONNX file, with `change` applied to its first weight of this shape."""
    proto = onnx.load(source)
    tensor = next(t for t in proto.graph.initializer if tuple(t.dims) == shape)
    array = np.array(onnx.numpy_helper.to_array(tensor))
    change(array)
    tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    onnx.save(proto, target)
    return target
