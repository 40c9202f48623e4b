"""Files reloaded from disk, behind one interface: run them, and look inside them."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, Protocol

import keras
import numpy as np
import onnx
import tensorflow as tf
from keras import tree

from keras_bn import InputError

from .graph_edits import make_constant
from .recording import recording
from .runtime import PRODUCER, Level, session
from .signature import Arrays, Inputs, Port
from .tracing import flattened

Runner = Callable[[Arrays], list[Any]]


class Artifact(Protocol):
    def runners(self) -> Iterator[tuple[str, Runner]]:
        """Each way in which users run the file, with a description."""

    def inner_tensors(self, arrays: Arrays) -> Iterator[Any]:
        """The tensors that the file computes on the way, the likely logits first."""


def _ordered(names: list[str], ports: tuple[Port, ...]) -> list[str]:
    """The file's names in the model's order: by name if they all match, else as they stand."""
    options = [port.name for port in ports], [port.key for port in ports]
    return next((wanted for wanted in options if sorted(wanted) == sorted(names)), names)


class OnnxFile:
    def __init__(self, path: Path, inputs: Inputs, outputs: tuple[Port, ...]) -> None:
        self.path, model = path, onnx.load(path, format="protobuf")
        graph, weights = model.graph, {tensor.name for tensor in model.graph.initializer}
        declared = {value.name: value.type for value in graph.input if value.name not in weights}
        self.inputs, self.outputs = list(declared), [value.name for value in graph.output]
        if model.producer_name == PRODUCER:
            # Our files promise the order as well as the names.
            for names, ports in ((self.inputs, inputs.ports), (self.outputs, outputs)):
                if names != _ordered(names, ports):
                    raise ValueError(f"its ends are in the order {names}, not the model's")
        self.inputs, self.outputs = (
            _ordered(self.inputs, inputs.ports),
            _ordered(self.outputs, outputs),
        )
        if len(self.inputs) != len(inputs.ports):
            raise ValueError(
                f"it wants the inputs {self.inputs}, the model has {len(inputs.ports)}"
            )
        codes = [declared[name].tensor_type.elem_type for name in self.inputs]
        self.dtypes = [onnx.helper.tensor_dtype_to_np_dtype(code) for code in codes]
        squashing = ("Softmax", "Sigmoid", "Tanh")
        self.inner = [name for node in graph.node for name in node.output if name]
        inner = set(self.inner)
        self.logits = [
            n.input[0] for n in graph.node if n.op_type in squashing and n.input[0] in inner
        ]
        # Unoptimised, every tensor exists anyway, so one session serves for looking inside too.
        graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner - set(self.outputs))
        self.plain = session(model.SerializeToString(), Level.ORT_DISABLE_ALL)

    def feed(self, arrays: Arrays) -> dict[str, np.ndarray]:
        return {n: x.astype(t) for n, t, x in zip(self.inputs, self.dtypes, arrays, strict=True)}

    def runners(self) -> Iterator[tuple[str, Runner]]:
        yield "onnxruntime", self._runner(session(self.path))
        yield "onnxruntime, optimiser off", self._runner(self.plain)

    def _runner(self, runtime: Any) -> Runner:
        return lambda arrays: runtime.run(self.outputs, self.feed(arrays))

    def inner_tensors(self, arrays: Arrays) -> Iterator[Any]:
        for names in (self.logits, self.inner):
            if names:
                yield from self.plain.run(list(dict.fromkeys(reversed(names))), self.feed(arrays))


class SavedModelFolder:
    def __init__(self, path: Path, inputs: Inputs, outputs: tuple[Port, ...]) -> None:
        self.loaded, self.inputs, self.outputs = tf.saved_model.load(str(path)), inputs, outputs
        self.signature = self.loaded.signatures.get("serving_default")
        if self.signature is None and not hasattr(self.loaded, "serve"):
            raise InputError(f"{path} has neither `serve` nor a serving_default signature.")

    def _serve(self, arrays: Arrays) -> list[Any]:
        results: list[Any] = tree.flatten(
            self.loaded.serve(self.inputs.pack(map(tf.convert_to_tensor, arrays)))
        )
        return results

    def _call_signature(self, arrays: Arrays) -> list[Any]:
        specs = self.signature.structured_input_signature[1]
        names = _ordered(sorted(specs, key=_natural), self.inputs.ports)
        feed = {n: tf.cast(x, specs[n].dtype) for n, x in zip(names, arrays, strict=True)}
        results = self.signature(**feed)
        return [results[name] for name in _ordered(sorted(results, key=_natural), self.outputs)]

    def runners(self) -> Iterator[tuple[str, Runner]]:
        if hasattr(self.loaded, "serve"):
            yield "TensorFlow, serve", self._serve
        if self.signature is not None and self._names_are_known():
            yield "TensorFlow, serving_default", self._call_signature

    def _names_are_known(self) -> bool:
        """Another exporter's signature may have names of its own, which say nothing of order."""
        names = set(self.signature.structured_input_signature[1])
        known = len(names) == 1 or names == {port.key for port in self.inputs.ports}
        return known or not hasattr(self.loaded, "serve")

    def inner_tensors(self, arrays: Arrays) -> Iterator[Any]:
        run = self._serve if hasattr(self.loaded, "serve") else self._call_signature
        tensors = [tf.constant(x) for x in arrays]
        function = tf.function(lambda *given: run(list(given))).get_concrete_function(*tensors)
        fed, fetched = ([t.name for t in side] for side in (function.inputs, function.outputs))
        graph_def = flattened(function.graph.as_graph_def(), fed, fetched)
        for node in graph_def.node:
            if node.op == "Placeholder":
                # Its readers get the real tensor, but a placeholder for a variable would still run.
                make_constant(node, 0)

        @tf.function(autograph=False)
        def everything(*given: tf.Tensor) -> list[tf.Tensor]:
            feed = dict(zip(fed, given, strict=True))
            computed = [node.name for node in graph_def.node if node.op != "Const"]
            operations = tf.import_graph_def(graph_def, feed, computed)
            return [y for op in reversed(operations) for y in op.outputs if y.dtype.is_floating]

        yield from everything(*tensors, *function.captured_inputs)


def _natural(name: str) -> str:
    """Puts output_10 after output_9."""
    stem = name.rstrip("0123456789")
    return stem + name[len(stem) :].zfill(9)


class KerasModel:
    def __init__(self, model: keras.Model, inputs: Inputs) -> None:
        self.model, self.inputs = model, inputs

    def runners(self) -> Iterator[tuple[str, Runner]]:
        yield "Keras", lambda arrays: tree.flatten(self.inputs.call(self.model, arrays))

    def inner_tensors(self, arrays: Arrays) -> Iterator[Any]:
        with recording(self.model, everything=True) as record:
            self.inputs.call(self.model, arrays)
        for point in reversed(record.points):
            yield from (x for x in (point.before, point.tensor) if x is not None)
