"""Every op and layer, in each dtype and on edge values: the files must answer as Keras does."""

import inspect

import keras
import pytest

from keras_bn import InputError
from tests.export.ops import functions, layers, tensorflow_ops
from tests.export.ops.differential import Trial, differences, packs, trials, write

FLOATS = ["float32", "float64", "float16", "bfloat16"]
WIDE = ["int32", "int64"]
NARROW = ["int8", "int16", "uint8", "uint16", "uint32", "bool"]
TABLES = {
    "elementwise": (functions.ELEMENTWISE, FLOATS + WIDE + NARROW),
    "arranging": (functions.ARRANGING + functions.CONTROL, FLOATS + WIDE + NARROW),
    "creating": (functions.CREATING, FLOATS[:2]),
    "mixing": (functions.MIXING, FLOATS + WIDE + NARROW),
    "networks": (functions.NETWORKS + functions.IMAGES, [*FLOATS, *WIDE, "uint8"]),
    "refused": (functions.REFUSED, ["float32"]),
    "tensorflow": (tensorflow_ops.TENSORFLOW, FLOATS + WIDE + NARROW),
    "core": (layers.CORE, FLOATS + WIDE),
    "windows": (layers.WINDOWS, FLOATS),
    "shaping": (layers.SHAPING, [*FLOATS, "int64", "uint8"]),
    "recurrent": (layers.RECURRENT, FLOATS),
    "features": (layers.FEATURES, FLOATS + WIDE),
    "pictures": (layers.PICTURES, [*FLOATS, "uint8"]),
}
ALL = [case for table, _ in TABLES.values() for case in table]
# Cases that convert in most dtypes, and are refused in these.
REFUSED_IN = {
    "int32": {"conv", "conv_transpose", "image.extract_patches", "image.reconstruct_patches"},
    "int64": {"adaptive_max_pool", "depth_to_space", "max_pool", "space_to_depth"},
}


def refusal(trial):
    in_this_dtype = trial.case.name in REFUSED_IN.get(trial.dtype, ())
    return "onnxruntime cannot" if in_this_dtype else trial.case.refused


def assert_files_agree(found, folder):
    lines = []
    for kind in ("onnx", "saved_model"):
        for pack in packs([trial for trial in found if kind != "onnx" or not refusal(trial)]):
            lines += differences(pack, kind, folder)
    assert not lines, "\n".join(lines)
    for trial in filter(refusal, found):
        with pytest.raises(InputError, match=refusal(trial)):
            write([trial], "onnx", folder / "refused.onnx")


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "dtype"), [(name, dtype) for name, (_, dtypes) in TABLES.items() for dtype in dtypes]
)
def test_table(name, dtype, tmp_path):
    found = trials(TABLES[name][0], dtype)
    if dtype not in ("float32", "int32"):
        # An op that makes floats of integers starts with a cast, and goes on as for float32.
        found = [t for t in found if "float" in dtype or not t.makes_only_floats]
    assert found
    assert_files_agree(found, tmp_path)


@pytest.mark.thorough
def test_keras_can_run_every_case():
    """`trials` passes over a case that Keras cannot run in a dtype, so a broken one would hide."""
    idle = [case for case in ALL if not trials([case], "float32")]
    for case in idle:
        assert case.subject in functions.INTEGERS_ONLY, case.name
        Trial(case, "int32")


def test_the_table_has_every_function():
    names = {name for name, value in vars(keras.ops).items() if inspect.isfunction(value)}
    images = {f"image.{name}" for name, f in vars(keras.ops.image).items() if inspect.isfunction(f)}
    listed = {case.subject for case in functions.FUNCTIONS}
    assert names | images == listed | functions.NOT_OPS | functions.NOT_IN_GRAPHS


def test_the_table_has_every_layer():
    names = {value.__name__ for value in vars(keras.layers).values() if inspect.isclass(value)}
    listed = {case.subject for case in layers.LAYERS}
    assert names == listed | layers.NOT_LAYERS | layers.WRAPPERS
