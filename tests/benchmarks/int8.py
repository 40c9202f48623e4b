"""int8 with default settings on trained models, against onnxruntime's quantiser and NNCF.

python -m tests.benchmarks.int8 [MODEL ...] [--tables divergence speed] [--keep FOLDER]

A MODEL is resnet18 or resnet50, which are downloaded; digits, a CNN trained here; or
FILE:LOW:HIGH, an image classifier and what 0 and 255 become in its input.
"""

import argparse
import contextlib
import functools
import importlib.util
import io
import json
import logging
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import keras
import numpy as np
import onnx
from onnxruntime import quantization

from keras_bn_export import export
from keras_bn_export.formats.onnx.runtime import session
from keras_bn_export.model import Original, open_model
from keras_bn_models import cnn, load_data
from tests.benchmarks import pretrained
from tests.benchmarks.networks import onnx_runner, usual_export
from tests.benchmarks.timing import header, race, row, times

METHODS = ("MinMax", "Percentile", "Entropy")
PEERS = [f"{method}, {bits}" for bits in (7, 8) for method in METHODS] + ["NNCF"]
# Where the gate keeps layers in float32, this is the file that it refused.
UNGATED = "All int8, refused"
BATCH = 8


@dataclass
class Case:
    """The export gets the rows `given`; the divergence is measured on the `unseen` ones."""

    original: Original
    given: np.ndarray
    unseen: np.ndarray
    given_labels: np.ndarray | None = None
    unseen_labels: np.ndarray | None = None


def case(name):
    if name == "digits":
        keras.utils.set_random_seed(0)
        model, data = cnn(), load_data()
        model.fit(data.x_train, data.y_train, epochs=3, verbose=0)
        x_train, x_test = data.x_train.astype("float32"), data.x_test.astype("float32")
        return Case(open_model(model), x_train, x_test, data.y_train, data.y_test)
    if name in pretrained.RESNETS:
        source, origin, unit = pretrained.resnet(name), *pretrained.IMAGENET
    else:
        source, low, high = name.rsplit(":", 2)
        unit = 255 / (float(high) - float(low))
        origin = -float(low) * unit
    original = open_model(source)
    size = original.model.inputs[0].shape[1:3]
    counts = (512, 256) if size[0] > 128 else (2048, 2048)
    images = (pretrained.crops(count, size, seed) for seed, count in enumerate(counts))
    return Case(original, *((x - origin) / unit for x in images))


class Feeds(quantization.CalibrationDataReader):
    """Hands over one range of batches at a time, so that the histograms fit in memory."""

    def __init__(self, feeds):
        self.feeds, self.left = feeds, iter(feeds)

    def __len__(self):
        return len(self.feeds)

    def set_range(self, start_index, end_index):
        self.left = iter(self.feeds[start_index:end_index])

    def get_next(self):
        return next(self.left, None)


def write_peers(usual, x, folder):
    prepared = folder / "prepared.onnx"
    quantization.quant_pre_process(usual, prepared, skip_symbolic_shape=True)
    name = session(prepared).get_inputs()[0].name
    feeds = [{name: batch} for batch in batches(x)]
    # Probabilities in 8 bits would add a divergence that says nothing about the calibration.
    softmaxes = [node.name for node in onnx.load(prepared).graph.node if node.op_type == "Softmax"]
    for method in METHODS:
        for bits in (7, 8):
            quantization.quantize_static(
                prepared,
                folder / f"{method}, {bits}.onnx",
                Feeds(feeds),
                per_channel=True,
                reduce_range=bits == 7,
                activation_type=quantization.QuantType.QUInt8,
                nodes_to_exclude=softmaxes,
                calibrate_method=quantization.CalibrationMethod[method],
                calibration_cache_path=folder / f"{method}.json",
                extra_options={"CalibStridedMinMax": 1},
            )
    if importlib.util.find_spec("nncf"):
        # This turns its usage statistics off.
        os.environ["NNCF_CI"] = "1"
        import nncf

        model = nncf.quantize(onnx.load(prepared), nncf.Dataset(feeds), subset_size=len(feeds))
        onnx.save(model, folder / "NNCF.onnx")


def batches(x):
    return np.split(x, range(BATCH, len(x), BATCH))


def log_probabilities(path, x):
    on = onnx_runner(path)
    y = np.concatenate([on(batch)()[0] for batch in batches(x)]).astype("float64")
    y = np.exp(y - y.max(1, keepdims=True)) if y.min() < 0 else y
    return np.log(np.maximum(y / y.sum(1, keepdims=True), 1e-30))


def measured(path, wanted, found):
    got = log_probabilities(path, found.unseen)
    labels = found.unseen_labels
    return {
        "divergence": (np.exp(wanted) * (wanted - got)).sum(1).mean(),
        "same": (wanted.argmax(1) == got.argmax(1)).mean(),
        "accuracy": None if labels is None else (got.argmax(1) == labels).mean(),
    }


def measure_ours(found, folder, tolerance=None):
    options = {"data": found.given, "labels": found.given_labels, "formats": ["onnx"]}
    report = export(found.original, folder, int8=True, int8_tolerance=tolerance, **options).int8
    np.save(folder / "batch.npy", found.unseen[:BATCH])
    wanted = log_probabilities(folder / "model.onnx", found.unseen)
    facts = {"kept": len(report.float32_layers), "size": report.size_ratio}
    result = measured(folder / "model.int8.onnx", wanted, found)
    return {"Ours": result | facts | {"rows": report.calibration_rows}}


def measure_peers(found, folder, rows):
    usual = folder / "model.onnx"
    with contextlib.redirect_stdout(io.StringIO()):
        usual_export(found.original.model, folder)
        write_peers(usual, found.given[:rows], folder)
    wanted = log_probabilities(usual, found.unseen)
    paths = {peer: folder / f"{peer}.onnx" for peer in PEERS} | {"float32": usual}
    return {side: measured(path, wanted, found) for side, path in paths.items() if path.exists()}


def kept(folder, measure):
    """What `measure` finds in `folder`, or found there in an earlier run."""
    if not (path := folder / "measured.json").exists():
        path.write_text(json.dumps(measure(folder)))
    return json.loads(path.read_text())


def prepare(name, folder):
    found = functools.cache(lambda: case(name))
    ours = kept(folder / "ours", lambda path: measure_ours(found(), path))
    rows = ours["Ours"]["rows"]
    if ours["Ours"]["kept"]:
        ours[UNGATED] = kept(folder / "ungated", lambda p: measure_ours(found(), p, 1))["Ours"]
    return ours | kept(folder / "peers", lambda path: measure_peers(found(), path, rows))


def divergence(results):
    ratios = ("Ours / best at 7 bits", "Ours / best at 8")
    header("KL divergence from float32, in thousandths", "Model", *PEERS, "Ours", UNGATED, *ratios)
    for name, found in results.items():
        kl = {side: 1e3 * result["divergence"] for side, result in found.items()}
        best = [min(kl[f"{method}, {bits}"] for method in METHODS) for bits in (7, 8)]
        cells = (kl.get(side, "-") for side in (*PEERS, "Ours", UNGATED))
        row(name, *cells, *(f"{kl['Ours'] / peer:.2f}" for peer in best))
    header("Same top class as float32 (accuracy), %", "Model", "float32", *PEERS, "Ours")
    for name, found in results.items():
        row(name, *(_shares(found.get(side)) for side in ("float32", *PEERS, "Ours")))


def _shares(result):
    if not result:
        return "-"
    accuracy = "" if result["accuracy"] is None else f" ({100 * result['accuracy']:.2f})"
    return f"{100 * result['same']:.1f}{accuracy}"


def speed(folders, results):
    sides = {"onnxruntime": "peers/MinMax, 8", "NNCF": "peers/NNCF", "Ours": "ours/model.int8"}
    sides[UNGATED] = "ungated/model.int8"
    columns = ("Ours / onnxruntime", "Our layers in float32", "Our size")
    header("Speed over the usual float32 export", "Model", "Batch", *sides, *columns)
    for name, folder in folders.items():
        paths = {k: folder / f"{file}.onnx" for k, file in (sides | {"": "peers/model"}).items()}
        runners = {side: onnx_runner(path) for side, path in paths.items() if path.exists()}
        x, ours = np.load(folder / "ours/batch.npy"), results[name]["Ours"]
        for batch in (1, BATCH):
            ms = race({side: on(x[:batch]) for side, on in runners.items()})
            cells = (times(ms[""] / ms[side]) if side in ms else "-" for side in sides)
            lead = times(ms["onnxruntime"] / ms["Ours"])
            row(name, batch, *cells, lead, ours["kept"], f"{ours['size']:.0%}")


def main():
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("models", nargs="*", default=list(pretrained.RESNETS))
    parser.add_argument("--tables", nargs="+", default=["divergence", "speed"])
    parser.add_argument("--keep", type=Path, help="keep the files here, and reuse those it has")
    options = parser.parse_args()
    logging.disable(logging.WARNING)
    with tempfile.TemporaryDirectory() as scratch:
        folders, results = {}, {}
        for model in options.models:
            name = Path(model.rsplit(":", 2)[0]).stem
            folders[name] = (options.keep or Path(scratch)) / name
            folders[name].mkdir(parents=True, exist_ok=True)
            results[name] = prepare(model, folders[name])
        if "divergence" in options.tables:
            divergence(results)
        if "speed" in options.tables:
            speed(folders, results)


if __name__ == "__main__":
    main()
