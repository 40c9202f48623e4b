"""Our files against those of Keras's own export: python -m tests.benchmarks.export --help"""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import keras
import numpy as np

from keras_bn_export import export
from keras_bn_export.model import open_model
from tests.benchmarks import networks
from tests.benchmarks.networks import EVERY_KIND, RUNTIMES, data, usual_export
from tests.benchmarks.timing import geometric_mean, header, race, row, times

USUAL = """import sys, keras, numpy
model = keras.saving.load_model(sys.argv[1])
model(numpy.zeros((1, *model.input_shape[1:])))
model.export(sys.argv[2], format="onnx")"""
FILE_BATCH = 16


def build(options):
    """Write each model's inputs and both sides' files. Keras's are kept from an earlier run."""
    for name in options.models:
        folder = options.folder / Path(name).stem
        folder.mkdir(parents=True, exist_ok=True)
        if name in EVERY_KIND:
            source = model = networks.build(name)
            x = data(model, EVERY_KIND[name][1], 1)
        else:
            source = open_model(name)
            model, x = source.model, data(source.model, FILE_BATCH, 1)
        np.savez(folder / "inputs.npz", *keras.tree.flatten(x))
        shutil.rmtree(folder / "ours", ignore_errors=True)
        export(source, folder / "ours", data=None if hasattr(model, "inputs") else x)
        if not (folder / "usual").exists():
            try:
                usual_export(model, folder / "usual")
            except Exception as error:
                print(f"{name}: Keras's export raises {type(error).__name__}")


def compare(folder, opener, seconds):
    """At batch 1 and at the large batch: our ms, and the speed-up if Keras's file is right."""
    arrays = list(np.load(folder / "inputs.npz").values())
    batches = [[x[:rows] for x in arrays] for rows in (1, None)]
    batches = [x if len(x) > 1 else x[0] for x in batches]
    sides = {"ours": list(map(opener(folder / "ours"), batches))}
    try:
        usual = list(map(opener(folder / "usual"), batches))
        wanted, got = (keras.tree.flatten(runs[-1]())[0] for runs in (sides["ours"], usual))
        np.testing.assert_allclose(got, wanted, atol=1e-3 * np.abs(wanted).max())
        sides["usual"] = usual
    except Exception as error:
        print(f"{folder.name}: Keras's file fails with {type(error).__name__}", file=sys.stderr)
    for index in range(len(batches)):
        ms = race({side: runs[index] for side, runs in sides.items()}, seconds, rounds=9)
        yield ms["ours"], ms["usual"] / ms["ours"] if "usual" in ms else None


def table(options):
    """One runtime, with oneDNN as this process has it."""
    title = options.runtime
    if title == "SavedModel":
        title += f", TF_ENABLE_ONEDNN_OPTS={os.environ.get('TF_ENABLE_ONEDNN_OPTS', 'unset')}"
    header(f"{title}: speed-up (our ms)", "Model", "Batch 1", "Large batch")
    ratios = []
    for name in (Path(name).stem for name in options.models):
        results = list(compare(options.folder / name, RUNTIMES[options.runtime], options.seconds))
        row(name, *(f"{times(r) if r else 'Keras fails'} ({ms:.3g})" for ms, r in results))
        ratios += [ratio for _, ratio in results if ratio]
    print(f"\nGeometric mean: {geometric_mean(ratios)}", flush=True)


def tables(options):
    """TensorFlow reads its oneDNN switch once, so each table has a process of its own."""
    for runtime, switch in (("onnxruntime", "0"), ("SavedModel", "0"), ("SavedModel", "1")):
        words = ["--parts", "table", "--runtime", runtime, "--folder", options.folder]
        words += ["--seconds", str(options.seconds), "--only", *options.models]
        environment = os.environ | {"TF_ENABLE_ONEDNN_OPTS": switch}
        subprocess.run([sys.executable, "-m", __spec__.name, *words], env=environment, check=True)


def cost(*arguments):
    """Seconds and peak resident megabytes of a process."""
    start, peak = time.perf_counter(), 0
    process = subprocess.Popen(
        list(map(str, arguments)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    while process.poll() is None:
        # Linux's own high-water mark; getrusage would count the memory of this parent too.
        status = Path(f"/proc/{process.pid}/status").read_text()
        peak = max(
            [peak, *(int(line.split()[1]) for line in status.splitlines() if "VmHWM" in line)]
        )
        time.sleep(0.005)
    assert process.returncode == 0
    return time.perf_counter() - start, peak / 1024


def command(options):
    scratch = options.folder
    header("From a .keras file to ONNX", "Model", "Keras, s", "Ours, s", "Keras, MB", "Ours, MB")
    ours = Path(sys.executable).with_name("keras-bn")
    for name in ("MLP", "ResNet50"):
        networks.build(name).save(path := scratch / "model.keras")
        rounds = [
            (
                *cost(sys.executable, "-c", USUAL, path, scratch / "usual.onnx"),
                *cost(ours, "export", path, "-o", scratch / "ours", "--format", "onnx"),
            )
            for _ in range(options.rounds)
        ]
        usual_s, usual_mb, our_s, our_mb = map(statistics.median, zip(*rounds, strict=True))
        row(name, usual_s, our_s, usual_mb, our_mb)
    print(
        f"\nkeras-bn --help: {statistics.median(cost(ours, '--help')[0] for _ in range(5)):.3f} s"
    )


PARTS = {"build": build, "tables": tables, "table": table, "command": command}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", help="model files to add to the built-in models")
    parser.add_argument("--only", nargs="+", help="built-in models or files, instead of all")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=["build", "tables", "command"])
    parser.add_argument("--folder", type=Path, help="where to keep the files between runs")
    parser.add_argument("--runtime", choices=RUNTIMES, default="onnxruntime", help="for `table`")
    parser.add_argument("--seconds", type=float, default=2.0, help="for each figure")
    parser.add_argument("--rounds", type=int, default=3, help="for `command`")
    options = parser.parse_args()
    options.models = [*(options.only or EVERY_KIND), *options.files]
    with tempfile.TemporaryDirectory() as scratch:
        options.folder = options.folder or Path(scratch)
        for part in options.parts:
            PARTS[part](options)
