"""Classify images with an exported model. Needs only onnxruntime and NumPy."""

import argparse
import time

import numpy as np
import onnxruntime

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("model", help="model.onnx or model.int8.onnx")
parser.add_argument("images", help="a .npy file with a batch of inputs")
options = parser.parse_args()

session = onnxruntime.InferenceSession(options.model)
images = np.load(options.images).astype("float32")
start = time.perf_counter()
(scores,) = session.run(None, {session.get_inputs()[0].name: images})
milliseconds = (time.perf_counter() - start) * 1e3

for index, row in enumerate(scores[:10]):
    print(f"image {index}: class {row.argmax()}, probability {row.max():.3f}")
print(f"{len(images)} images in {milliseconds:.1f} ms")
