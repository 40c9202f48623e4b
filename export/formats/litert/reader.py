"""A .tflite file in LiteRT's interpreter: run it, and look inside it."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
from ai_edge_litert.interpreter import Interpreter, OpResolverType

from ...model import Arrays, Inputs, Port
from ..artifact import Runner, natural, ordered

# What the interpreter says of a tensor: its index, dtype, shape and quantization.
Details = dict[str, Any]

_PLAIN = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES


class LiteRtFile:
    """Takes and gives the model's arrays, whatever integers and batch size the file has."""

    def __init__(self, path: Path, inputs: Inputs, outputs: tuple[Port, ...]) -> None:
        # Given a path, the interpreter would map the file, which keeps Windows from moving it.
        self.open = functools.partial(Interpreter, model_content=path.read_bytes())
        self.usual = self.open()
        self.inputs, self.outputs = _ends(self.usual, inputs.ports, outputs)
        if len(self.inputs) != len(inputs.ports):
            raise ValueError(f"it has {len(self.inputs)} inputs, the model has {len(inputs.ports)}")
        sizes = [[int(n) if n > 0 else None for n in x["shape_signature"]] for x in self.inputs]
        self.batch = None if inputs.shapes[0][0] or not sizes[0] else sizes[0][0]
        self.shapes = tuple(map(_narrowed, inputs.shapes, sizes))

    def runners(self) -> Iterator[tuple[str, Runner]]:
        yield "LiteRT", self.run
        plain = self.open(experimental_op_resolver_type=_PLAIN)
        yield "LiteRT, XNNPACK off", lambda arrays: self._fetch(plain, arrays, self._outputs)

    def run(self, arrays: Arrays) -> Arrays:
        return self._fetch(self.usual, arrays, self._outputs)

    def inner_tensors(self, arrays: Arrays) -> Iterator[Any]:
        runtime = self.open(
            experimental_op_resolver_type=_PLAIN, experimental_preserve_all_tensors=True
        )
        yield from self._fetch(runtime, arrays, _every_float)

    def _outputs(self, runtime: Interpreter) -> Arrays:
        return [_real(runtime.get_tensor(y["index"]), y) for y in self.outputs]

    def _fetch(
        self, runtime: Interpreter, arrays: Arrays, read: Callable[[Interpreter], Arrays]
    ) -> Arrays:
        if not self.batch:
            self._invoke(runtime, arrays)
            return read(runtime)
        parts, count = [], len(arrays[0])
        for start in range(0, count, self.batch):
            # The last batch is filled up with rows from the first.
            self._invoke(runtime, [x[np.arange(start, start + self.batch) % count] for x in arrays])
            by_row = (np.atleast_1d(y) for y in read(runtime))
            parts.append([y[: count - start] if len(y) == self.batch else y for y in by_row])
        return [np.concatenate(pieces) for pieces in zip(*parts, strict=True)]

    def _invoke(self, runtime: Interpreter, arrays: Arrays) -> None:
        for details, x in zip(self.inputs, arrays, strict=True):
            runtime.resize_tensor_input(details["index"], x.shape)
        runtime.allocate_tensors()
        for details, x in zip(self.inputs, arrays, strict=True):
            runtime.set_tensor(details["index"], _stored(x, details))
        runtime.invoke()


def _ends(
    runtime: Interpreter, inputs: tuple[Port, ...], outputs: tuple[Port, ...]
) -> tuple[list[Details], list[Details]]:
    """In the model's order. A file's own order means something only if it has no signature."""
    signatures = runtime.get_signature_list()
    if len(signatures) != 1:
        return runtime.get_input_details(), runtime.get_output_details()
    runner = runtime.get_signature_runner()

    def in_order(named: dict[str, Details], ports: tuple[Port, ...]) -> list[Details]:
        return [named[name] for name in ordered(sorted(named, key=natural), ports)]

    return in_order(runner.get_input_details(), inputs), in_order(
        runner.get_output_details(), outputs
    )


def _narrowed(shape: tuple[int | None, ...], fixed: list[int | None]) -> tuple[int | None, ...]:
    """The model's shape, with the sizes that the file gives to its free axes after the batch."""
    pairs = list(zip(shape, fixed, strict=False))
    if len(shape) != len(fixed) or any(own and size and own != size for own, size in pairs):
        raise ValueError(f"it takes the shape {tuple(fixed)}, and the model {shape}")
    return (shape[0], *(own or size for own, size in pairs[1:]))


def _stored(x: np.ndarray, details: Details) -> np.ndarray:
    scale, zero = details["quantization"]
    if x.dtype.kind == "O":
        return np.char.encode(x.astype(str))
    if scale and x.dtype.kind not in "iu":
        limits = np.iinfo(details["dtype"])
        x = np.clip(np.rint(x.astype("float32") / scale) + zero, limits.min, limits.max)
    return x.astype(details["dtype"])


def _real(y: np.ndarray, details: Details) -> np.ndarray:
    scale, zero = details["quantization"]
    return (y.astype("float32") - zero) * np.float32(scale) if scale else y


def _every_float(runtime: Interpreter) -> Arrays:
    """Last first."""
    found = []
    for details in reversed(runtime.get_tensor_details()):
        if details["dtype"] == np.float32:
            # Scratch space is listed too, and has no value.
            with contextlib.suppress(ValueError):
                found.append(runtime.get_tensor(details["index"]))
    return found
