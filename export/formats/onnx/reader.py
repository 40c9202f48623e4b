"""An ONNX file in onnxruntime: run it, and look inside it."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from ...model import Arrays, Inputs, Port
from ..artifact import Runner, ordered
from .runtime import PRODUCER, Level, session

_SQUASHING = ("Softmax", "Sigmoid", "Tanh", "ArgMax")


class OnnxFile:
    def __init__(self, path: Path, inputs: Inputs, outputs: tuple[Port, ...]) -> None:
        self.path, self.shapes, model = path, inputs.shapes, onnx.load(path, format="protobuf")
        graph, weights = model.graph, {tensor.name for tensor in model.graph.initializer}
        declared = {value.name: value.type for value in graph.input if value.name not in weights}
        self.inputs, self.outputs = list(declared), [value.name for value in graph.output]
        if model.producer_name == PRODUCER:
            # Our files promise the order as well as the names.
            for names, ports in ((self.inputs, inputs.ports), (self.outputs, outputs)):
                if names != ordered(names, ports):
                    raise ValueError(f"its ends are in the order {names}, not the model's")
        self.inputs, self.outputs = (
            ordered(self.inputs, inputs.ports),
            ordered(self.outputs, outputs),
        )
        if len(self.inputs) != len(inputs.ports):
            raise ValueError(
                f"it wants the inputs {self.inputs}, the model has {len(inputs.ports)}"
            )
        codes = [declared[name].tensor_type.elem_type for name in self.inputs]
        self.dtypes = [onnx.helper.tensor_dtype_to_np_dtype(code) for code in codes]
        self.inner = [name for node in graph.node for name in node.output if name]
        logits = {node.input[0] for node in graph.node if node.op_type in _SQUASHING}
        self.logits = [name for name in self.inner if name in logits]

    def feed(self, arrays: Arrays) -> dict[str, np.ndarray]:
        return {n: x.astype(t) for n, t, x in zip(self.inputs, self.dtypes, arrays, strict=True)}

    def runners(self) -> Iterator[tuple[str, Runner]]:
        yield "onnxruntime", self._runner(session(self.path))
        yield "onnxruntime, optimiser off", self._runner(session(self.path, Level.ORT_DISABLE_ALL))

    def _runner(self, runtime: Any) -> Runner:
        return lambda arrays: runtime.run(self.outputs, self.feed(arrays))

    def inner_tensors(self, arrays: Arrays) -> Iterator[Any]:
        for names in filter(None, (self.logits, self.inner)):
            runtime = session(self._with_outputs(names), Level.ORT_DISABLE_ALL)
            yield from runtime.run(names[::-1], self.feed(arrays))

    def _with_outputs(self, names: list[str]) -> bytes:
        model = onnx.load(self.path, format="protobuf")
        added = sorted(set(names) - set(self.outputs))
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in added)
        return bytes(model.SerializeToString())
