import os

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
os.environ.setdefault("MPLBACKEND", "Agg")

import keras
import numpy as np
import pytest


@pytest.fixture(autouse=True)
def seeded():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_dtype_policy("float32")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture(scope="session")
def fashion_folder(tmp_path_factory):
    from tests import fashion

    if not fashion.DEBIAN.exists():
        pytest.skip("needs Debian's dataset-fashion-mnist")
    fashion.prepare(folder := tmp_path_factory.mktemp("tfds"), train=300, test=100)
    return folder


@pytest.fixture
def fashion_mnist(fashion_folder, monkeypatch):
    """tensorflow-datasets, offline, with a small part of Fashion-MNIST prepared."""
    from tests import fashion

    with fashion.offline():
        monkeypatch.setattr("tensorflow_datasets.core.constants.DATA_DIR", str(fashion_folder))
        yield
