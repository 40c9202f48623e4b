"""Data as the commands take it. The readers themselves are tested in tests/keras_bn."""

import json

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

from keras_bn import BatchNorm, InputError, recalibrate
from keras_bn_export import data, export, inspect
from tests import fashion
from tests.support import chain


def test_bad_data(saved, tmp_path, refused):
    def check(array, *says):
        np.save(tmp_path / "x.npy", array)
        refused(saved, "--data", tmp_path / "x.npy", says=says)

    check(np.ones((5, 3)), "(None, 4)", "rows have (3,)")
    check(np.ones((0, 4)), "empty")
    check(np.full((5, 4), "a"), "takes float32")
    np.savez(tmp_path / "x.npz", a=np.ones((5, 4)), b=np.ones(5))
    refused(saved, "--data", tmp_path / "x.npz", says=["['a', 'b']", "x.npz:KEY"])
    refused(saved, "--data", f"{tmp_path}/x.npz:c", says=["no array 'c'"])
    refused(saved, "--data", tmp_path / "none.npy", says=["is not a file"])
    (tmp_path / "x.txt").write_text("1,2,3,4\n")
    refused(saved, "--data", tmp_path / "x.txt", says=["numpy.save", ".csv"])
    refused(saved, "--labels", "y", says=["Pass --data"])


def test_one_table_serves_every_command(saved, tmp_path, command, refused, rng):
    table = np.c_[rng.normal(size=(40, 4)), np.arange(40) % 3]
    np.savetxt(tmp_path / "t.csv", table, delimiter=";", header="a;b;c;d;kind")
    refused(saved, "--data", tmp_path / "t.csv", says=["'kind'", "--labels"])
    options = ("--data", tmp_path / "t.csv", "--labels", "kind", "--json")
    assert command("export", saved, "-o", tmp_path / "out", "--format", "onnx", *options)[0] == 0
    assert command("verify", saved, tmp_path / "out", *options)[0] == 0
    effect = json.loads(command("inspect", saved, *options)[1])["effect"]
    assert (effect["rows"], effect["scores"]["stored"]["name"]) == (40, "accuracy")


def test_the_commands_name_the_pixel_range(tmp_path, rng):
    (folder := tmp_path / "images").mkdir()
    for index, pixels in enumerate(rng.integers(0, 256, (32, 6, 6, 3), "uint8")):
        (folder / f"{index}.png").write_bytes(tf.io.encode_png(pixels).numpy())
    model = chain((6, 6, 3), L.Conv2D(4, 3), BatchNorm())
    recalibrate(model, folder, pixel_range=(-1, 1), verbose=0)
    report = export(model, tmp_path / "out", data=folder, formats=["onnx"])
    assert "--pixel-range -1 1" in str(report)
    with pytest.raises(InputError, match="--pixel-range -1 1"):
        inspect(model, data=folder)
    assert "--pixel-range -1 1" in str(inspect(model, data=folder, pixel_range=(0, 1)))
    assert inspect(model, data=folder, pixel_range=(-1, 1)).ok


def test_an_axis_that_varies_in_the_data_is_free():
    class Net(keras.Model):
        def call(self, x):
            return x

    (model := Net())(np.ones((1, 3, 2)))
    source = data.open_data(model, (np.ones((2, length, 2)) for length in (3, 5)))
    assert data.inputs_for(model, source).ports[0].shape == (None, None, 2)


@pytest.mark.parametrize(
    ("name", "rows"), [("", 300), (":3.0.1", 300), (":test", 100), (":3.*.*:test[:10]", 10)]
)
def test_tfds(name, rows, fashion_mnist):
    (part,) = data.open_data(chain((28, 28), L.Flatten()), f"tfds:fashion_mnist{name}").sample(999)
    (x,), (y,) = part.arrays, part.labels
    assert (x.shape, x.max(), y.shape) == ((rows, 28, 28), 255, (rows,))


def test_a_split_that_tfds_lacks(fashion_mnist, saved, refused):
    with fashion.offline():
        refused(saved, "--data", "tfds:fashion_mnist:nope", says=["could not be loaded", "nope"])
