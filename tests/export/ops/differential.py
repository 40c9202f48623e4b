"""Run many cases in Keras and in one exported file, and list the differences.

The files come straight from the formats' writers, so the product's own check plays no part.
"""

import collections
import dataclasses
import functools
import inspect
from collections.abc import Callable

import keras
import numpy as np
import onnx
import onnxruntime
import tensorflow as tf
from keras import tree

from keras_bn_export.formats import FORMATS
from keras_bn_export.formats.artifact import Subject
from keras_bn_export.model import Inputs, Port
from tests.export.ops.values import FEEDS, OWN_DTYPES, SHAPES, dtype_of, values
from tests.support import randomised

TOLERANCES = {"float16": 1e-2, "bfloat16": 5e-2}
ORDINARY = ("ordinary", "one row")
FINITE = (*ORDINARY, "large")


@dataclasses.dataclass(frozen=True)
class Case:
    """`function` names its parameters after the inputs in `SHAPES`, and `layer` for `make()`.

    A case that `mixes` many values into one may round as much as its largest result, where others
    are held to each result's own size. `feeds` are for floats, and `integer_feeds` for the other
    dtypes. `refused` is a word from the error that ONNX must give.
    """

    name: str
    function: Callable
    make: Callable | None = None
    mixes: bool = False
    feeds: tuple[str, ...] = tuple(FEEDS)
    refused: str | None = None
    integer_feeds: tuple[str, ...] = FINITE

    @property
    def subject(self):
        return self.name.partition(":")[0]

    @property
    def inputs(self):
        return [name for name in inspect.signature(self.function).parameters if name in SHAPES]

    def feeds_for(self, dtype):
        if dtype in TOLERANCES:
            return ORDINARY
        if self.mixes and dtype in ("int8", "uint8", "int16", "uint16", "uint32"):
            # Keras multiplies narrow integers as floats, and casting those back could overflow.
            return ORDINARY if self.integer_feeds else ()
        if "float" not in dtype:
            return tuple(feed for feed in self.integer_feeds if feed in self.feeds)
        # Sums of huge floats cancel, in an order that is each runtime's own.
        return tuple(feed for feed in self.feeds if not (self.mixes and feed == "large"))


def cases(table, **options):
    return [Case(name, function, **options) for name, function in table.items()]


@functools.cache
def _tensor(name, dtype, feed):
    return tf.constant(values(name, dtype, feed))


class Trial:
    """A case in one dtype, with what Keras answers to each feed."""

    def __init__(self, case, dtype):
        self.case, self.dtype = case, dtype
        self.layer = case.make and case.make()
        self.answer("ordinary")
        if self.layer:
            randomised(self.layer)

    def __call__(self, inputs):
        extra = {"layer": self.layer} if self.layer else {}
        results = self.case.function(**{name: inputs[name] for name in self.case.inputs}, **extra)
        return [tf.convert_to_tensor(result) for result in tree.flatten(results)]

    def answer(self, feed):
        return self({name: _tensor(name, self.dtype, feed) for name in self.case.inputs})

    @property
    def makes_only_floats(self):
        return all(result.dtype.is_floating for result in self.wanted["ordinary"])

    @functools.cached_property
    def wanted(self):
        return {feed: self.answer(feed) for feed in self.case.feeds_for(self.dtype)}


def trials(table, dtype):
    """The cases that apply to this dtype, and that Keras can run in it."""
    keras.config.set_dtype_policy(dtype if "float" in dtype else "float32")
    found = []
    for case in table:
        varies = any(name not in OWN_DTYPES for name in case.inputs)
        if case.feeds_for(dtype) and (varies or dtype == "float32"):
            try:
                found.append(Trial(case, dtype))
            except (TypeError, ValueError, NotImplementedError, tf.errors.OpError):
                continue
    return found


def packs(found, size=40):
    """Trials that can share a file. One fed what it does not expect could fail them all."""
    alike = collections.defaultdict(list)
    for trial in found:
        alike[tuple(trial.wanted)].append(trial)
    return [same[i : i + size] for same in alike.values() for i in range(0, len(same), size)]


class Packed(keras.Model):
    def __init__(self, packed):
        super().__init__(name="packed", autocast=False)
        self.parts = [trial.layer for trial in packed if trial.layer]
        self.run = lambda inputs: [result for trial in packed for result in trial(inputs)]
        self.built = True

    @tf.autograph.experimental.do_not_convert
    def call(self, inputs):
        return self.run(inputs)


def write(packed, kind, path):
    """Write one file for all the trials, and return the names of its inputs."""
    names = sorted({name for trial in packed for name in trial.case.inputs})
    ports = [Port(name, (None, *SHAPES[name]), dtype_of(name, packed[0].dtype)) for name in names]
    dtypes = [result.dtype.name for trial in packed for result in trial.wanted["ordinary"]]
    outputs = tuple(Port(f"output_{index}", (), dtype) for index, dtype in enumerate(dtypes))
    inputs = Inputs(tuple(ports), dict.fromkeys(names, 0))
    FORMATS[kind].code.write(Subject(Packed(packed), inputs, outputs), path)
    return names


def _runners(kind, path):
    if kind == "saved_model":
        loaded = tf.saved_model.load(str(path))
        yield "SavedModel", lambda feed: loaded.serve(feed)
        return
    onnx.checker.check_model(path)
    assert {entry.domain for entry in onnx.load(path).opset_import} <= {"", "ai.onnx.ml"}
    for level in ("ORT_ENABLE_ALL", "ORT_DISABLE_ALL"):
        options = onnxruntime.SessionOptions()
        options.graph_optimization_level = getattr(onnxruntime.GraphOptimizationLevel, level)
        options.log_severity_level, options.intra_op_num_threads = 4, 1
        session = onnxruntime.InferenceSession(path, options)
        yield level, lambda feed, s=session: s.run(None, {k: _plain(v) for k, v in feed.items()})


def _plain(tensor):
    array = np.asarray(tensor.numpy() if tf.is_tensor(tensor) else tensor)
    if array.dtype.kind in "OS":
        return np.vectorize(tf.compat.as_str, otypes=[object])(array)
    return array.astype("float32") if array.dtype == "bfloat16" else array


def _difference(got, wanted, trial):
    got, wanted = _plain(got), _plain(wanted)
    if (got.shape, got.dtype) != (wanted.shape, wanted.dtype):
        return f"{got.dtype} {got.shape}, not {wanted.dtype} {wanted.shape}"
    right = got == wanted
    if wanted.dtype.kind == "f":
        tolerance = TOLERANCES.get(trial.dtype, 1e-5)
        largest = np.abs(wanted[np.isfinite(wanted)]).max(initial=1)
        scale = largest if trial.case.mixes or trial.dtype in TOLERANCES else 0.1
        right = np.isclose(got, wanted, tolerance, tolerance * float(scale), equal_nan=True)
    if not right.all():
        return f"{got[~right][:3]}, not {wanted[~right][:3]} ({np.sum(~right)} of {right.size})"
    return None


def _compare(packed, kind, path):
    names, dtype = write(packed, kind, path), packed[0].dtype
    found = {}
    for runtime, run in _runners(kind, path):
        for feed in packed[0].wanted:
            results = iter(run({name: _tensor(name, dtype, feed) for name in names}))
            for trial in packed:
                for index, wanted in enumerate(trial.wanted[feed]):
                    if difference := _difference(next(results), wanted, trial):
                        place = f"{trial.case.name} [{index}] on {feed} {dtype} in {runtime}"
                        found.setdefault((trial.case.name, feed), f"{place}: {difference}")
    return list(found.values())


def differences(packed, kind, folder):
    """One line for each case and feed that differs. If the file fails, halving finds the cause."""
    try:
        return _compare(packed, kind, folder / FORMATS[kind].file_name)
    except Exception as error:
        if len(packed) == 1:
            return [f"{packed[0].case.name} in {packed[0].dtype}: {error}"]
        halves = packed[: len(packed) // 2], packed[len(packed) // 2 :]
        found = [line for half in halves for line in differences(half, kind, folder)]
        return found or [f"{packed[0].case.name} to {packed[-1].case.name}: {error}"]
