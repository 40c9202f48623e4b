"""Write a .tflite file that has built-in ops only, and ends in the model's order."""

import re
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import tree

from keras_bn import InputError
from keras_bn.graph import standing_in, walk

from ...errors import gist
from ...model import Arrays, Inputs, Port
from ..artifact import Subject, Written
from ..precision import to_float32
from ..tracing import captured, concrete, constant, inner_functions_inlined, run_with
from .flatbuffer import ops_in, order_ends
from .loops import has_stock_loop
from .stand_ins import builtin_stand_ins

# LiteRT has next to no kernels for these.
_LOWERED = ["float16", "bfloat16", "float64"]


class _Unconvertible(Exception):
    """The converter's own account of why not."""


def write_litert(subject: Subject, path: Path, batches: list[Arrays] | None = None) -> Written:
    """With `batches` to calibrate on, the file is int8."""
    if batches and any(port.dtype == "string" for port in subject.inputs.ports):
        raise InputError("LiteRT's int8 cannot calibrate on text inputs. Export without --int8.")
    for inputs in _fewer_and_fewer_free_axes(subject, batches):
        try:
            content, lowered = _convert(subject, inputs, batches)
        except _Unconvertible as error:
            failure = error
            continue
        order_ends(content, inputs.ports, subject.outputs)
        path.write_bytes(content)
        notes = _fixed_sizes(subject, inputs) + (_float_ops(content) if batches else [])
        return Written(tuple(lowered), tuple(f"{path.name} {note}" for note in notes))
    raise InputError(_refusal(subject, str(failure), int8=bool(batches))) from failure


def _fixed_sizes(subject: Subject, inputs: Inputs) -> list[str]:
    pairs = zip(inputs.ports, subject.inputs.shapes, strict=True)
    fixed = [f"{port.name} of shape {port.shape}" for port, free in pairs if port.shape != free]
    return [f"has ops that need fixed sizes, so it takes {', '.join(fixed)}."] if fixed else []


def _float_ops(content: bytearray) -> list[str]:
    """The converter leaves an op that has no integer kernel in float32, without a word."""
    names = {name for name, floats in ops_in(content) if floats} - {"QUANTIZE", "DEQUANTIZE"}
    listed = ", ".join(sorted(names))
    return [f"is not integer throughout: LiteRT has only floats for {listed}."] if names else []


def _fewer_and_fewer_free_axes(subject: Subject, batches: list[Arrays] | None) -> Iterator[Inputs]:
    """The inputs to try: as they are, with a batch of one, and with the sizes of the data."""
    free = subject.inputs.shapes
    choices = [free]
    if batches:
        rows = Counter(tuple(x.shape[1:] for x in part) for part in batches for _ in part[0])
        ((usual, _),) = rows.most_common(1)
        sized = tuple((shape[0], *row) for shape, row in zip(free, usual, strict=True))
        # There are no integer loops, and unrolling needs a length.
        loops = any(has_stock_loop(layer) for _, layer in walk(subject.model))
        choices = [sized] if loops else [free, sized]
    single = [tuple((shape[0] or 1, *shape[1:]) for shape in shapes) for shapes in choices]
    for shapes in dict.fromkeys(s for pair in zip(choices, single, strict=True) for s in pair):
        yield subject.inputs.with_shapes(shapes)


def _convert(
    subject: Subject, inputs: Inputs, batches: list[Arrays] | None
) -> tuple[bytearray, list[str]]:
    """The file's content, and the dtypes that it computes in float32 instead."""
    model, module = subject.model, tf.Module()
    with standing_in(builtin_stand_ins(model, unrolled=bool(batches))):
        traced = _traced(model, inputs)
        module.captured = captured(model, traced)
    function, lowered = _signature(traced, inputs, subject.outputs)
    # Only from a SavedModel does the converter take the names of the ends, and lookup tables.
    with tempfile.TemporaryDirectory() as folder:
        options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
        tf.saved_model.save(module, folder, function, options)
        converter = tf.lite.TFLiteConverter.from_saved_model(folder)
        if batches:
            converter.optimizations = [tf.lite.Optimize.DEFAULT]
            converter.representative_dataset = lambda: _feeds(inputs, batches)
            converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS_INT8]
            converter.inference_input_type = converter.inference_output_type = tf.int8
        try:
            return bytearray(converter.convert()), lowered
        except MemoryError:
            raise
        except Exception as error:
            # The converter's own error derives from Exception alone, and is not public.
            raise _Unconvertible(error) from error


def _dtype(port: Port) -> str:
    return "float32" if port.dtype in _LOWERED else port.dtype


def _traced(model: keras.Model, inputs: Inputs) -> Any:
    def inference(*flat: tf.Tensor) -> list[tf.Tensor]:
        return [tf.identity(y) for y in tree.flatten(run_with(model, inputs.pack(flat), constant))]

    with inner_functions_inlined():
        return concrete(model, inference, *(port.spec for port in inputs.ports))


def _signature(traced: Any, inputs: Inputs, outputs: tuple[Port, ...]) -> tuple[Any, list[str]]:
    """The function in float32 and with named ends, and the dtypes that it lost."""
    graph_def = traced.graph.as_graph_def()
    lowered = to_float32(graph_def, _LOWERED)

    def named(*flat: tf.Tensor) -> dict[str, tf.Tensor]:
        given = [*flat, *map(tf.identity, traced.captured_inputs)]
        feed = {inner.name: x for inner, x in zip(traced.inputs, given, strict=True)}
        results = tf.import_graph_def(graph_def, feed, [y.name for y in traced.outputs], "")
        return {port.key: y for port, y in zip(outputs, results, strict=True)}

    specs = [tf.TensorSpec(port.shape, _dtype(port), port.key) for port in inputs.ports]
    return tf.function(named, autograph=False).get_concrete_function(*specs), lowered


def _feeds(inputs: Inputs, batches: list[Arrays]) -> Iterator[dict[str, np.ndarray]]:
    """The rows that fit, in batches of the size that the file takes."""
    for part in batches:
        size = inputs.ports[0].shape[0] or len(part[0])
        for start in range(0, len(part[0]) - size + 1, size):
            pairs = [(p, x[start : start + size]) for p, x in zip(inputs.ports, part, strict=True)]
            if all(port.spec.shape.is_compatible_with(x.shape) for port, x in pairs):
                yield {p.key: x.astype(_dtype(p)) for p, x in pairs}


def _refusal(subject: Subject, reason: str, *, int8: bool) -> str:
    """The converter names each op that it lacks, after the path of the layer that made it."""
    known = {layer.name for _, layer in walk(subject.model) if layer is not subject.model}
    lacking = re.search(r"^.*'tf\.(\w+)' op.*$", reason, re.MULTILINE)
    what = "The model"
    if lacking:
        scopes = re.findall(r'([^/"\[ ]+)/', lacking[0].partition(" at ")[0])
        names = (re.sub(r"_\d+$", "", s) if s not in known else s for s in reversed(scopes))
        if name := next((name for name in names if name in known), None):
            what = f"Layer {name!r}"
    cause = f"it has no built-in op for {lacking[1]}." if lacking else gist(Exception(reason))
    if int8:
        return f"{what} cannot be written in LiteRT's int8: {cause}\nExport without --int8."
    free = any(None in shape[1:] for shape in subject.inputs.shapes)
    remedy = "Fix the free axes with --input-shape (input_shape=), or export" if free else "Export"
    return f"{what} cannot be written for LiteRT: {cause}\n{remedy} in another format."
