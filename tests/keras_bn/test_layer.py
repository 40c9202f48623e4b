import keras
import numpy as np
import pytest
from keras import layers

import keras_bn
from keras_bn import BatchNorm
from tests.keras_bn.gradients import reference, with_gradients
from tests.support import numpy


def statistics(layer):
    return np.stack([numpy(layer.moving_mean), numpy(layer.moving_variance)])


def trained(rng, shape=(16, 5, 3), **options):
    layer = BatchNorm(**options)
    layer(rng.normal(2, 3, shape).astype("float32"), training=True)
    return layer


def test_public_names():
    assert {"BatchNorm", "Recalibrate", "convert", "fold", "recalibrate"} <= set(keras_bn.__all__)


@pytest.mark.parametrize("options", [{}, {"center": False}, {"scale": False}, {"axis": 1}])
def test_inference_and_frozen_layers_use_the_moving_averages(options, rng):
    ours, stock = trained(rng, **options), layers.BatchNormalization(**options)
    x = rng.normal(size=(4, 5, 3)).astype("float32")
    stock.build(x.shape)
    stock.set_weights(ours.get_weights())
    before = statistics(ours)
    np.testing.assert_array_equal(numpy(ours(x)), numpy(stock(x)))
    ours.trainable = False
    np.testing.assert_array_equal(numpy(ours(x, training=True)), numpy(stock(x)))
    np.testing.assert_array_equal(statistics(ours), before)


@pytest.mark.parametrize("momentum", [0.0, 0.2, 0.99])
def test_averages_warm_up_and_use_the_unbiased_variance(momentum, rng):
    layer, expected = BatchNorm(momentum=momentum), 0
    for t in range(6):
        x = rng.normal(t, 2, (3, 4)).astype("float32")
        layer(x, training=True)
        keep = min(momentum, t / (t + 10))
        expected = keep * expected + (1 - keep) * np.stack([x.mean(0), x.var(0, ddof=1)])
        np.testing.assert_allclose(statistics(layer), expected, rtol=1e-4, atol=1e-6)


def test_averages_that_start_at_zero_are_warm(rng):
    layer, x = BatchNorm(moving_variance_initializer="zeros"), rng.normal(2, 3, (16, 3))
    layer(x, training=True)
    wanted = 0.01 * np.stack([x.mean(0), x.var(0, ddof=1)])
    np.testing.assert_allclose(statistics(layer), wanted, rtol=1e-5)


def test_integer_inputs():
    y = BatchNorm(epsilon=0.0)(np.array([[1], [3]], "int32"), training=True)
    z = BatchNorm(epsilon=3.0)(np.array([[1], [3]], "int32"), training=True)
    np.testing.assert_allclose([numpy(y), numpy(z)], [[[-1], [1]], [[-0.5], [0.5]]], atol=1e-6)


def test_momentum_one_never_moves(rng):
    np.testing.assert_array_equal(statistics(trained(rng, momentum=1)), [[0] * 3, [1] * 3])


def test_one_short_epoch_is_as_good_at_inference_as_on_batch_statistics():
    from keras_bn_models import load_data

    data = load_data()
    stack = [keras.Input((28, 28, 1)), layers.Rescaling(1 / 255)]
    for filters in (16, 32):
        stack += [layers.Conv2D(filters, 3), BatchNorm(), layers.ReLU(), layers.MaxPooling2D()]
    model = keras.Sequential([*stack, layers.Flatten(), layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(data.x_train, data.y_train, batch_size=64, verbose=0)
    inference, batch = (
        (numpy(model(data.x_test, training=mode)).argmax(1) == data.y_test).mean()
        for mode in (False, True)
    )
    assert inference > 0.85
    assert abs(inference - batch) <= 0.01


@pytest.mark.parametrize("renorm", [False, True])
@pytest.mark.parametrize("rows", [4, 8192])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_bad_batch_shows_in_the_output_but_not_in_the_state(bad, rows, renorm, rng):
    layer = trained(rng, renorm=renorm)
    before, x = layer.get_weights(), np.ones((rows, 5, 3), "float32")
    x[0, 0, 1] = bad
    assert np.isnan(numpy(layer(x, training=True))).any()
    np.testing.assert_equal(layer.get_weights(), before)


@pytest.mark.parametrize(
    ("shape", "mask"),
    [((0, 5, 3), None), ((1, 1, 3), None), ((2, 5, 3), np.zeros((2, 5), bool))],
    ids=["empty", "one value", "fully masked"],
)
def test_a_batch_without_a_variance_changes_nothing(shape, mask, rng):
    layer = trained(rng)
    before = layer.get_weights()
    assert np.isfinite(numpy(layer(np.ones(shape, "float32"), training=True, mask=mask))).all()
    np.testing.assert_equal(layer.get_weights(), before)


@pytest.mark.parametrize("axis", [1, 2])
def test_a_mask_selects_positions_on_any_axis(axis, rng):
    x, mask = rng.normal(size=(4, 4, 4)).astype("float32"), rng.random((4, 4)) < 0.6
    layer = BatchNorm(axis=axis)
    y = layer(x, training=True, mask=mask)
    np.testing.assert_allclose(numpy(y), reference(x, axis=axis, mask=mask), atol=1e-5)
    rows = np.moveaxis(x, axis, -1)[mask]
    np.testing.assert_allclose(statistics(layer), [rows.mean(0), rows.var(0, ddof=1)], atol=1e-6)


def test_an_embeddings_mask_is_used_and_handed_on():
    embed, layer = layers.Embedding(4, 2, mask_zero=True), BatchNorm()
    pooled = layers.GlobalAveragePooling1D()(layer(embed(np.array([[1, 2, 0]])), training=True))
    np.testing.assert_allclose(numpy(pooled), 0, atol=1e-6)


@pytest.mark.parametrize("policy", ["float16", "bfloat16", "mixed_float16", "mixed_bfloat16"])
def test_half_precision_keeps_statistics_in_float32(policy, rng):
    layer = BatchNorm(dtype=policy)
    layer.build((None, 2))
    layer.set_weights([np.ones(2), np.zeros(2), np.full(2, 1000.0), np.full(2, 1e6)])
    x = np.array([[0, 0], [2016, 2016]], "float32")
    y = layer(x, training=True)
    assert keras.backend.standardize_dtype(y.dtype) == policy.removeprefix("mixed_")
    expected = [[1000.08] * 2, [0.99e6 + 0.01 * 2 * 1008**2] * 2]
    np.testing.assert_allclose(statistics(layer), expected, rtol=1e-6)


@pytest.mark.parametrize("clipping", [None, {"rmin": 0.8, "rmax": 1.2, "dmax": 0.3}])
def test_renorm_matches_keras_from_the_same_state(clipping, rng):
    options = {"renorm": True, "renorm_clipping": clipping, "renorm_momentum": 0.9}
    ours, stock = BatchNorm(**options), layers.BatchNormalization(**options)
    x, dy = rng.normal(1, 2, (2, 4000, 3)).astype("float32")
    stock(x * 2, training=True)
    stock.beta.assign([1, 2, 3])
    ours.build(x.shape)
    ours.set_weights(stock.get_weights())
    for a, b in zip(with_gradients(ours, x, dy), with_gradients(stock, x, dy), strict=True):
        np.testing.assert_allclose(numpy(a), numpy(b), rtol=1e-4, atol=1e-4)
    ours(x, training=True)
    stock(x, training=True)
    for a, b in zip(ours.get_weights(), stock.get_weights(), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4)


@pytest.mark.parametrize("renorm", [False, True])
def test_files_keep_class_config_and_weights(renorm, tmp_path, rng):
    def build():
        layer = BatchNorm(
            momentum=0.9, gamma_regularizer="l2", beta_constraint="non_neg", renorm=renorm, name="b"
        )
        return keras.Sequential([keras.Input((3,)), layer])

    model, other = build(), build()
    model(rng.normal(size=(8, 3)), training=True)
    model.save(tmp_path / "m.keras")
    model.save_weights(tmp_path / "m.weights.h5")
    other.load_weights(tmp_path / "m.weights.h5")
    for loaded in (keras.saving.load_model(tmp_path / "m.keras"), other):
        np.testing.assert_equal(loaded.get_weights(), model.get_weights())
        assert loaded.layers[0].get_config() == model.layers[0].get_config()
        assert type(loaded.layers[0]) is BatchNorm
        assert numpy(loaded.losses[0]) == pytest.approx(0.03)


def test_config_has_the_arguments_of_keras_layer():
    assert BatchNorm(name="b").get_config() == layers.BatchNormalization(name="b").get_config()


@pytest.mark.parametrize("jit", [False, True])
def test_fit_with_free_shapes_and_a_partial_batch(jit, rng):
    if jit and keras.config.backend() == "torch":
        pytest.skip("torch.compile takes minutes")
    layer = BatchNorm()
    model = keras.Sequential([keras.Input((None, None, 4)), layer, layers.GlobalMaxPooling2D()])
    model.compile("sgd", "mse", jit_compile=jit)
    x = rng.normal(3, 2, (19, 40, 41, 4)).astype("float32")
    model.fit(x, np.zeros((19, 4)), batch_size=16, verbose=0)
    np.testing.assert_allclose(statistics(layer), [[3] * 4, [4] * 4], rtol=0.1)
    assert (numpy(layer.gamma) < 1).all()


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: BatchNorm(momentum=2), "`momentum` must be a float in the range"),
        (lambda: BatchNorm(renorm_momentum=2), "`renorm_momentum` must be between 0 and 1"),
        (lambda: BatchNorm(epsilon=-1), "`epsilon` must not be negative"),
        (lambda: BatchNorm(axis=[1, 2]), "`axis` must be one integer"),
        (lambda: BatchNorm(axis=3).build((None, 2)), "axis=3 for an input of shape"),
        (lambda: BatchNorm().build((2, None)), "an axis of known size"),
        (lambda: BatchNorm(renorm=True, renorm_clipping={"r": 1}), "invalid keys"),
        (lambda: BatchNorm(renorm=True, renorm_clipping={"dmax": -1}), "non-negative"),
        (lambda: BatchNorm()(np.ones((2, 2)), mask=np.ones((2, 2))), "without the channel axis"),
    ],
)
def test_bad_arguments(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make()
