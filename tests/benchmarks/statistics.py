"""The cost of `recalibrate`, and the one-pass error: python -m tests.benchmarks.statistics"""

import time
from unittest import mock

import keras
import numpy as np

from keras_bn import recalibrate
from keras_bn.graph import batch_norms
from keras_bn.statistics import population
from keras_bn_models import cnn, load_data, mlp, residual_network
from tests.benchmarks.timing import header, row
from tests.support import numpy


def seconds(function, *args, **options):
    start = time.perf_counter()
    function(*args, **options)
    return time.perf_counter() - start


def stored(model):
    layers = batch_norms(model).values()
    mean = np.concatenate([numpy(bn.moving_mean) for bn in layers])
    return mean, np.sqrt(np.concatenate([numpy(bn.moving_variance) + bn.epsilon for bn in layers]))


if __name__ == "__main__":
    times = ("`predict`, s", "Exact, s", "Exact, no cache, s", "One pass, s")
    header("Recalibrating on 4,000 digits", "Model", "BNs", *times, "Mean off by", "Std off by")
    x, y, *_ = load_data()
    for make in (mlp, cnn, residual_network):
        keras.utils.set_random_seed(0)
        model = make()
        model.fit(x, y, batch_size=64, verbose=0)
        model.predict(x[:256], batch_size=256, verbose=0)
        costs = [seconds(model.predict, x, batch_size=256, verbose=0)]
        one_pass = seconds(recalibrate, model, x, exact=False, verbose=0)
        rough_mean, rough_std = stored(model)
        costs.append(seconds(recalibrate, model, x, verbose=0))
        with mock.patch.object(population, "CACHE_BYTES", 0):
            costs.append(seconds(recalibrate, model, x, verbose=0))
        mean, std = stored(model)
        errors = (
            f"{np.abs((rough_mean - mean) / std).max():.3f} std",
            f"{np.abs(rough_std / std - 1).max():.1%}",
        )
        row(model.name, len(batch_norms(model)), *costs, one_pass, *errors)
