"""Each rewrite happens where it should, and `export`'s own check sees that nothing else changes."""

import onnx
import pytest
from keras import layers as L

from keras_bn import BatchNorm
from keras_bn.folding.driver import fold_and_rewrite
from keras_bn_export import export
from keras_bn_export.speedups import speed_up
from tests.export.judge import assert_files_match, op_types
from tests.support import assert_same_outputs, chain, graph, sample

IMAGE = (8, 8, 4)


def rewritten(model):
    result = fold_and_rewrite(model, speed_up).model
    assert_same_outputs(model(sample(model)), result(sample(model)))
    return result


@pytest.mark.parametrize(
    ("make", "pool", "swaps"),
    [
        (lambda: L.Conv2D(2, 1), L.AveragePooling2D, True),
        (lambda: L.Conv2D(2, 1), L.MaxPooling2D, False),
        (lambda: L.Conv2D(2, 1, activation="relu"), L.AveragePooling2D, False),
        (lambda: L.Conv2D(2, 3), L.AveragePooling2D, False),
        (lambda: BatchNorm(name="positive"), L.MaxPooling2D, True),
        (BatchNorm, L.MaxPooling2D, False),
        (lambda: BatchNorm(axis=1), L.AveragePooling2D, False),
    ],
)
def test_pools_move_ahead_where_they_commute(make, pool, swaps):
    result = rewritten(chain(IMAGE, make(), pool(2), L.ReLU()))
    assert isinstance(result.layers[0], pool) == swaps


@pytest.mark.parametrize("size", [7, 8])
@pytest.mark.parametrize("window", [2, 3])
@pytest.mark.parametrize("other_reader", [False, True])
def test_strides_move_up_a_residual_block(size, window, other_reader):
    def connect(x):
        y = L.Conv2D(4, window, padding="same", activation="relu", name="wide")(x)
        y = L.ReLU()(L.Add()([x, BatchNorm()(L.Conv2D(4, 1)(y))]))
        return [L.Conv2D(2, 1, 2)(y), L.Conv2D(3, 1, 1 if other_reader else 2, "same")(y)]

    result = rewritten(graph((size, size, 4), connect))
    assert result.get_layer("wide").strides == ((1, 1) if other_reader else (2, 2))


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
