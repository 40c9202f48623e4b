import keras
import numpy as np
import pytest
from keras import layers as L

from keras_bn import BatchNorm, InputError, convert
from keras_bn.graph.structure import batch_norms
from tests.support import assert_same_outputs, chain, graph, numpy, sample


class Block(L.Layer):
    def build(self, shape):
        self.bn = L.BatchNormalization()
        self.bn.build(shape)

    def call(self, x):
        return self.bn(x)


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


def test_says_what_it_cannot_convert():
    model = chain((4,), Block(name="block"))
    with pytest.warns(UserWarning, match="'block' is a custom layer"):
        assert_same_outputs(model(sample(model)), convert(model)(sample(model)), 0)
    with pytest.raises(InputError, match="no graph to copy"):
        convert(keras.Sequential([L.Dense(1)]))
