"""The ONNX file has the ops that onnxruntime runs fastest."""

import onnx
from keras import layers as L

from keras_bn import BatchNorm
from keras_bn_export import export
from tests.export.judge import assert_files_match, op_types
from tests.support import chain, graph, sample

IMAGE = (8, 8, 4)


def operations(model, folder):
    export(model, folder)
    assert_files_match(model, folder, sample(model))
    return op_types(folder / "model.onnx")


def test_dense_layers_become_gemms(tmp_path):
    model = chain((4,), L.Dense(5, "relu"), BatchNorm(), L.Dense(2))
    assert operations(model, tmp_path) == ["Gemm", "Relu", "Gemm"]


def test_conv1d_stays_four_dimensional(tmp_path):
    def connect(x):
        x = L.ReLU()(BatchNorm()(L.Conv1D(4, 3, padding="same")(x)))
        x = L.Concatenate()([x, x + L.Conv1D(4, 3, padding="causal")(x)])
        return L.GlobalAveragePooling1D()(L.MaxPooling1D()(x))

    found = operations(graph((9, 4), connect), tmp_path)
    assert [op for op in found if "queeze" in op or op == "Transpose"] in (
        ["Unsqueeze", "Transpose"],
        ["Transpose", "Unsqueeze"],
    )


def test_kept_bns_activations_and_pools_are_single_nodes(tmp_path):
    gate = L.Conv2D(4, 1, activation="hard_sigmoid")
    layers = [gate, L.Conv2D(4, 1, activation="relu"), BatchNorm(), L.Conv2D(4, 3, 1, "same")]
    pools = [L.ReLU(), L.ZeroPadding2D(), L.MaxPooling2D(3, 2), L.GlobalAveragePooling2D()]
    assert operations(chain(IMAGE, *layers, *pools), tmp_path) == [
        *("Transpose", "Conv", "HardSigmoid", "Conv", "Relu", "BatchNormalization", "Conv", "Relu"),
        *("MaxPool", "GlobalAveragePool", "Flatten"),
    ]
    assert [opset.domain for opset in onnx.load(tmp_path / "model.onnx").opset_import] == [""]


def test_gelu_has_the_form_that_onnxruntime_fuses(tmp_path):
    assert operations(chain((4,), L.Activation("gelu")), tmp_path) == [
        "Div",
        "Erf",
        "Add",
        "Mul",
        "Mul",
    ]
