"""Every op and layer, in each dtype and on edge values: the files must answer as Keras does."""

import inspect

import keras
import pytest

from keras_bn import InputError
from tests.export.ops import functions, layers, tensorflow_ops
from tests.export.ops.differential import differences, packs, trials, write

FLOATS = ["float32", "float64", "float16"]
MAIN = [*FLOATS, "int64", "uint8", "bool"]
EVERY = [*MAIN, "bfloat16", "int8", "int16", "int32", "uint16", "uint32"]
# Each table, the dtypes in which CI runs it, and those of the slow run.
TABLES = {
    "elementwise": (functions.ELEMENTWISE, [*MAIN, "bfloat16", "int8", "int32"], EVERY),
    "arranging": (functions.ARRANGING + functions.CONTROL, ["float32", "int64", "bool"], EVERY),
    "creating": (functions.CREATING, ["float32"], FLOATS[:2]),
    "mixing": (functions.MIXING, ["float32", "int32"], EVERY),
    "networks": (functions.NETWORKS + functions.IMAGES, ["float32", "uint8"], [*FLOATS, "int64"]),
    "refused": (functions.REFUSED, ["float32"], []),
    "tensorflow": (tensorflow_ops.TENSORFLOW, ["float32", "int64"], ["float64", "uint8"]),
    "core": (layers.CORE, FLOATS, ["int64"]),
    "windows": (layers.WINDOWS, ["float32"], FLOATS),
    "shaping": (layers.SHAPING, ["float32", "uint8"], FLOATS),
    "recurrent": (layers.RECURRENT, ["float32"], FLOATS),
    "features": (layers.FEATURES, ["float32"], [*FLOATS, "int64"]),
    "pictures": (layers.PICTURES, ["float32"], FLOATS),
}
RUNS = [
    pytest.param(name, dtype, marks=pytest.mark.thorough if dtype in ci else pytest.mark.slow)
    for name, (_, ci, slow) in TABLES.items()
    for dtype in dict.fromkeys(ci + slow)
]
# Cases that convert in most dtypes, and are refused in these.
REFUSED_IN = {
    "int64": {"adaptive_max_pool", "depth_to_space", "max_pool", "space_to_depth"},
}
# Keras itself returns float32 from these, but only for an image that it had to enlarge.
ENLARGED = {"CenterCrop"}
LEFT_OUT = {
    # onnxruntime has these in float32 only, as the report says, or TensorFlow's erf(inf) is NaN.
    "float64": {"arccos", "arctanh", "cosh", "erf", "log_softmax", "sinh", "tan"} | ENLARGED,
    # Keras cannot trace these, or an empty segment gets the lowest float32.
    "float16": {"image.elastic_transform", "image.gaussian_blur", "image.ssim"}
    | {"segment_max", "sparsemax"}
    # The tail is 0 in float16, and the file, which computes in float32, still has it.
    | {"log: of a far tail"}
    | ENLARGED,
    # It casts its result back to integers, where the last bit decides between 0 and 1.
    "int64": {"RMSNormalization"},
}


def refusal(trial):
    in_this_dtype = trial.case.name in REFUSED_IN.get(trial.dtype, ())
    return "onnxruntime cannot" if in_this_dtype else trial.case.refused


def assert_files_agree(found, kinds, folder):
    lines = []
    for kind in kinds:
        for pack in packs([trial for trial in found if kind != "onnx" or not refusal(trial)]):
            lines += differences(pack, kind, folder)
    assert not lines, "\n".join(lines)
    for trial in filter(refusal, found):
        with pytest.raises(InputError, match=refusal(trial)):
            write([trial], "onnx", folder / "refused.onnx")


@pytest.mark.parametrize(("name", "dtype"), RUNS)
def test_table(name, dtype, tmp_path):
    left_out = LEFT_OUT.get(dtype, set())
    table = [case for case in TABLES[name][0] if not {case.subject, case.name} & left_out]
    found = trials(table, dtype)
    if dtype in ("float32", "int32"):
        # `trials` passes over what Keras cannot run in a dtype, where a broken case could hide.
        due = [c for c in table if (c.subject in functions.INTEGERS_ONLY) == (dtype == "int32")]
        assert not {case.name for case in due} - {trial.case.name for trial in found}
    elif "float" not in dtype:
        # An op that makes floats of integers starts with a cast, and goes on as for float32.
        found = [trial for trial in found if not trial.makes_only_floats]
    assert found
    # A SavedModel runs Keras's own kernels. What may differ is the optimiser, alike in all dtypes.
    kinds = ["onnx", "saved_model"] if dtype in ("float32", "int64") else ["onnx"]
    assert_files_agree(found, kinds, tmp_path)


def test_the_table_has_every_function():
    names = {name for name, value in vars(keras.ops).items() if inspect.isfunction(value)}
    images = {f"image.{name}" for name, f in vars(keras.ops.image).items() if inspect.isfunction(f)}
    listed = {case.subject for case in functions.FUNCTIONS}
    assert names | images == listed | functions.NOT_OPS | functions.NOT_IN_GRAPHS


def test_the_table_has_every_layer():
    names = {value.__name__ for value in vars(keras.layers).values() if inspect.isclass(value)}
    listed = {case.subject for case in layers.LAYERS}
    assert names == listed | layers.NOT_LAYERS | layers.WRAPPERS
