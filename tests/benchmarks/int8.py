"""int8 against float32 and against onnxruntime's quantiser on the usual export.

python -m tests.benchmarks.int8 [speed accuracy]. `accuracy` needs Fashion-MNIST.
"""

import logging
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
from keras import layers as L
from onnxruntime import quantization

from keras_bn.folding.affine import Affine
from keras_bn.folding.driver import fold_and_rewrite
from keras_bn.folding.rules import rule_for
from keras_bn.folding.rules.step import current, only_group
from keras_bn_export import export
from keras_bn_export.formats.onnx.runtime import session
from keras_bn_export.int8.quantizer import Reader
from keras_bn_models import cnn, load_data, residual_network
from tests.benchmarks.networks import NETWORKS, build, data, onnx_runner, usual_export
from tests.benchmarks.timing import geometric_mean, header, race, row, times


def quantized_files(model, x, folder, **options):
    """The usual float32 file, onnxruntime's int8 version of it, and ours."""
    usual_export(model, folder)
    usual, peer = folder / "model.onnx", folder / "peer.onnx"
    name = session(usual).get_inputs()[0].name
    logging.disable(logging.WARNING)
    quantization.quant_pre_process(usual, peer, skip_symbolic_shape=True)
    feeds = [{name: part.astype("float32")} for part in np.array_split(x[:256], 8)]
    quantization.quantize_static(
        peer, peer, Reader(feeds), per_channel=True, activation_type=quantization.QuantType.QUInt8
    )
    report = export(model, folder / "ours", data=x, formats=["onnx"], int8=True, **options)
    return {"usual": usual, "peer": peer, "ours": folder / "ours/model.int8.onnx"}, report


def speed(scratch):
    columns = [
        f"{side}, {batch}" for side in ("Peer", "Ours") for batch in ("batch 1", "large batch")
    ]
    header("Speed-up over the usual float32 export", "Model", *columns, "Our size")
    ratios = {"peer": [], "ours": []}
    for name, (_, large) in list(NETWORKS.items())[1:]:
        model = build(name)
        # These weights are random, so their accuracy says nothing: let every layer be int8.
        files, _ = quantized_files(model, data(model, 64), scratch / name, int8_tolerance=1)
        runners = {side: onnx_runner(path) for side, path in files.items()}
        for batch in (1, large):
            ms = race({side: on(data(model, batch, 1)) for side, on in runners.items()})
            for side, found in ratios.items():
                found.append(ms["usual"] / ms[side])
        size = files["ours"].stat().st_size / files["usual"].stat().st_size
        row(name, *(times(r) for found in ratios.values() for r in found[-2:]), f"{size:.0%}")
    for side, found in ratios.items():
        print(f"\nGeometric mean, {side}: {geometric_mean(found)}")


def equalise(graph):
    """Cross-layer equalisation (Nagel et al., 2019) of each Conv, ReLU, [max pool,] Conv."""
    for first in graph:
        path = [first]
        while len(uses := path[-1].outputs[0].uses) == 1:
            path.append(uses[0])
            if type(uses[0].operation) not in (L.ReLU, L.MaxPooling2D):
                break
        second = path[-1]
        if len(path) > 2 and type(first.operation) is type(second.operation) is L.Conv2D:
            left, right = (np.abs(only_group(current(n))["kernel"]) for n in (first, second))
            scale = np.sqrt(right.max((0, 1, 3)) / left.max((0, 1, 2))).reshape(1, 1, 1, -1)
            first.edit = rule_for(first.operation).backward(first, Affine.of(scale, 0))
            second.edit = rule_for(second.operation).forward(second, [Affine.of(1 / scale, 0)])


def accuracy(scratch):
    columns = ("float32", "Peer", "Ours", "Ours, equalised", "Layers in float32")
    header("Test accuracy on Fashion-MNIST, % (changed answers, %)", "Model", *columns)
    fashion = load_data("fashion_mnist")
    batches = np.array_split(fashion.x_test.astype("float32"), 40)
    for make in (cnn, residual_network):
        keras.utils.set_random_seed(0)
        model = make()
        model.fit(fashion.x_train, fashion.y_train, batch_size=64, epochs=2, verbose=0)
        files, report = quantized_files(model, fashion.x_train, scratch / model.name)
        equalised = fold_and_rewrite(model, equalise).model
        export(equalised, scratch / "equalised", data=fashion.x_train, formats=["onnx"], int8=True)
        answers = []
        for path in (*files.values(), scratch / "equalised/model.int8.onnx"):
            on = onnx_runner(path)
            answers.append(np.concatenate([on(x)()[0].argmax(1) for x in batches]))
        cells = [
            f"{np.mean(a == fashion.y_test) * 100:.2f} ({np.mean(a != answers[0]) * 100:.2f})"
            for a in answers
        ]
        row(model.name, *cells, len(report.int8.float32_layers))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        for part in sys.argv[1:] or ["speed", "accuracy"]:
            globals()[part](Path(folder))
