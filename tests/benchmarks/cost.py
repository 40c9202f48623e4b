"""What an export costs at a usual size and at ten times it: python -m tests.benchmarks.cost"""

import json
import re
import sys
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
from keras import layers as L

from keras_bn_export import export
from tests.benchmarks.timing import header, row, times
from tests.support import python, randomised

BN = L.BatchNormalization


def embedding(megabytes):
    layers = [L.Embedding(megabytes * 4000, 64), L.GlobalAveragePooling1D(), L.Dense(1, "sigmoid")]
    return keras.Sequential([keras.Input((20,), dtype="int32"), *layers]), None


def dense(megabytes):
    width = round((megabytes * 1e6 / 16) ** 0.5)
    layers = [layer for _ in range(4) for layer in (L.Dense(width), BN(), L.ReLU())]
    return keras.Sequential([keras.Input((width,)), *layers, L.Dense(10, "softmax")]), None


def heads(count):
    x = keras.Input((32,))
    shared = L.ReLU()(BN()(L.Dense(64)(x)))
    return keras.Model(x, [L.Dense(3, "softmax")(shared) for _ in range(count)]), None


def steps(count):
    layers = [BN(), L.LSTM(32, return_sequences=True), L.GRU(32), L.Dense(2)]
    return keras.Sequential([keras.Input((count, 8)), *layers]), None


def images(side):
    layers = [keras.Input((side, side, 3))]
    for filters in (32, 32, 64):
        layers += [L.Conv2D(filters, 3, padding="same"), BN(), L.ReLU()]
    return keras.Sequential([*layers, L.GlobalAveragePooling2D(), L.Dense(10, "softmax")]), None


def images_with_data(side):
    return images(side)[0], np.random.default_rng(0).random((64, side, side, 3), "float32")


# Ten times the pixels is 3.16 times the side.
CASES = {
    "One embedding, MB": (embedding, 10, 100),
    "Dense layers, MB": (dense, 10, 100),
    "Output heads": (heads, 6, 60),
    "Steps of two RNN layers": (steps, 200, 2000),
    "Image side": (images, 128, 405),
    "Image side, with data": (images_with_data, 128, 405),
}


def peak_megabytes():
    return int(re.search(r"VmHWM:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3


def measure(name, size):
    """Seconds, and the rise in peak memory, of the first export in this process."""
    keras.utils.set_random_seed(0)
    model, data = CASES[name][0](size)
    randomised(model)
    before, start = peak_megabytes(), time.perf_counter()
    with tempfile.TemporaryDirectory() as folder:
        export(model, folder, data=data)
    return time.perf_counter() - start, peak_megabytes() - before


def table():
    columns = ("Sizes", "Seconds", "Growth", "Extra peak MB", "Growth")
    header("The cost of `export`, check included", "What grows tenfold", *columns)
    for name, (_, *sizes) in CASES.items():
        runs = [python("-m", __spec__.name, name, size).stdout for size in sizes]
        (s, mb), (large_s, large_mb) = (json.loads(run.splitlines()[-1]) for run in runs)
        seconds, memory = f"{s:.1f}, {large_s:.1f}", f"{mb:.0f}, {large_mb:.0f}"
        row(
            name, "{}, {}".format(*sizes), seconds, times(large_s / s), memory, times(large_mb / mb)
        )


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure(sys.argv[1], int(sys.argv[2]))))
    else:
        table()
