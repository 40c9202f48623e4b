"""Reading arrays, files and streams. Tables have their own file."""

import itertools
import tracemalloc

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

from keras_bn import BatchNorm, InputError, recalibrate
from keras_bn.data import Data, streams
from keras_bn.statistics import scale_advice
from tests.support import chain, graph, numpy, tensorflow_only

X = np.arange(4000, dtype="float32").reshape(1000, 4)
CLASSES = np.arange(1000) // 100


def taking(*shape, dtype=None, classes=10):
    return keras.Sequential([keras.Input(shape, dtype=dtype), L.Flatten(), L.Dense(classes)])


def two_inputs():
    b, a = keras.Input((1,), name="b"), keras.Input((1,), name="a")
    return keras.Model([b, a], a + b)


def sample(model, data, rows=1000, **options):
    (part,) = Data(model, data, **options).sample(rows)
    return part


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 100

    def __getitem__(self, index):
        return X[index * 10 : index * 10 + 10], CLASSES[index * 10 : index * 10 + 10]


def one_buffer():
    buffer = np.empty((10, 4), "float32")
    for start in range(0, 1000, 10):
        buffer[:] = X[start : start + 10]
        yield buffer, CLASSES[start : start + 10]


def loader():
    torch = pytest.importorskip("torch")
    pairs = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(CLASSES))
    return torch.utils.data.DataLoader(pairs, 10)


def dataset():
    return tf.data.Dataset.from_tensor_slices((X, CLASSES)).batch(10)


SOURCES = {
    "array": lambda: (X, CLASSES),
    "lists": lambda: (X.tolist(), CLASSES.tolist()),
    "tensor": lambda: (keras.ops.convert_to_tensor(X), keras.ops.convert_to_tensor(CLASSES)),
    "sparse": lambda: (pytest.importorskip("scipy.sparse").coo_matrix(X), CLASSES),
    "dict": lambda: ({"x": X, "y": CLASSES}, "y"),
    "class names": lambda: (X, np.array(list("abcdefghij"))[CLASSES]),
    "dataset": lambda: (dataset(), None),
    "dataset of unknown length": lambda: (dataset().filter(lambda *_: True), None),
    "dataset of dicts": lambda: (dataset().map(lambda x, y: {"x": x, "y": y}), "y"),
    "PyDataset": lambda: (Batches(), None),
    "generator": lambda: (one_buffer(), None),
}


@pytest.mark.parametrize("kind", [*SOURCES, pytest.param("loader", marks=pytest.mark.thorough)])
def test_whatever_fit_takes_gives_paired_rows_from_all_over(kind):
    given, labels = (loader(), None) if kind == "loader" else SOURCES[kind]()
    data = Data(taking(4), given, labels=labels)
    (rows,) = data.sample(80)
    numbers = (rows.arrays[0][:, 0] // 4).astype(int)
    assert (len(set(numbers)), set(rows.labels[0])) == (80, set(range(10)))
    np.testing.assert_array_equal(rows.arrays[0], X[numbers])
    np.testing.assert_array_equal(rows.labels[0], CLASSES[numbers])
    np.testing.assert_array_equal(data.sample(80)[0].arrays[0], rows.arrays[0])
    np.testing.assert_array_equal(np.concatenate([part.arrays[0] for part in data.stream()]), X)
    assert sum(map(len, data.stream(25))) == 25


def test_endless_data(monkeypatch):
    monkeypatch.setattr(streams, "HELD_BYTES", 2**20)
    for given, message in [(dataset().repeat(), "take"), (itertools.repeat((X[:3],)), "islice")]:
        data = Data(taking(4), given)
        assert len(data.sample(8)[0]) == 8
        with pytest.raises(InputError, match=message):
            list(data.stream())


def test_batches_of_another_shape_are_kept():
    batches = [(np.ones((2, length, 1)),) for length in (3, 5, 3, 7)]
    parts = Data(graph((None, 1), L.ReLU()), iter(batches)).sample(16)
    assert [part.arrays[0].shape for part in parts] == [(4, 3, 1), (2, 5, 1), (2, 7, 1)]
    with pytest.raises(InputError, match=r"rows have \(5, 1\)"):
        Data(taking(3, 1), iter(batches)).sample(16)


def test_inputs_and_labels_go_by_name():
    np.testing.assert_equal(
        sample(two_inputs(), {"a": [1], "b": [2], "c": []}).arrays, [[[2]], [[1]]]
    )
    x = keras.Input((1,))
    z, a = L.ReLU(name="z")(x), L.ReLU(name="a")(x)
    labels = {"a": [1], "z": [2]}
    assert sample(keras.Model(x, [z, a]), [0], labels=labels).labels == [[2], [1]]
    assert sample(keras.Model(x, {"z": z, "a": a}), [0], labels=labels).labels == [[1], [2]]


@tensorflow_only
def test_recalibrating_on_text():
    lookup = L.StringLookup(vocabulary=["a"], output_mode="one_hot")
    model = chain((1,), lookup, bn := BatchNorm(), dtype="string")
    recalibrate(model, ["a", "b", "a", "a"], verbose=0)
    assert numpy(bn.moving_mean).tolist() == [0.25, 0.75]


def test_nan_is_let_through():
    assert np.isnan(sample(taking(2), [[1, np.nan]]).arrays[0][0, 1])


@tensorflow_only
def test_text_from_a_dataset_and_bytes_that_are_no_text():
    x = keras.Input((1,), dtype="string")
    model = keras.Model(x, L.Identity()(x))
    given = tf.data.Dataset.from_tensor_slices(["é".encode(), b"\xff"]).batch(2)
    assert sample(model, given).arrays[0].tolist() == [["é"], [b"\xff"]]


@pytest.mark.parametrize(
    ("model", "data", "options", "message"),
    [
        (two_inputs, [np.ones(100), np.ones(200)], {}, r"differ in length: \[100, 200\]"),
        (two_inputs, iter([([np.ones(2), np.ones(3)],)]), {}, "differ in length"),
        (two_inputs, {"a": X, "c": X}, {}, r"Add \['b'\]"),
        (lambda: taking(4), X, {"labels": CLASSES[:5]}, "1000 rows, but the labels have 5"),
        (lambda: taking(4), X, {"labels": "y"}, "no named columns"),
        (lambda: taking(4), Batches(), {"labels": CLASSES}, "brings its own"),
        (lambda: taking(4), X, {"pixel_range": (0, 1)}, "only to a folder"),
        (lambda: taking(4), X * 1e36j, {}, "complex"),
        (lambda: taking(4), X.astype("float64") * 1e36, {}, "cannot hold"),
        (lambda: taking(4, dtype="uint8"), X, {}, "cannot hold the data's value 256"),
        (lambda: taking(1, dtype="int32"), [np.nan], {}, "cannot hold the data's value nan"),
        (lambda: taking(2), [[1, 2], [3]], {}, "lists differ in length"),
        (lambda: taking(2), iter([]), {}, "empty"),
        (lambda: taking(2), 3, {}, "Received: int"),
    ],
)
def test_bad_data(model, data, options, message):
    with pytest.raises(InputError, match=message):
        sample(model(), data, **options)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
@pytest.mark.parametrize(("dtype", "order"), [("uint8", "C"), ("float64", "F"), (">f4", "C")])
def test_numpy_files_as_predict_takes_them(save, dtype, order, tmp_path):
    x = np.arange(240).reshape(40, 2, 3).astype(dtype, order=order)
    with (tmp_path / "données: x").open("wb") as file:
        save(file, x)
    (rows,) = sample(taking(2, 3, 1), tmp_path / "données: x", 8).arrays
    assert (rows.shape, rows.dtype) == ((8, 2, 3, 1), "float32")
    np.testing.assert_array_equal(rows[..., 0], x[(rows[:, 0, 0, 0] // 6).astype(int)])
    assert rows.max() > 120, "rows come from all over the file"


def test_npz_keys(tmp_path):
    np.savez(path := tmp_path / "x.npz", a=[1], b=[2], label=[3])
    rows = sample(two_inputs(), path, labels="label")
    assert (rows.arrays, rows.labels) == ([[[2]], [[1]]], [[3]])
    assert sample(taking(1), f"{path}:label").arrays == [[[3]]]
    np.savez(path, x=[1], y=[2])
    assert sample(taking(1), path, labels="y").arrays == [[[1]]]


@pytest.mark.parametrize("fortran_order", [False, True])
def test_a_huge_file_is_not_read_whole(fortran_order, tmp_path):
    shape = (4_000_000_000, 4)
    np.lib.format.open_memmap(tmp_path / "x.npy", "w+", "float32", shape, fortran_order).flush()
    assert sample(taking(4), tmp_path / "x.npy", 8).arrays[0].shape == (8, 4)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_an_archive_is_not_read_into_memory(save, tmp_path):
    save(tmp_path / "x.npz", np.zeros((1_000_000, 4), "float32", order="F"))
    model = taking(4)
    tracemalloc.start()
    sample(model, tmp_path / "x.npz", 8)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 4_000_000


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_damaged_and_pickled_files(save, tmp_path):
    def refuse(array, damage, message):
        with path.open("wb") as file:
            save(file, array)
        path.write_bytes(damage(path.read_bytes()))
        with pytest.raises(InputError, match=message):
            sample(taking(4), path)

    path = tmp_path / "x"
    refuse(X, lambda content: content[:-200], "not a whole")
    refuse(X, lambda content: content[:70] + b"\xff" * 40 + content[110:], "not a whole")
    refuse(np.array([{}], object), bytes, "pickled")
    refuse(np.float32(1), bytes, "one row for each")


@pytest.fixture
def images(tmp_path, rng):
    for index in range(12):
        (folder := tmp_path / "images" / "ba"[index % 2]).mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(0, 256, (9 + index, 14, [3, 1, 3][index % 3]), "uint8")
        encode, suffix = [(tf.io.encode_png, "png"), (tf.io.encode_jpeg, "JPG")][index % 4 // 2]
        (folder / f"{index}.{suffix}").write_bytes(encode(pixels).numpy())
    return folder.parent


@pytest.mark.parametrize(("channels", "mode"), [(3, "rgb"), (1, "grayscale")])
def test_images_are_what_keras_reads(channels, mode, images):
    options = {"color_mode": mode, "image_size": (6, 8), "shuffle": False, "verbose": False}
    ((x, y),) = keras.utils.image_dataset_from_directory(images, **options).as_numpy_iterator()
    for stray in ("a/notes.txt", "a/._0.png", ".cache/1.png", "logo.png"):
        (images / stray).parent.mkdir(exist_ok=True)
        (images / stray).write_bytes(b"\0")
    (images / "a/up").symlink_to(images)
    rows = sample(taking(6, 8, channels, classes=2), images)
    np.testing.assert_equal((rows.arrays, rows.labels), ([x], [y]))
    first = sample(taking(channels, 6, 8), images, pixel_range=(-1, 1))
    np.testing.assert_allclose(first.arrays[0], x.transpose(0, 3, 1, 2) / 127.5 - 1, atol=1e-6)
    assert first.labels == [], "two folders are not the model's ten classes"


def test_images_without_classes_and_of_any_size(images):
    rows = sample(graph((None, None, 3), L.ReLU()), images / "a")
    assert (rows.arrays[0].shape, rows.labels) == ((6, 256, 256, 3), [])
    assert sample(taking(5, 7), images).arrays[0].shape == (12, 5, 7)


def test_bad_images(images, tmp_path):
    with pytest.raises(InputError, match=r"model takes \(None, 4\)"):
        sample(taking(4), images)
    with pytest.raises(InputError, match="a low and a high"):
        sample(taking(5, 7), images, pixel_range=(1, 0))
    (images / "b/cut.png").write_bytes((images / "b/0.png").read_bytes()[:60])
    with pytest.raises(InputError, match="cut.png cannot be read"):
        sample(taking(5, 7), images)
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="no images"):
        sample(taking(5, 7), tmp_path / "empty")


@pytest.mark.parametrize("trained", [(0, 255), (0, 1), (-1, 1)])
def test_the_pixel_range_that_fits_is_named(trained, images):
    model = chain((8, 8, 3), L.Conv2D(8, 3), bn := BatchNorm(), L.ReLU(), BatchNorm())
    recalibrate(model, images / "a", pixel_range=trained, verbose=0)
    for given in [(0, 255), (0, 1), (-1, 1)]:
        advice = scale_advice(Data(model, images / "b", pixel_range=given))
        assert (
            advice is None
            if given == trained
            else "--pixel-range {} {} ".format(*trained) in advice
        )
    if trained != (0, 255):
        before = numpy(bn.moving_mean)
        with pytest.raises(InputError, match="--pixel-range"):
            recalibrate(model, images, verbose=0)
        np.testing.assert_array_equal(numpy(bn.moving_mean), before)
