import functools
import types

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

from keras_bn import BatchNorm, InputError, convert
from keras_bn.graph.structure import batch_norms, walk
from tests.support import (
    assert_same_outputs,
    chain,
    graph,
    numpy,
    randomised,
    sample,
    tensorflow_only,
)


class Block(L.Layer):
    """It has no config, and reaches its layers in every way."""

    def __init__(self, activation):
        super().__init__()
        self.norms = {"all": [L.BatchNormalization(), (L.BatchNormalization(),)]}
        self.first = lambda x: activation(self.norms["all"][0](x))
        self.second = functools.partial(self.apply, self.norms["all"][1][0])
        self.parts = types.SimpleNamespace(dense=L.Dense(4))
        self.dense, self.dropout = self.parts.dense, L.Dropout(0.5)
        self.add_weight(shape=(), initializer="ones", regularizer="l2")

    def apply(self, layer, x):
        return layer(x) * self.weights[0]

    def call(self, x):
        return self.dropout(self.parts.dense(self.second(self.first(x))))


class Counting(keras.Model):
    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.seen = keras.metrics.Sum(name="seen")

    def compute_metrics(self, x, y, y_pred, sample_weight=None):
        return {"mine": 1.0}


def flags(model):
    layers = [(path, layer.trainable) for path, layer in walk(model)]
    return sorted(layers), [(weight.name, weight.trainable) for weight in model.weights]


def checked_convert(model, x):
    """The copy answers alike, and trains without moving the source."""
    ours, before = convert(model), model.get_weights()
    assert type(ours) is type(model)
    assert {type(bn) for bn in batch_norms(ours).values()} == {BatchNorm}
    assert BatchNorm not in {type(bn) for bn in batch_norms(model).values()}
    assert flags(ours) == flags(model)
    assert len(ours.losses) == len(model.losses)
    assert not ours.compiled
    assert_same_outputs(model(x), ours(x), 1e-6)
    ours.compile("sgd", "mse", run_eagerly=True)
    ours.fit(x, x, verbose=0)
    np.testing.assert_equal(model.get_weights(), before)
    return ours


def test_swaps_every_bn_and_keeps_predictions_names_and_freezing():
    base = chain((3, 4), L.Dense(4), L.BatchNormalization(center=False))
    base.trainable = False
    shared, stepped = L.BatchNormalization(renorm=True), L.TimeDistributed(L.BatchNormalization())
    model = graph((3, 4), lambda x: {"y": stepped(shared(base(x, training=False)) + shared(x))})
    ours = convert(model)
    assert [type(bn) for bn in batch_norms(ours).values()] == [BatchNorm] * 3
    assert list(batch_norms(ours)) == list(batch_norms(model))
    assert not ours.get_layer(base.name).trainable
    assert len(ours.trainable_weights) == len(model.trainable_weights)
    assert not {id(w) for w in ours.weights} & {id(w) for w in model.weights}
    assert_same_outputs(model(sample(model))["y"], ours(sample(model))["y"], 0)


def test_fine_tuning_goes_on_from_the_trained_statistics():
    model = chain((4,), L.BatchNormalization())
    ours, x = convert(model), sample(model, 16)
    assert isinstance(ours, keras.Sequential)
    ours(x, training=True)
    model(x, training=True)
    means = [numpy(m.layers[0].moving_mean) for m in (ours, model)]
    np.testing.assert_allclose(*means, atol=1e-6)


def test_keeps_the_class_of_a_functional_model():
    x = keras.Input((4,))
    model = randomised(Counting(x, L.Dense(4)(L.BatchNormalization()(x))))
    ours = checked_convert(model, sample(model))
    assert "mine" in ours.history.history
    assert ours.seen is not model.seen


@pytest.mark.parametrize("whole", [False, True])
def test_subclassed_models_and_custom_layers(whole):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.block = Block(ops.tanh)

        def call(self, x):
            return self.block(x)

    model = Net() if whole else keras.Sequential([Block(ops.tanh)])
    x = np.random.default_rng(0).normal(size=(3, 4)).astype("float32")
    model.compile("adam", "mse", run_eagerly=True)
    model.fit(x, x, verbose=0)
    ours = checked_convert(randomised(model), x)
    assert not any(map(np.array_equal, ours.get_weights()[-2:], model.get_weights()[-2:]))


def test_a_model_that_only_holds_others():
    gan = keras.Model()
    gan.generator = chain((4,), L.BatchNormalization())
    assert type(convert(gan).generator.layers[0]) is BatchNorm


def test_a_converted_subclass_saves_and_loads(tmp_path):
    class Net(keras.Model):
        def __init__(self, **kwargs):
            super().__init__(**kwargs)
            self.steps = [L.Dense(4), L.BatchNormalization()]

        def call(self, x):
            return self.steps[1](self.steps[0](x))

    model, x = Net(), np.ones((2, 4), "float32")
    model(x)
    convert(randomised(model)).save(tmp_path / "m.keras")
    assert_same_outputs(model(x), keras.saving.load_model(tmp_path / "m.keras", {"Net": Net})(x))


def test_keeps_every_flag_at_any_depth():
    bn, rnn = L.BatchNormalization(), L.LSTM(4, use_cudnn=False, return_sequences=True)
    inner = chain((3, 4), L.Dense(4), bn, rnn)
    model = chain((3, 4), base := chain((3, 4), inner), L.BatchNormalization())
    base.trainable = False
    inner.trainable = True
    bn.trainable = False
    model.layers[1].gamma.trainable = False
    ours = checked_convert(model, sample(model))
    assert ours.layers[0].layers[0].layers[2].use_cudnn is False


def test_says_what_it_cannot_convert():
    class Own(L.BatchNormalization):
        pass

    with pytest.warns(UserWarning, match="'own' is a subclass"):
        assert type(convert(chain((4,), Own(name="own"))).layers[0]) is Own
    with pytest.raises(InputError, match="no weights yet"):
        convert(keras.Sequential([L.Dense(1)]))


@tensorflow_only
def test_a_frozen_layer_that_cannot_be_copied_is_reported():
    import tensorflow as tf

    model = chain((4,), L.Dense(4, name="frozen", trainable=False))
    model.layers[0].traced = tf.function(model.layers[0].call)
    with pytest.warns(UserWarning, match="'frozen' cannot be copied"):
        assert convert(model).layers[0] is model.layers[0]
    model.traced = tf.function(model.call)
    with pytest.raises(InputError, match="cannot be copied"):
        convert(model)
