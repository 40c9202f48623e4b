"""Use an installed keras-bn from an empty folder, as a user would."""

import subprocess
import sys
from importlib import metadata, resources
from pathlib import Path

import keras

from keras_bn import BatchNorm

for package in ("keras_bn", "keras_bn_export", "keras_bn_models"):
    assert (resources.files(package) / "py.typed").is_file(), package
    assert Path(str(resources.files(package))).is_relative_to(sys.prefix), package
installed = {file.parts[0] for file in metadata.files("keras-bn")}
assert not installed & {"export", "models", "tests", "examples"}, installed

keras.Sequential([keras.Input((4,)), keras.layers.Dense(3), BatchNorm()]).save("model.keras")
command = Path(sys.executable).with_name("keras-bn")
subprocess.run(
    [command, "export", "model.keras", "-o", "out", "--format", "onnx", "keras"], check=True
)
subprocess.run([command, "export", "model.keras", "-o", "served"], check=True)
load = """import keras, sys
keras.saving.load_model("out/folded.keras")
assert "keras_bn" not in sys.modules"""
subprocess.run([sys.executable, "-c", load], check=True)
print("The installed package works.")
