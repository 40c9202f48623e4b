"""What folds, in what time and memory: python -m tests.benchmarks.fold [size memory]"""

import re
import sys
import time
from pathlib import Path

import keras
from keras import layers as L

from keras_bn import fold
from keras_bn.graph.structure import building
from tests.benchmarks.timing import header, row, times
from tests.support import chain, graph, randomised

APPLICATIONS = [
    "ResNet50",
    "MobileNetV2",
    "EfficientNetB0",
    "Xception",
    "InceptionV3",
    "NASNetMobile",
    "ResNet50V2",
    "DenseNet121",
]


def timed_fold(model):
    start = time.perf_counter()
    report = fold(model).report
    return len(report.batch_norms), len(report.kept), time.perf_counter() - start


class Block(keras.Layer):
    def __init__(self):
        super().__init__()
        self.conv, self.bn = L.Conv2D(8, 3, padding="same"), L.BatchNormalization()

    def call(self, x):
        return keras.ops.relu(x + self.bn(self.conv(keras.ops.relu(x))))


def deep(count):
    kinds = (lambda: L.Dense(16, "relu"), L.BatchNormalization)
    return chain((16,), *(kinds[i % 2]() for i in range(count)))


def wide(count):
    return graph((16,), lambda x: [L.BatchNormalization()(L.Dense(2)(x)) for _ in range(count)])


def blocks(count):
    return chain((8, 8, 8), *(Block() for _ in range(count)))


def size():
    header("Folding", "Model", "BNs", "Kept", "Seconds")
    for name in APPLICATIONS:
        row(name, *timed_fold(randomised(getattr(keras.applications, name)(weights=None))))
    kinds = [(deep, 100, "layers"), (wide, 6, "output heads"), (blocks, 10, "custom blocks")]
    for make, usual, parts in kinds:
        for count in (usual, 10 * usual):
            with building(count):
                model = make(count)
            row(f"{count} {parts}", *timed_fold(model))


def megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1e3


def memory():
    """Needs Linux, where a process can reset its peak."""
    header("Memory for folding", "Model", "Weights, MB", "Extra at the peak")
    norm = L.BatchNormalization
    models = {
        "Embedding": lambda: chain((5,), L.Embedding(100_000, 250), dtype="int32"),
        "Embedding, BN": lambda: chain((5,), L.Embedding(100_000, 250), norm(), dtype="int32"),
        "BN, Dense, BN": lambda: chain((5000,), norm(), L.Dense(5000), norm()),
        "Ten of Dense, BN": lambda: chain(
            (1600,), *(layer for _ in range(10) for layer in (L.Dense(1600), norm()))
        ),
    }
    fold(deep(2))
    for name, make in models.items():
        model = make()
        Path("/proc/self/clear_refs").write_text("5")
        before, weights = megabytes("VmRSS"), model.count_params() * 4 / 1e6
        fold(model)
        row(name, weights, times((megabytes("VmHWM") - before) / weights))


if __name__ == "__main__":
    for part in sys.argv[1:] or ["size", "memory"]:
        globals()[part]()
