"""A SavedModel in TensorFlow: run it, and look inside it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import tensorflow as tf
from keras import tree

from keras_bn import InputError

from ...model import Arrays, Inputs, Port
from ..artifact import Runner, natural, ordered
from ..grappler import unoptimised
from ..tracing import flattened, make_constant


class SavedModelFolder:
    def __init__(self, path: Path, inputs: Inputs, outputs: tuple[Port, ...]) -> None:
        self.loaded, self.inputs, self.outputs = tf.saved_model.load(str(path)), inputs, outputs
        self.shapes = inputs.shapes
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
        names = ordered(sorted(specs, key=natural), self.inputs.ports)
        feed = {n: tf.cast(x, specs[n].dtype) for n, x in zip(names, arrays, strict=True)}
        results = self.signature(**feed)
        return [results[name] for name in ordered(sorted(results, key=natural), self.outputs)]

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
        graph_def = _inlined(function.graph.as_graph_def(), fed, fetched)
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

        with unoptimised():
            found = everything(*tensors, *function.captured_inputs)
        yield from found


def _inlined(graph_def: Any, fed: list[str], fetched: list[str]) -> Any:
    """The flattened graph. It has new functions for branches, which the runtime must be told of."""
    known = {function.signature.name for function in graph_def.library.function}
    flat, new = flattened(graph_def, fed, fetched), tf.compat.v1.GraphDef()
    new.library.function.extend(f for f in flat.library.function if f.signature.name not in known)
    tf.import_graph_def(new)
    return flat
