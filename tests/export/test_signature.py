"""The names of inputs, and which of their axes are free."""

import keras
import numpy as np
import pytest
from keras import layers as L

from keras_bn import InputError
from keras_bn_export import export
from keras_bn_export.model import inputs_of
from tests.export.judge import assert_files_match
from tests.support import chain, randomised

EXAMPLE = {"a": np.zeros((2, 8, 3)), "b": np.zeros((2, 5), "int32")}


class UNet(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.down, self.norm = L.Conv2D(4, 3, 2, "same"), L.BatchNormalization()
        self.up = L.Conv2DTranspose(3, 3, 2, "same")

    def call(self, x):
        return x + self.up(keras.ops.relu(self.norm(self.down(x))))


@pytest.mark.parametrize("with_data", [False, True])
def test_a_subclassed_model_takes_other_sizes(with_data, tmp_path, rng):
    model, x = UNet(), rng.normal(size=(4, 8, 8, 3)).astype("float32")
    model(x)
    export(randomised(model), tmp_path, data=x if with_data else None, input_shape=(None, None, 3))
    assert_files_match(model, tmp_path, rng.normal(size=(2, 12, 20, 3)).astype("float32"))


def test_the_command_fixes_a_free_axis(tmp_path, command):
    chain((None, 3), L.Conv1D(2, 2)).save(path := tmp_path / "m.keras")
    arguments = ("-o", tmp_path / "out", "--format", "onnx", "--json", "--input-shape", "9,3")
    assert "null,9,3" in "".join(command("export", path, *arguments)[1].split())


@pytest.mark.parametrize(
    "given",
    [
        ["None,3", "5"],
        ["(-1, 3)", "None,5"],
        ["a=?,3"],
        [(None, 3), [np.int64(5)]],
        {"a": (None, None, 3)},
    ],
)
def test_spellings(given):
    assert inputs_of(UNet(), EXAMPLE, given).shapes == ((None, None, 3), (None, 5))


@pytest.mark.parametrize(
    ("given", "says"),
    [
        ("8x3", "as in None,None,3"),
        ((0, 3), "as in None,None,3"),
        ((None, 3), "inputs are a, b"),
        ({"c": (3,)}, "inputs are a, b"),
        ({"a": (None, 4)}, "the data gives 8,3"),
        ({"a": (3,)}, "the data gives 8,3"),
    ],
)
def test_refusals(given, says):
    with pytest.raises(InputError, match=says):
        inputs_of(UNet(), EXAMPLE, given)


def test_a_declared_size_stays_fixed():
    with pytest.raises(InputError, match="the model declares 4"):
        inputs_of(chain((4,), L.ReLU()), input_shape=(None,))


@pytest.mark.parametrize("names", [("in", "Lambda"), ("1st", "self"), ("a.b", "a_b"), ("X", "x")])
def test_names_that_python_cannot_take(names, tmp_path):
    inputs = [keras.Input((2,), name=name) for name in names]
    model = keras.Model(inputs, L.Subtract(name="class")(inputs))
    report = export(model, tmp_path, formats=["onnx", "saved_model", "litert"])
    assert [port.name for port in report.inputs] == list(names)
    assert report.outputs[0].key == "class"
