import keras
import numpy as np
import pytest
from keras import layers as L

from keras_bn import BatchNorm, InputError, Recalibrate, recalibrate
from keras_bn.statistics import population
from tests.support import both_layers, chain, graph, numpy, randomised


@pytest.fixture
def x(rng):
    return np.sort(rng.normal(2, 3, (50, 4)), 0).astype("float32")


def stacked(bn=BatchNorm):
    return chain((4,), L.Dense(5), bn(), L.ReLU(), L.Dropout(0.5), L.Dense(3), bn(), L.ELU(), bn())


def assert_population(layer, inputs, tolerance=1e-4):
    rows = np.moveaxis(numpy(inputs), layer.axis, -1)
    rows = rows.reshape(-1, rows.shape[-1])
    for got, wanted in (
        (layer.moving_mean, rows.mean(0)),
        (layer.moving_variance, rows.var(0, ddof=1)),
    ):
        np.testing.assert_allclose(numpy(got), wanted, rtol=tolerance, atol=tolerance / 10)


def assert_chain(layers, x, tolerance=1e-4):
    for layer in layers:
        if hasattr(layer, "moving_mean") and layer.trainable:
            assert_population(layer, x, tolerance)
        x = layer(x)


class Rows(keras.utils.PyDataset):
    def __init__(self, x):
        super().__init__()
        self.x, self.reads = x, 0

    def __len__(self):
        return 5

    def __getitem__(self, index):
        self.reads += 1
        return self.x[index * 11 : index * 11 + 11], np.zeros(1)


@both_layers
@pytest.mark.parametrize("batch_size", [1, 7, 256])
def test_exact_for_stacked_bns_at_any_batch_size(bn, batch_size, x):
    model = stacked(bn)
    recalibrate(model, x, batch_size=batch_size, verbose=0)
    assert_chain(model.layers, x)


@pytest.mark.parametrize(("cache", "reads"), [(2**20, 6), (900, 11), (0, 16)])
def test_data_is_read_again_only_when_activations_do_not_fit(cache, reads, x, monkeypatch):
    monkeypatch.setattr(population, "CACHE_BYTES", cache)
    model, data = stacked(), Rows(x)
    recalibrate(model, data, verbose=0)
    assert_chain(model.layers, x)
    assert data.reads == reads


def test_tf_data_with_labels_and_progress(x, capsys):
    import tensorflow as tf

    model = stacked()
    data = tf.data.Dataset.from_tensor_slices((x, x)).batch(8)
    recalibrate(model, data)
    assert_chain(model.layers, x)
    assert "pass 3" in capsys.readouterr().out
    with pytest.raises(InputError, match="never ends"):
        recalibrate(model, data.repeat())
    with pytest.raises(InputError, match="must be batched"):
        recalibrate(model, data.unbatch())


def test_nested_subclassed_and_frozen(x):
    class Block(keras.Model):
        def __init__(self):
            super().__init__()
            self.second, self.first = BatchNorm(), L.BatchNormalization()

        def call(self, x):
            return self.second(keras.ops.tanh(self.first(x)))

    inner, block, frozen = stacked(), Block(), BatchNorm(trainable=False)
    model = chain((4,), frozen, inner, block)
    before = frozen.get_weights()
    recalibrate(model, x, batch_size=16, verbose=0)
    np.testing.assert_equal(frozen.get_weights(), before)
    assert_chain([frozen, *inner.layers, block.first, L.Activation("tanh"), block.second], x)
    recalibrate(block, x[:, :3], batch_size=16, verbose=0)
    assert_chain([block.first, L.Activation("tanh"), block.second], x[:, :3])


def test_augmentation_is_off(rng):
    images = rng.normal(size=(8, 4, 4, 3)).astype("float32")
    model = chain((4, 4, 3), L.RandomBrightness(0.5), BatchNorm())
    recalibrate(model, images, verbose=0)
    assert_population(model.layers[1], images)


def test_branches_and_a_shared_bn(x):
    shared, last = BatchNorm(), BatchNorm()
    model = graph((4,), lambda x: last(shared(x) * shared(x * x) + x))
    recalibrate(model, x, batch_size=16, verbose=0)
    assert_population(shared, np.concatenate([x, x * x]))
    assert_population(last, numpy(shared(x)) * numpy(shared(x * x)) + x)


def test_a_bn_that_feeds_itself(x):
    shared = BatchNorm()
    recalibrate(graph((4,), lambda x: shared(L.ReLU()(shared(x)))), x, verbose=0)
    assert_population(shared, np.concatenate([x, np.maximum(numpy(shared(x)), 0)]))


def test_masks_time_steps_and_dict_inputs(rng):
    tokens, frames = keras.Input((6,), dtype="int32", name="t"), keras.Input((3, 4), name="f")
    embed, masked, stepped = L.Embedding(5, 3, mask_zero=True), BatchNorm(), BatchNorm()
    outputs = [masked(BatchNorm()(embed(tokens))), L.TimeDistributed(stepped)(frames)]
    model = randomised(keras.Model({"t": tokens, "f": frames}, outputs))
    data = {"t": rng.integers(0, 5, (20, 6)), "f": rng.normal(size=(20, 3, 4))}
    recalibrate(model, data, batch_size=8, verbose=0)
    assert_population(masked, numpy(keras.Model(tokens, masked.input)(data["t"]))[data["t"] > 0])
    assert_population(stepped, data["f"])


def test_one_pass_estimate_is_close(rng):
    model, x = stacked(), rng.normal(2, 3, (4000, 4)).astype("float32")
    recalibrate(model, x, exact=False, verbose=0)
    assert_chain(model.layers, x, tolerance=0.1)
    assert_chain(model.layers[:2], x)


def test_recalibrated_statistics_are_warm(x):
    model = chain((4,), BatchNorm(renorm=True))
    recalibrate(model, x, verbose=0)
    model(x, training=True)
    assert_chain(model.layers, x)
    model(x + 100, training=True)
    np.testing.assert_allclose(numpy(model.layers[0].moving_mean), x.mean(0) + 1, rtol=1e-4)


def test_a_failure_in_a_late_pass_changes_nothing(x):
    model = graph((4,), lambda x: BatchNorm(name="late")(keras.ops.log(BatchNorm()(x))))
    before = model.get_weights()
    with pytest.raises(InputError, match="'late' has NaN"):
        recalibrate(model, x, verbose=0)
    np.testing.assert_equal(model.get_weights(), before)
    assert not any("call" in vars(layer) for layer in model.layers)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (np.ones((0, 4)), "empty"),
        (np.ones((1, 4)), "one value per channel"),
        (np.ones((5, 3)), r"rows have \(3,\)"),
        ((np.ones((5, 4)), np.ones(5)), "without labels"),
        ("x.npy", "not a file"),
    ],
)
def test_bad_data(data, message):
    with pytest.raises(InputError, match=message):
        recalibrate(stacked(), data, verbose=0)


@pytest.mark.parametrize("every_epoch", [False, True])
def test_callback(every_epoch, x):
    model, y = stacked(), x[:, :3]
    model.compile("sgd", "mse")
    callback = Recalibrate(x, every_epoch=every_epoch, verbose=0)
    history = model.fit(x, y, epochs=2, validation_data=(x, y), callbacks=[callback], verbose=0)
    assert_chain(model.layers, x)
    final = pytest.approx(model.evaluate(x, y, verbose=0), rel=1e-5)
    assert (history.history["val_loss"][-1] == final) == every_epoch
