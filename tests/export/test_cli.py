import json
import sys
import zipfile

import h5py
import keras
import numpy as np
import pytest
from keras import layers as L

from keras_bn_export import data
from tests import fashion
from tests.support import chain, graph, python

CUSTOM = """import keras
class Double(keras.Layer):
    def call(self, x):
        return 2 * x
"""


@pytest.fixture
def refused(command, tmp_path):
    def run(model, *arguments, says):
        status, out, err = command("export", model, "-o", tmp_path / "out", *arguments)
        message = err[err.index("error:") :]
        assert (status, out) == (2, "")
        assert all(words in message for words in says), message
        assert len(message.splitlines()) <= 3
        assert not (tmp_path / "out").exists()

    return run


def test_a_real_process_prints_progress_and_a_table_and_nothing_else(saved, tmp_path):
    process = python(
        "-m", "keras_bn_export", "export", saved, "-o", tmp_path / "là bas", KERAS_BACKEND="jax"
    )
    assert process.returncode == 0, process.stderr
    assert [line.split()[0] for line in process.stdout.splitlines()] == [
        "1",
        "File",
        "model.onnx",
        "saved_model",
    ]
    assert all(line.startswith("[") for line in process.stderr.splitlines())
    assert "Checking model.onnx" in process.stderr


def test_help_loads_no_framework():
    process = python("-X", "importtime", "-m", "keras_bn_export", "--help")
    assert "export" in process.stdout
    imported = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert not imported & {"keras", "tensorflow", "numpy", "onnx"}


def test_export_then_verify_as_json(saved, tmp_path, command):
    status, out, _ = command("export", saved, "-o", tmp_path / "out", "--format", "onnx", "--json")
    assert (status, json.loads(out)) == (0, json.loads((tmp_path / "out/report.json").read_text()))
    assert command("verify", saved, tmp_path / "out/model.onnx")[0] == 0
    chain((4,), L.Dense(3)).save(tmp_path / "other.keras")
    assert command("verify", tmp_path / "other.keras", tmp_path / "out")[0] == 1
    status, _, err = command("verify", saved, tmp_path / "missing.onnx")
    assert (status, "does not exist" in err) == (2, True)


@pytest.mark.parametrize("name", ["é b.h5", "hdf5.keras", "no suffix"])
def test_hdf5_under_any_name(name, model, tmp_path, command):
    model.save(tmp_path / "m.h5")
    (tmp_path / "m.h5").rename(tmp_path / name)
    assert command("export", tmp_path / name, "-o", tmp_path / "out", "--format", "onnx")[0] == 0


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_custom_layers(suffix, tmp_path, command, refused, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())
    (tmp_path / "my_layers.py").write_text(CUSTOM)
    scope = {"__name__": "__main__"}
    exec(CUSTOM, scope)
    chain((4,), scope["Double"]()).save(path := tmp_path / f"m{suffix}")
    refused(path, says=["'Double'", "--import MODULE"])
    refused(path, "--import", "missing", says=["--import missing failed"])
    try:
        assert (
            command("export", path, "-o", "good", "--import", "my_layers", "--format", "keras")[0]
            == 0
        )
    finally:
        keras.saving.get_custom_objects().pop("Double")
        del sys.modules["my_layers"]


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_lambdas_need_a_flag(suffix, tmp_path, command, refused):
    chain((4,), L.Lambda(lambda x: x * 2, output_shape=(4,))).save(path := tmp_path / f"m{suffix}")
    refused(path, says=["Python lambda", "--unsafe"])
    assert (
        command("export", path, "-o", tmp_path / "good", "--unsafe", "--format", "onnx", "keras")[0]
        == 0
    )


def test_files_that_are_no_model(model, saved, tmp_path, refused):
    model.save(tmp_path / "m.h5")
    for path in (saved, tmp_path / "m.h5"):
        path.write_bytes(path.read_bytes()[:-500])
        refused(path, says=["truncated", "again"])
    model.save_weights(tmp_path / "m.weights.h5")
    refused(tmp_path / "m.weights.h5", says=["weights alone", "model.save"])
    model.export(tmp_path / "served", verbose=False)
    refused(tmp_path / "served", says=["is a SavedModel", ".keras"])
    refused(tmp_path / "missing.keras", says=["does not exist"])
    zipfile.ZipFile(tmp_path / "empty.keras", "w").close()
    refused(tmp_path / "empty.keras", says=["not a Keras model"])


def as_keras_2(model, path, edit=lambda config: config):
    model.save(path)
    with h5py.File(path, "r+") as file:
        file.attrs["keras_version"] = "2.15.0"
        file.attrs["model_config"] = edit(file.attrs["model_config"])
    return path


def test_keras_2_files(tmp_path, command, refused):
    path, recurrent = (
        tmp_path / "old.h5",
        chain((3, 4), L.LSTM(2, recurrent_activation="hard_sigmoid")),
    )
    refused(as_keras_2(recurrent, path), says=["hard_sigmoid", "other numbers", "load_weights"])
    plain = chain((4,), L.Dense(2), L.BatchNormalization(name="hard_sigmoid_input"))
    for old, new in (('"units"', '"time_major": false, "units"'), ('"Dense"', '"TFOpLambda"')):
        as_keras_2(plain, path, lambda config, old=old, new=new: config.replace(old, new))
        refused(path, says=["from Keras 2.15.0", "load_weights"])
    as_keras_2(plain, path, lambda config: config.replace('"axis": -1', '"axis": [1]'))
    assert command("export", path, "-o", tmp_path / "good", "--format", "onnx")[0] == 0


def test_a_folder_that_cannot_be_written(saved, command):
    status, _, err = command("export", saved, "-o", saved / "out")
    assert status == 2
    assert "Cannot write to" in err
    assert "choose another folder" in err


def test_bad_data(saved, tmp_path, refused):
    def check(array, *says):
        np.save(tmp_path / "x.npy", array)
        refused(saved, "--data", tmp_path / "x.npy", says=says)

    check(np.ones((5, 3)), "(None, 4)", "rows have (3,)")
    check(np.full((5, 4), np.nan), "NaN", "Remove")
    check(np.ones((0, 4)), "fewer than 1")
    check(np.full((5, 4), "a"), "takes float32")
    check(np.array([{}], object), "pickled")
    np.savez(tmp_path / "x.npz", a=np.ones((5, 4)), b=np.ones(5))
    refused(saved, "--data", tmp_path / "x.npz", says=["['a', 'b']", "x.npz:KEY"])
    refused(saved, "--data", f"{tmp_path}/x.npz:c", says=["no array 'c'"])
    refused(saved, "--data", tmp_path / "none.npy", says=["is not a file"])
    (tmp_path / "x.csv").write_text("1,2,3,4\n")
    refused(saved, "--data", tmp_path / "x.csv", says=["numpy.save"])


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize(("dtype", "order"), [("uint8", "C"), ("float64", "F"), (">f4", "C")])
def test_data_as_predict_takes_it(save, dtype, order, tmp_path):
    x = np.arange(240).reshape(40, 2, 3).astype(dtype, order=order)
    with (tmp_path / "données: x").open("wb") as file:
        save(file, x)
    _, (rows,) = data.load(chain((2, 3, 1), L.Flatten()), tmp_path / "données: x", 8)
    assert (rows.shape, rows.dtype) == ((8, 2, 3, 1), "float32")
    np.testing.assert_array_equal(rows[..., 0], x[(rows[:, 0, 0, 0] // 6).astype(int)])
    assert rows.max() > 120, "rows come from all over the file"


def test_npz_keys_follow_input_names(tmp_path):
    b, a = keras.Input((1,), name="b"), keras.Input((1,), name="a")
    np.savez(tmp_path / "x.npz", a=[1], b=[2], label=[3])
    assert data.load(keras.Model([b, a], a + b), tmp_path / "x.npz", 8)[1] == [[[2]], [[1]]]
    assert data.load(graph((1,), L.ReLU()), f"{tmp_path}/x.npz:label", 8)[1] == [[[3]]]


def test_a_huge_file_is_not_read_whole(tmp_path, model):
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "float32", (4_000_000_000, 4)).flush()
    assert data.load(model, tmp_path / "x.npy", 8)[1][0].shape == (8, 4)


def test_an_endless_dataset(model):
    import tensorflow as tf

    dataset = tf.data.Dataset.from_tensors((np.ones((3, 4)), np.ones(3))).repeat()
    assert data.load(model, dataset, 8)[1][0].shape == (8, 4)


def test_tfds(fashion_mnist, saved, refused):
    _, (rows,) = data.load(chain((28, 28), L.Flatten()), "tfds:fashion_mnist:test", 8)
    assert (rows.shape, rows.max()) == ((8, 28, 28), 255)
    with fashion.offline():
        refused(saved, "--data", "tfds:fashion_mnist:nope", says=["could not be loaded", "nope"])
