import sys
import zipfile

import keras
import numpy as np
import pytest
from keras import layers as L

from keras_bn import InputError
from keras_bn_export.model import open_model
from tests.support import assert_same_outputs, chain, graph, randomised, sample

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


def frozen_in_part():
    base = chain((4,), L.Dense(4, trainable=False), L.Dense(4), L.Dense(4))
    return chain((4,), base)


def nested_normalization():
    scaler = L.Normalization()
    scaler.adapt(np.random.default_rng(0).normal(5, 3, (20, 4)))
    return chain((4,), chain((4,), scaler), L.Dense(2))


def without_input():
    model = keras.Sequential([L.Dense(3), L.BatchNormalization()])
    model.build((None, 4))
    return randomised(model)


EASILY_MISREAD = {
    "several axes": lambda: chain((4, 4, 2), L.Softmax([1, 2]), L.LayerNormalization([1, 3])),
    "no axis": lambda: chain((3,), L.Normalization(None, 1.0, 4.0), L.UnitNormalization([0, 1])),
    "wrapped axes": lambda: chain((2, 4, 3), L.TimeDistributed(chain((4, 3), L.Softmax([1, 2])))),
    "arithmetic": lambda: graph((4,), lambda x: L.Add()([1 - x / 2, x[:, ::-1] * np.ones(4, "f")])),
    "operations": lambda: graph((4, 3), lambda x: keras.ops.mean(keras.ops.relu(x) + x, (1, 2))),
    "masks": lambda: graph((4, 3), lambda x: L.LSTM(2)(L.Masking()(x))),
    "a setting named like a function": lambda: graph((4, 3), lambda x: L.Attention()([x, x])),
    "frozen in part": frozen_in_part,
    "nested normalization": nested_normalization,
    "without input": without_input,
}


@pytest.mark.parametrize("name", EASILY_MISREAD)
def test_every_container_gives_the_model_back(name, tmp_path):
    model = EASILY_MISREAD[name]()
    model.save(tmp_path / "whole.h5")
    model.save(tmp_path / "m.keras")
    model.save(tmp_path / "unzipped", zipped=False)
    model.save_weights(tmp_path / "halves.weights.h5")
    (tmp_path / "halves.json").write_text(model.to_json())
    x = sample(model)
    for file in ("whole.h5", "m.keras", "unzipped", "halves.json", "halves.weights.h5"):
        assert_same_outputs(model(x), open_model(tmp_path / file).model(x), 1e-6)


class Forgetful(keras.Layer):
    def __init__(self, factor, **kwargs):
        super().__init__(**kwargs)
        self.factor = 2 * factor

    def call(self, x):
        return self.factor * x

    def get_config(self):
        return super().get_config() | {"factor": self.factor}


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_a_model_that_disagrees_with_its_file(suffix, tmp_path):
    chain((4,), chain((4,), Forgetful(3, name="odd"))).save(path := tmp_path / f"m{suffix}")
    with (
        keras.saving.custom_object_scope({"Forgetful": Forgetful}),
        pytest.raises(InputError, match="'odd' factor=6, but it loads with 12"),
    ):
        open_model(path)


def test_halves_are_paired_only_where_that_is_clear(model, tmp_path):
    (layers := tmp_path / "net.json").write_text(model.to_json())
    with pytest.raises(InputError, match="layers alone"):
        open_model(layers)
    model.save_weights(tmp_path / "best.weights.h5")
    assert "best.weights.h5" in open_model(layers).notes[0]
    model.save_weights(tmp_path / "last.weights.h5")
    with pytest.raises(InputError, match="best.weights.h5, last.weights.h5. Pass the right one"):
        open_model(layers)
    assert "last.weights.h5" in open_model(tmp_path / "last.weights.h5").notes[0]
    chain((4,), L.Dense(7)).save_weights(tmp_path / "net.weights.h5")
    with pytest.raises(InputError, match="with the weights in net.weights.h5"):
        open_model(layers)


@pytest.mark.parametrize(
    ("loss", "names"),
    [
        ("mse", ("mse", "mse")),
        ([keras.losses.Huber(), keras.losses.hinge], ("Huber", "hinge")),
        ({"a": "mae", "b": keras.losses.BinaryCrossentropy()}, ("BinaryCrossentropy", "mae")),
    ],
)
def test_losses(loss, names, tmp_path):
    model = graph((3,), lambda x: [L.Dense(1, name=name)(x) for name in "ba"])
    assert open_model(model).losses == ()
    model.compile(loss=loss)
    for file in ("m.keras", "m.h5"):
        model.save(tmp_path / file)
    for source in (model, tmp_path / "m.keras", tmp_path / "m.h5"):
        assert open_model(source).losses == names
