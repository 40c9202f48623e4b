"""What folds and how fast, and the bias map: python -m tests.benchmarks.fold [size bias_map]"""

import sys
import tempfile
import time
from pathlib import Path

import keras
import numpy as np
from keras import layers as L

from keras_bn import fold
from keras_bn.graph.structure import building
from keras_bn_export import export
from tests.benchmarks.networks import RUNTIMES, build, data
from tests.benchmarks.timing import header, race, row, times
from tests.support import assert_same_outputs, chain, randomised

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


def size():
    header("Folding", "Model", "BNs", "Kept", "Seconds")
    for name in APPLICATIONS:
        row(name, *timed_fold(randomised(getattr(keras.applications, name)(weights=None))))
    for count in (100, 250, 500, 1000):
        with building(count):
            kinds = (lambda: L.Dense(16, "relu"), L.BatchNormalization)
            model = chain((16,), *(kinds[i % 2]() for i in range(count)))
        row(f"{count} layers", *timed_fold(model))


def with_bias_maps(model):
    """Each BN before a padded convolution as a scaled kernel and a constant added after it."""
    x = image = keras.Input(model.input_shape[1:])
    pending = []
    for layer in model.layers:
        if isinstance(layer, L.BatchNormalization):
            pending = [layer]
        elif isinstance(layer, L.Conv2D) and pending:
            zero = np.zeros((1, *x.shape[1:]), "float32")
            shift = pending[0](zero)
            scale = (pending.pop()(zero + 1) - shift)[0, 0, 0, :, None]
            conv = L.Conv2D(layer.filters, 3, padding="same", use_bias=False)
            x = L.ReLU()(conv(x) + np.array(layer.convolution_op(shift, layer.kernel) + layer.bias))
            conv.kernel.assign(layer.kernel * scale)
        else:
            x = layer(x)
    return keras.Model(image, x)


def bias_map():
    header(
        "Bias maps against kept BNs in the CNN, ms",
        "Runtime",
        "Batch",
        "Kept",
        "Maps",
        "Maps' speed",
    )
    kept = fold(build("CNN")).model
    models = {"kept": kept, "maps": with_bias_maps(kept)}
    assert_same_outputs(*(model(data(kept, 2)) for model in models.values()))
    with tempfile.TemporaryDirectory() as scratch:
        for name, model in models.items():
            export(model, Path(scratch) / name)
        for runtime, opener in RUNTIMES.items():
            runners = {name: opener(Path(scratch) / name) for name in models}
            for batch in (1, 64):
                ms = race({name: on(data(kept, batch)) for name, on in runners.items()})
                row(runtime, batch, ms["kept"], ms["maps"], times(ms["kept"] / ms["maps"]))


if __name__ == "__main__":
    for part in sys.argv[1:] or ["size", "bias_map"]:
        globals()[part]()
