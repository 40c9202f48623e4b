"""Our .tflite files against Keras's: python -m tests.benchmarks.litert --help"""

import argparse
import contextlib
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter
from keras import layers as L

from keras_bn_export import export
from keras_bn_export.formats.litert.flatbuffer import ops_in
from keras_bn_export.model import open_model
from tests.benchmarks import networks
from tests.benchmarks.networks import EVERY_KIND, data
from tests.benchmarks.timing import geometric_mean, header, race, row, times
from tests.support import chain

AFTER_RELU = "BN after ReLU"
MODELS = [AFTER_RELU, *(name for name in EVERY_KIND if name not in ("ResNet50", "Lookups"))]


def source_of(name):
    if name != AFTER_RELU:
        return networks.build(name) if name in EVERY_KIND else open_model(name)
    blocks = [layer for _ in range(6) for layer in (L.Dense(64, "relu"), L.BatchNormalization())]
    return chain((40,), *blocks, L.Dense(10, "softmax"))


def build(options):
    """Keras's file as it comes, and with the batch fixed at 1, which its recurrent layers need."""
    for name in options.models:
        folder = options.folder / Path(name).stem
        source = source_of(name)
        model = getattr(source, "model", source)
        x = data(model, 1, 1)
        export(source, folder, data=None if hasattr(model, "inputs") else x, formats=["litert"])
        np.savez(folder / "case.npz", x=x, y=model(x, training=False))
        fixed = [tf.TensorSpec(x.shape, x.dtype)]
        for file, signature in (("usual", None), ("fixed", fixed)):
            path = folder / f"{file}.tflite"
            if not path.exists():
                with contextlib.suppress(Exception):
                    model.export(str(path), "litert", verbose=False, input_signature=signature)


def runner(path, case):
    """A function that runs the file on one row and one thread; None if it fails or is wrong."""
    try:
        runtime = Interpreter(str(path), num_threads=1)
        (given,), (wanted,) = runtime.get_input_details(), runtime.get_output_details()
        runtime.resize_tensor_input(given["index"], case["x"].shape)
        runtime.allocate_tensors()
        x = case["x"]

        def run():
            runtime.set_tensor(given["index"], x)
            runtime.invoke()
            return runtime.get_tensor(wanted["index"])

        np.testing.assert_allclose(run(), case["y"], atol=1e-3 * np.abs(case["y"]).max())
    except (AssertionError, RuntimeError, ValueError):
        return None
    return run


def table(options):
    columns = ("Ops, Keras", "Ours", "kB, Keras", "Ours", "Our ms", "Speed-up", "Batch fixed")
    header("LiteRT at batch 1", "Model", *columns)
    ratios = {"usual": [], "fixed": []}
    for name in (Path(name).stem for name in options.models):
        folder = options.folder / name
        paths = {side: folder / f"{side}.tflite" for side in ("usual", "model", "fixed")}
        runs = {side: runner(path, np.load(folder / "case.npz")) for side, path in paths.items()}
        ms = race({side: run for side, run in runs.items() if run}, options.seconds, rounds=7)
        contents = [
            paths[side].read_bytes() for side in ("usual" if "usual" in ms else "fixed", "model")
        ]
        for side in ratios.keys() & ms.keys():
            ratios[side].append(ms[side] / ms["model"])
        row(
            name,
            *(len(ops_in(content)) for content in contents),
            *(len(content) // 1000 for content in contents),
            ms["model"],
            *(times(ratios[side][-1]) if side in ms else "fails" for side in ratios),
        )
    print("\nGeometric means:", *map(geometric_mean, ratios.values()))


PARTS = {"build": build, "table": table}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", help="model files to add to the built-in models")
    parser.add_argument("--only", nargs="+", help="built-in models or files, instead of all")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--folder", type=Path, help="where to keep the files between runs")
    parser.add_argument("--seconds", type=float, default=2.0, help="for each model")
    options = parser.parse_args()
    options.models = [*(options.only or MODELS), *options.files]
    with tempfile.TemporaryDirectory() as scratch:
        options.folder = options.folder or Path(scratch)
        for part in options.parts:
            PARTS[part](options)
