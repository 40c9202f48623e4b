"""The files do not depend on the machine's devices. No GPU is used: Keras's look-up is faked."""

import json

import keras
import numpy as np
import pytest
from keras import layers as L

from keras_bn_export.model import on_the_cpu
from tests.support import assert_same_outputs, chain, python, sample

FIRST = {"data_format": "channels_first"}
SCRIPT = """
import collections, json, sys, keras, onnx, tensorflow as tf
from keras import layers as L
from tensorflow.core.protobuf import saved_model_pb2
from keras_bn_export import export

if sys.argv[2] == "GPU":
    real, gpu = tf.config.list_logical_devices, tf.config.LogicalDevice("/device:GPU:0", "GPU")
    tf.config.list_logical_devices = lambda kind=None: [
        device for device in [*real(), gpu] if kind in (None, device.device_type)
    ]
first = {"data_format": "channels_first"}
images, steps = keras.Input((4, 8, 8)), keras.Input((5, 4))
layers = [L.Conv2D(4, 3, **first), L.DepthwiseConv2D(3, **first), L.SeparableConv2D(4, 3, **first)]
layers += [L.Conv2DTranspose(2, 3, **first)]
loops = [L.LSTM(3), L.Bidirectional(L.GRU(3)), L.GRU(3, use_cudnn=True)]
model = keras.Model([images, steps], [f(images) for f in layers] + [f(steps) for f in loops])
export(model, sys.argv[1])
assert loops[-1].use_cudnn is True and "inner_loop" in vars(L.GRU)
with open(sys.argv[1] + "/saved_model/saved_model.pb", "rb") as file:
    saved = saved_model_pb2.SavedModel.FromString(file.read())
nodes = [n for f in saved.meta_graphs[0].graph_def.library.function for n in f.node_def]
found = [n.op_type for n in onnx.load(sys.argv[1] + "/model.onnx").graph.node]
found += [n.op + n.attr["data_format"].s.decode() + n.device * ("GPU" in n.device) for n in nodes]
print(json.dumps(collections.Counter(found)))
"""


@pytest.mark.thorough
def test_a_machine_with_a_gpu_writes_the_same_files(tmp_path):
    found = []
    for device, onednn in (("CPU", "0"), ("GPU", "1")):
        process = python("-c", SCRIPT, tmp_path / device, device, TF_ENABLE_ONEDNN_OPTS=onednn)
        assert process.returncode == 0, process.stderr[-3000:]
        found.append(json.loads(process.stdout.splitlines()[-1]))
    assert found[0] == found[1]
    # BiasAdd has a channels-first kernel on every CPU.
    kinds = found[0].keys() - {"BiasAddNCHW"}
    assert not [op for op in kinds if "Cudnn" in op or "NCHW" in op or "GPU" in op]


@pytest.mark.parametrize(
    ("kind", "rank", "options"),
    [
        (L.Conv1D, 1, {"padding": "causal", "dilation_rate": 2}),
        (L.Conv2D, 2, {"strides": (2, 1), "groups": 2}),
        (L.Conv3D, 3, {}),
        (L.SeparableConv2D, 2, {"strides": 2}),
        (L.Conv1DTranspose, 1, {"strides": 2}),
        (L.Conv2DTranspose, 2, {"strides": (3, 2), "padding": "same"}),
        (L.Conv3DTranspose, 3, {"strides": (1, 2, 1)}),
    ],
)
def test_channels_first_equals_channels_last(kind, rank, options):
    sizes = (5, 6, 7)[:rank]
    last = chain((*sizes, 4), kind(2, 3, **options))
    first = chain((4, *sizes), kind(2, 3, **options, **FIRST))
    first.set_weights(last.get_weights())
    x = sample(last)
    with on_the_cpu():
        got = first(np.moveaxis(x, -1, 1))
    assert_same_outputs(last(x), keras.ops.moveaxis(got, 1, -1))
