import keras
import numpy as np
import pytest
from keras import layers as L

from keras_bn_export import data
from tests import fashion
from tests.support import chain, graph


def test_bad_data(saved, tmp_path, refused):
    def check(array, *says):
        np.save(tmp_path / "x.npy", array)
        refused(saved, "--data", tmp_path / "x.npy", says=says)

    check(np.ones((5, 3)), "(None, 4)", "rows have (3,)")
    check(np.ones((0, 4)), "empty")
    check(np.full((5, 4), "a"), "takes float32")
    check(np.array([{}], object), "pickled")
    np.savez(tmp_path / "x.npz", a=np.ones((5, 4)), b=np.ones(5))
    refused(saved, "--data", tmp_path / "x.npz", says=["['a', 'b']", "x.npz:KEY"])
    refused(saved, "--data", f"{tmp_path}/x.npz:c", says=["no array 'c'"])
    refused(saved, "--data", tmp_path / "none.npy", says=["is not a file"])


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
