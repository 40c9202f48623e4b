import keras
import numpy as np
import pytest
from keras import layers as L

from keras_bn import BatchNorm, InputError, Recalibrate, convert, recalibrate
from keras_bn.graph import batch_norms
from keras_bn.statistics import population
from tests.support import both_layers, chain, graph, numpy, randomised, tensorflow_only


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


def test_files_and_generators(x, tmp_path):
    np.savetxt(tmp_path / "x.csv", np.c_[x, x[:, 0]], delimiter=",", header="a,b,c,d,y")
    for data, labels in [(tmp_path / "x.csv", "y"), ((part for part in np.split(x, 5)), None)]:
        recalibrate(model := stacked(), data, labels=labels, verbose=0)
        assert_chain(model.layers, x)


class Wrapper(keras.Model):
    """Calls `base` at inference, and its own BN as it is told."""

    def __init__(self, base):
        super().__init__()
        self.base, self.head = base, BatchNorm()

    def call(self, x, training=False):
        return self.head(self.base(x, training=False), training=training)


class AlwaysFrozen(L.BatchNormalization):
    def call(self, x, training=None):
        return super().call(x, training=False)


def frozen(base):
    base.trainable = False
    return base


def at_inference(base):
    return graph((4,), lambda x: base(x, training=False))


AT_INFERENCE = {
    "frozen": frozen,
    "training=False": at_inference,
    "nested": lambda base: chain((4,), at_inference(base)),
    "both ways": lambda base: graph((4,), lambda x: base(x) + base(x * 2, training=False)),
    "its own choice": lambda _: AlwaysFrozen(),
}


@pytest.mark.parametrize("way", AT_INFERENCE)
def test_a_bn_that_runs_at_inference_in_training_is_left_alone(way, x):
    base = AT_INFERENCE[way](chain((4,), BatchNorm(), L.BatchNormalization()))
    model = chain((4,), first := BatchNorm(), base)
    before = base.get_weights()
    recalibrate(model, x, verbose=0)
    np.testing.assert_equal(base.get_weights(), before)
    assert_population(first, x)


@pytest.mark.parametrize(
    "make",
    [
        Wrapper,
        lambda base: chain((4,), Wrapper(base)),
        # Keras 3.16 lets the base's training=False leak into the layers after it.
        lambda base: graph((4,), lambda x: BatchNorm()(base(BatchNorm()(x), training=False))),
    ],
)
def test_just_those_bns_change_that_training_changes(make, x):
    def changed_by(action):
        before = [numpy(bn.moving_mean) for bn in layers]
        action()
        return [
            (numpy(bn.moving_mean) != old).any() for bn, old in zip(layers, before, strict=True)
        ]

    model = make(stacked())
    model(x)
    layers = batch_norms(model).values()
    trained = changed_by(lambda: model(x + 1, training=True))
    assert changed_by(lambda: recalibrate(model, x, verbose=0)) == trained
    assert set(trained) == {True, False}


def test_fit_gives_no_training_flag_to_a_call_that_names_none(x):
    class Plain(keras.Model):
        def __init__(self):
            super().__init__()
            self.bn = BatchNorm()

        def call(self, x):
            return self.bn(x)

    model = Plain()
    model.compile("sgd", "mse")
    model.fit(x, x, verbose=0)
    assert not numpy(model.bn.moving_mean).any(), "Keras has changed"
    with pytest.warns(UserWarning, match="nothing to recalibrate"):
        recalibrate(model, x, verbose=0)
    assert not numpy(model.bn.moving_mean).any()


@tensorflow_only
def test_a_tf_function_neither_hides_bns_nor_keeps_the_trial(x):
    import tensorflow as tf

    class Traced(Wrapper):
        @tf.function
        def call(self, x, training=False):
            return super().call(x, training=training)

    model = Traced(stacked())
    model(x)
    recalibrate(model, x, verbose=0)
    assert_population(model.head, model.base(x))
    before = numpy(model.head.moving_mean)
    model(x[:2], training=True)
    assert (numpy(model.head.moving_mean) != before).any()
    assert not tf.config.functions_run_eagerly()


def test_the_trial_of_training_changes_no_other_state(x):
    model = chain((4,), L.SpectralNormalization(L.Dense(3)), L.Dropout(0.5), bn := BatchNorm())
    others = [v for v in model.variables if not any(v is own for own in bn.variables)]
    before = list(map(numpy, others))
    recalibrate(model, x, verbose=0)
    np.testing.assert_equal(list(map(numpy, others)), before)


def fit(model, data, callbacks, **options):
    model.compile("sgd", "mse", jit_compile=False)
    return model.fit(*data, callbacks=callbacks, verbose=0, **options).history


@pytest.mark.parametrize("every_epoch", [False, True, "estimate"])
def test_validation_sees_fresh_statistics(every_epoch, x):
    model, pairs = stacked(), (x, x[:, :3])
    callback = Recalibrate(x, every_epoch=every_epoch, verbose=0)
    history = fit(model, pairs, [callback], epochs=2, validation_data=pairs)
    assert_chain(model.layers, x)
    final = pytest.approx(model.evaluate(*pairs, verbose=0), rel=1e-5)
    assert (history["val_loss"][-1] == final) == bool(every_epoch)


@pytest.mark.parametrize(
    ("order", "name", "save_freq"),
    [(1, "m.keras", "epoch"), (-1, "m.weights.h5", "epoch"), (1, "m.weights.h5", 2)],
)
def test_checkpoints_see_fresh_statistics_in_any_order(order, name, save_freq, x, tmp_path):
    model, weights_only = stacked(L.BatchNormalization), name.endswith(".h5")
    checkpoint = keras.callbacks.ModelCheckpoint(
        tmp_path / name, save_weights_only=weights_only, save_freq=save_freq
    )
    # A generator does not say which batch is the last.
    batches = ((part, part[:, :3]) for part in np.split(x, 5))
    fit(model, [batches], [checkpoint, Recalibrate(x, verbose=0)][::order], shuffle=False)
    assert "save" not in vars(model)
    model.load_weights(tmp_path / name)
    assert_chain(model.layers, x)


def test_an_interrupted_fit_leaves_the_model_and_its_copies_sound(x, tmp_path):
    class Interrupt(keras.callbacks.Callback):
        def on_train_batch_begin(self, batch, logs=None):
            raise KeyboardInterrupt

    model, callback = Wrapper(L.Dense(3)), Recalibrate(x, verbose=0)
    model(x)
    with pytest.raises(KeyboardInterrupt):
        fit(model, (x, x[:, :3]), [callback, Interrupt()])
    copy = convert(model)
    copy.head.beta.assign([1, 2, 3])
    copy.save_weights(tmp_path / "m.weights.h5")
    model.load_weights(tmp_path / "m.weights.h5")
    assert numpy(model.head.beta).tolist() == [1, 2, 3]


def test_the_estimate_between_epochs_holds_on_sorted_data(rng):
    class Check(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            assert_chain(self.model.layers, x, tolerance=0.1)
            seen.append(epoch)

    x, seen = np.sort(rng.normal(2, 3, (4000, 4)), 0).astype("float32"), []
    fit(stacked(), (x[:8], x[:8, :3]), [Recalibrate(x, verbose=0), Check()])
    assert seen == [0]


def test_the_callback_checks_all_its_data_before_training(x):
    model = stacked()
    before, late_nan = model.get_weights(), np.r_[np.tile(x, (20, 1)), [[np.nan] * 4]]
    for data, message in [(x[:, :3], "rows have"), (late_nan, "NaN"), (x[:1], "one value")]:
        with pytest.raises(InputError, match=message):
            fit(model, (x, x[:, :3]), [Recalibrate(data, verbose=0)])
    np.testing.assert_equal(model.get_weights(), before)


def test_the_callback_on_a_model_that_fit_builds(x):
    model = Wrapper(L.Dense(3))
    fit(model, (x, x[:, :3]), [Recalibrate(iter([x]), verbose=0)], epochs=2)
    assert_population(model.head, model.base(x))
