import keras
import numpy as np
import pytest

import keras_bn_models as models
from keras_bn import BatchNorm, InputError, fold
from keras_bn.graph.structure import batch_norms
from tests import fashion

KINDS = {"ours": BatchNorm, "keras": keras.layers.BatchNormalization, "none": None}


@pytest.mark.parametrize("norm", KINDS)
@pytest.mark.parametrize(
    ("build", "count"),
    [(models.mlp, 2), (models.paper_network, 3), (models.cnn, 3), (models.residual_network, 9)],
)
def test_networks_take_raw_pixels_and_fold_whole(build, count, norm, rng):
    model = build((32, 32, 3), norm=norm)
    assert [type(bn) for bn in batch_norms(model).values()] == [KINDS[norm]] * count * (
        norm != "none"
    )
    scores = model(rng.integers(0, 256, (2, 32, 32, 3), "uint8"))
    assert scores.shape == (2, 10)
    assert 0.01 < np.min(scores) < np.max(scores) < 0.5
    assert not fold(model).report.kept


def test_the_course_classifier_learns(rng):
    x = rng.normal(size=(512, 2)) * [1, 30]
    model = models.course_classifier(2)
    assert model.fit(x, x[:, 1] > 0, epochs=5, verbose=0).history["accuracy"][-1] > 0.9


def test_the_bundled_digits_are_shuffled_and_split():
    data = models.load_data()
    assert (data.x_train.shape, data.x_test.shape) == ((4000, 28, 28, 1), (1000, 28, 28, 1))
    assert (data.x_train.dtype, data.x_train.max()) == ("uint8", 255)
    assert np.bincount(data.y_test).min() > 70


def test_tensorflow_datasets(fashion_mnist):
    data = models.load_data("fashion_mnist")
    assert (data.x_train.shape, data.y_test.shape) == ((300, 28, 28, 1), (100,))
    assert set(data.y_train) == set(range(10))


def test_a_failed_download_is_an_error(tmp_path, monkeypatch):
    with fashion.offline():
        monkeypatch.setattr("tensorflow_datasets.core.constants.DATA_DIR", str(tmp_path))
        with pytest.raises(
            InputError, match="could not load cifar10: .*offline\nCheck the network"
        ):
            models.load_data("cifar10")
    with pytest.raises(InputError, match="Choose from digits"):
        models.load_data("imagenet")
