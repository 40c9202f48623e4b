"""Files written by earlier releases. Add to `stored/`; never regenerate what is there."""

import keras
import numpy as np

from keras_bn import BatchNorm
from tests.support import ROOT

STORED = ROOT / "tests/stored"


def test_model_and_weights_of_version_1():
    rebuilt = keras.Sequential([keras.Input((2,)), BatchNorm(), BatchNorm(renorm=True)])
    rebuilt.load_weights(STORED / "v1.weights.h5")
    for model in (keras.saving.load_model(STORED / "v1.keras"), rebuilt):
        # One step on the rows (0, 1) and (2, 5).
        np.testing.assert_array_equal(model.layers[0].get_weights()[2:4], [[1, 3], [2, 8]])
        assert [float(layer.updates) for layer in model.layers] == [1, 1]
        assert model.layers[1].renorm
