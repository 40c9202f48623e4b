import sys
import zipfile

import h5py
import keras
import pytest
from keras import layers as L

from tests.support import chain

CUSTOM = """import keras
class Double(keras.Layer):
    def call(self, x):
        return 2 * x
"""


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
