"""`BatchNorm` in the place of Keras's layer: its type, its weights, and when it warms up."""

import copy

import keras
import numpy as np
import pytest
from keras import layers

from keras_bn import BatchNorm
from tests.support import numpy, randomised, tensorflow_only

STOCK = layers.BatchNormalization
ROWS = np.array([[-1, -1], [3, 3]], "float32")  # Mean 1, unbiased variance 8.


def network(first, second, units=2):
    inner = keras.Sequential([keras.Input((2,)), second(center=False), first(renorm=True)])
    return keras.Sequential([keras.Input((2,)), first(), second(), inner, layers.Dense(units)])


def through_file(name, **options):
    def route(source, target, folder):
        (source.save_weights if ".weights." in name else source.save)(folder / name)
        target.load_weights(folder / name, **options)

    return route


def through_shards(source, target, folder):
    source.save_weights(folder / "w.weights.json", max_shard_size=4e-8)
    target.load_weights(folder / "w.weights.json")


def through_lists(source, target, folder):
    target.set_weights(source.get_weights())


def through_checkpoint(source, target, folder):
    import tensorflow as tf

    path = tf.train.Checkpoint(model=source).write(str(folder / "c"))
    tf.train.Checkpoint(model=target).read(path).assert_consumed()


every_route = pytest.mark.parametrize(
    "route",
    [
        *(pytest.param(through_file(n), id=n) for n in ("w.weights.h5", "m.keras", "m.h5")),
        through_shards,
        through_lists,
        pytest.param(through_checkpoint, marks=tensorflow_only),
    ],
)


def step(layer):
    """The mean and variance of the first channel after one more update."""
    layer(ROWS, training=True)
    return numpy(layer.moving_mean)[0], numpy(layer.moving_variance)[0]


def test_it_is_keras_layer_with_the_same_weights():
    ours, stock = network(BatchNorm, BatchNorm), network(STOCK, STOCK)
    assert isinstance(ours.layers[0], STOCK)
    assert [w.name for w in ours.weights] == [w.name for w in stock.weights]
    assert type(copy.deepcopy(ours).layers[0]) is BatchNorm


def test_default_names():
    keras.backend.clear_session(free_memory=False)
    assert [BatchNorm().name, BatchNorm().name] == ["batch_norm", "batch_norm_1"]


@every_route
@pytest.mark.parametrize("others", [(STOCK, STOCK), (BatchNorm, STOCK)], ids=["stock", "mixed"])
def test_weights_pass_both_ways(route, others, tmp_path):
    ours, other = network(BatchNorm, BatchNorm), network(*others)
    for seed, (source, target) in enumerate([(ours, other), (other, ours)]):
        route(randomised(source, seed), target, tmp_path)
        np.testing.assert_equal(target.get_weights(), source.get_weights())


@pytest.mark.parametrize("name", ["w.weights.h5", "m.keras", "m.h5"])
@pytest.mark.parametrize(("saved", "loading"), [(STOCK, BatchNorm), (BatchNorm, STOCK)])
def test_skip_mismatch_skips_only_the_head(name, saved, loading, tmp_path):
    source, target = randomised(network(saved, saved)), network(loading, loading, units=5)
    with pytest.warns(UserWarning, match="Skipping|could not be loaded"):
        through_file(name, skip_mismatch=True)(source, target, tmp_path)
    np.testing.assert_equal(target.get_weights()[:-2], source.get_weights()[:-2])


@every_route
@pytest.mark.parametrize("steps_before", [0, 2])
def test_loaded_statistics_are_warm(route, steps_before, tmp_path):
    source, target = (keras.Sequential([keras.Input((2,)), bn()]) for bn in (STOCK, BatchNorm))
    source.layers[0].moving_variance.assign([10, 10])
    for _ in range(steps_before):
        step(target.layers[0])
    route(source, target, tmp_path)
    assert step(target.layers[0]) == pytest.approx((0.01, 9.98))
    assert step(target.layers[0]) == pytest.approx((0.0199, 9.9602))


def test_assigned_and_initialized_statistics_are_warm():
    assigned, initialized = BatchNorm(), BatchNorm(moving_mean_initializer="ones")
    assigned.build(ROWS.shape)
    assigned.moving_mean.assign([1, 1])
    assert step(assigned) == step(initialized) == pytest.approx((1, 1.07))


def test_initial_weights_start_the_warm_up_again():
    layer = BatchNorm()
    layer.build(ROWS.shape)
    initial = copy.deepcopy(layer.get_weights())
    for _ in range(3):
        layer(ROWS * 5, training=True)
    layer.set_weights(initial)
    assert step(layer) == (1, 8)


def test_the_warm_up_goes_on_across_epochs_and_evaluations():
    model = keras.Sequential([keras.Input((2,)), layer := BatchNorm()])
    model.compile("sgd", "mse")
    model.fit(ROWS, ROWS, validation_data=(ROWS, ROWS), epochs=2, verbose=0)
    model.fit(ROWS + 12, ROWS, verbose=0)
    assert numpy(layer.moving_mean) == pytest.approx([11, 11])  # The third update weighs 10 / 12.


@tensorflow_only
def test_a_saved_model_can_go_on_training(tmp_path):
    import tensorflow as tf

    module = tf.Module()
    module.layer = layer = BatchNorm()
    layer.build(ROWS.shape)

    @tf.function(input_signature=[tf.TensorSpec((2, 2))])
    def train(x):
        layer(x, training=True)
        return tf.convert_to_tensor(layer.moving_variance)

    module.train = train
    tf.saved_model.save(module, tmp_path)
    loaded = tf.saved_model.load(tmp_path)
    np.testing.assert_array_equal(loaded.train(ROWS), [8, 8])
