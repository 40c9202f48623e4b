import json

import keras
import numpy as np
import onnx
import pytest
from keras import layers as L

from keras_bn import BatchNorm, InputError
from keras_bn_export import CheckFailed, export, verify
from keras_bn_export.formats.onnx import runtime
from keras_bn_models import cnn, load_data
from tests.export.judge import op_types, run_onnx
from tests.support import chain, lifelike

ONNX = {"formats": ["onnx"], "int8": True}


@pytest.fixture(scope="module")
def trained():
    keras.utils.set_random_seed(0)
    model, digits = cnn(), load_data()
    model.fit(digits.x_train[:2048], digits.y_train[:2048], verbose=0)
    return model, digits


def running(path):
    runtime.session(path, save_to=path.with_name("running.onnx"))
    return op_types(path.with_name("running.onnx"))


def test_a_classifier(trained, tmp_path):
    model, digits = trained
    report = export(model, tmp_path, data=digits.x_train[:600], **ONNX)
    assert (report.int8.calibration_rows, report.int8.judged_rows) == (300, 300)
    assert report.int8.size_ratio < 0.3
    assert "top-1 agreement" in str(report)
    assert json.loads((tmp_path / "report.json").read_text())["int8"]["speedup"].keys() == {
        "batch 1",
        "batch 64",
    }
    x, path = digits.x_test.astype("float32"), tmp_path / "model.int8.onnx"
    assert (run_onnx(path, x)[0].argmax(1) == np.argmax(model(x), 1)).mean() > 0.98
    weights = [onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer]
    assert max(np.abs(w).max() for w in weights if w.dtype == "int8") <= 64, "no saturation"
    assert running(path).count("QLinearConv") == 3
    exact = (tmp_path / "model.onnx").read_bytes()
    export(model, tmp_path, formats=["onnx"])
    assert not path.exists()
    assert len((tmp_path / "model.onnx").read_bytes()) == pytest.approx(len(exact), rel=0.001)


def test_data_that_will_not_do(trained, tmp_path):
    model, digits = trained
    for data, message in [
        (None, "needs real inputs"),
        (digits.x_test[:20], "20 rows of data are too few"),
        (digits.x_test / 255, "scaled differently"),
        (digits.x_test * 255.0, "scaled differently"),
    ]:
        with pytest.raises(InputError, match=message):
            export(model, tmp_path, data=data, **ONNX)


def test_kept_bns_and_hard_swish_run_in_int8(tmp_path, rng):
    x = rng.normal(size=(200, 8, 8, 4)).astype("float32")
    layers = [L.Conv2D(8, 3, activation="hard_silu"), L.Conv2D(8, 1, activation="relu")]
    layers += [BatchNorm(), L.Conv2D(4, 3, padding="same"), L.Flatten(), L.Dense(3)]
    report = export(
        lifelike(chain((8, 8, 4), *layers), x), tmp_path, data=x, int8_tolerance=0.1, **ONNX
    )
    assert report.int8.agreement is None
    found = [op for op in running(tmp_path / "model.int8.onnx") if op.startswith(("Q", "Deq"))][1:]
    assert found == ["QLinearConv", "QLinearAdd", "QLinearMul", *["QLinearConv"] * 3, "QGemm"]


def test_a_sensitive_layer_stays_in_float32(tmp_path, rng):
    """One feature is a thousand times the others, so eight bits lose those."""
    names = ("first", "second", "third", "fourth")
    model = chain((8,), *(L.Dense(8, kernel_initializer="orthogonal", name=n) for n in names))
    units = np.array([1000] + [1] * 7)
    model.layers[0].kernel.assign(model.layers[0].kernel / units[:, None])
    report = export(model, tmp_path, data=rng.normal(size=(400, 8)) * units, **ONNX)
    assert report.int8.float32_layers == ("first",)
    assert report.int8.error < 0.05
    assert running(tmp_path / "model.int8.onnx").count("QGemm") == 3


def test_a_missed_threshold_writes_nothing(saved, model, tmp_path, command, rng):
    x = rng.normal(size=(100, 4))
    with pytest.raises(CheckFailed, match="relative error.* on 50 held-out rows.*even with"):
        export(model, tmp_path / "out", data=x, int8_tolerance=1e-6, **ONNX)
    np.save(tmp_path / "x.npy", x)
    options = (
        "--int8",
        "--int8-tolerance",
        "1e-6",
        "--data",
        tmp_path / "x.npy",
        "--format",
        "onnx",
    )
    assert command("export", saved, "-o", tmp_path / "out", *options)[0] == 1
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("last", [L.Dense, lambda units: L.Conv1D(units, 1)])
def test_the_last_layer_gives_float32(tmp_path, rng, last):
    """One channel is 200 times the other, so a shared range would leave that a single level."""
    model = chain((6, 4), L.Conv1D(32, 1, activation="relu"), last(2))
    model.layers[-1].kernel.assign(model.layers[-1].kernel * np.float32([100, 0.5]))
    x, path = rng.normal(size=(400, 6, 4)).astype("float32"), tmp_path / "model.int8.onnx"
    export(model, tmp_path, data=x, **ONNX)
    wanted = np.asarray(model(x))
    assert (np.std(run_onnx(path, x)[0] - wanted, (0, 1)) < 0.03 * wanted.std((0, 1))).all()
    assert "QLinearConv" in running(path)


def test_an_average_pool_has_its_own_range_and_a_dead_channel_its_bias(tmp_path, rng):
    stack = [L.Conv2D(3, 1, activation="relu"), L.AveragePooling2D(16), L.Flatten(), L.Dense(2)]
    model, x = chain((32, 32, 2), *stack), rng.normal(size=(400, 32, 32, 2))
    stack[0].set_weights([np.reshape([1, 0, 1e-12, 0, 1, 0], (1, 1, 2, 3)), np.array([0, 0, 0.3])])
    assert export(model, tmp_path, data=x, int8_tolerance=0.1, **ONNX).int8.float32_layers == ()
    graph = onnx.load(tmp_path / "model.int8.onnx").graph
    stored = {t.name: onnx.numpy_helper.to_array(t) for t in graph.initializer}
    steps = [stored[node.input[1]] for node in graph.node if node.op_type == "QuantizeLinear"]
    assert steps[2] < steps[1] / 5
    assert "QLinearAveragePool" in running(tmp_path / "model.int8.onnx")


@pytest.mark.thorough
def test_masked_attention_and_shared_weights(tmp_path, rng):
    tokens, shared = keras.Input((8,), dtype="int32"), L.Dense(72, "relu")
    x = shared(shared(L.Embedding(20, 72, mask_zero=True)(tokens)))
    x = L.LayerNormalization()(L.Add()([x, L.MultiHeadAttention(2, 8)(x, x)]))
    model = keras.Model(tokens, L.Dense(3)(L.GlobalAveragePooling1D()(x)))
    data = rng.integers(1, 20, (400, 8)) * (np.arange(8) < rng.integers(2, 8, (400, 1)))
    report = export(model, tmp_path, data=data, int8_tolerance=0.1, **ONNX)
    assert report.int8.float32_layers == ()
    stored = onnx.load(tmp_path / "model.int8.onnx").graph.initializer
    assert [t.dims for t in stored if t.data_type == onnx.TensorProto.INT8].count([72, 72]) == 1


def test_a_model_with_nothing_to_quantise(tmp_path, rng):
    with pytest.raises(InputError, match="no Dense or Conv layer that int8 could speed up"):
        export(chain((4, 2), L.Conv1D(2, 3)), tmp_path, data=rng.normal(size=(64, 4, 2)), **ONNX)


def test_verify_judges_the_int8_file_on_new_data(model, tmp_path, rng):
    x = rng.normal(size=(400, 4))
    labels = np.argmax(model(x), 1)
    made = export(model, tmp_path, data=x, labels=labels, **ONNX).int8
    assert made.accuracy[0].original == 1
    assert "accuracy of scores: 100.00% ->" in str(made)
    assert verify(model, tmp_path, data=x, labels=labels).int8.measures == made.measures
    with pytest.raises(CheckFailed, match="model.int8.onnx is not accurate enough"):
        verify(model, tmp_path, data=x * 5)
