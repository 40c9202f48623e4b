"""Seeded inputs that suit a model's dtypes, ranges and free axes."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import keras
import numpy as np
from keras import layers

from keras_bn.graph import BN_TYPES, Value, descendants, has_graph, read, to_numpy, walk

from ..model import Arrays, Inputs, Port

Draw = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]

_BATCH_SIZES = (1, 3, 4)
# Rows this large each test a great many values, and cost as much.
_LARGE_ROW, _BATCH_SIZES_FOR_LARGE_ROWS = 100_000, (1, 2, 2)
# Tried in turn for free axes. Odd and unequal sizes show mistakes in padding.
_FREE_SIZES = ((17, 1), (32, 0), (45, 3), (64, 0), (97, 1), (128, 0), (224, 0), (256, 0), (299, 0))


def first_readers(model: keras.Model, count: int) -> list[list[Any]]:
    """For each input, the layers that see it before any layer with trainable weights has."""
    if not has_graph(model):
        inside = [layer for _, layer in walk(model)]
        return [[layer for layer in inside if _tokens(layer, "int32")]] * count
    return [list(_readers(value)) for value in read(model).inputs]


def _readers(value: Value) -> Iterator[Any]:
    for node in descendants([value], past=lambda n: not getattr(n.operation, "weights", None)):
        if isinstance(node.operation, keras.Layer):
            yield from (part for _, part in walk(node.operation))


def _tokens(layer: Any, dtype: str) -> Draw | None:
    """Valid tokens, if the layer looks them up."""
    if isinstance(layer, layers.StringLookup | layers.IntegerLookup | layers.TextVectorization):
        words = np.array(layer.get_vocabulary(), object)
        if isinstance(words[-1], str) == (dtype == "string"):
            return lambda rng, shape: rng.choice(words, shape)
    for name in ("input_dim", "num_tokens") if dtype != "string" else ():
        if isinstance(layer, layers.Embedding | layers.CategoryEncoding) and hasattr(layer, name):
            size = getattr(layer, name)
            # A quarter are zeros, so that masks come into play.
            return lambda rng, shape: rng.integers(0, size, shape) * (rng.random(shape) > 0.25)
    return None


def _expected_range(layer: Any, port: Port) -> Draw | None:
    """Values of the size that a layer which scales its input was made for."""
    if isinstance(layer, layers.Rescaling) and 0 < np.abs(layer.scale).max() < 0.02:
        top = min(1 / np.abs(layer.scale).max(), 255.0 if np.max(layer.scale) > 1e-3 else np.inf)
        return lambda rng, shape: rng.uniform(0, top, shape)
    if isinstance(layer, layers.Normalization) and not layer.invert:
        mean, variance = to_numpy(layer.mean), to_numpy(layer.variance)
    elif isinstance(layer, BN_TYPES) and layer.axis in (-1, len(port.shape) - 1):
        mean, variance = to_numpy(layer.moving_mean), to_numpy(layer.moving_variance)
    else:
        return None
    if mean.size not in (1, port.shape[-1]):
        return None
    return lambda rng, shape: rng.normal(mean.ravel(), np.sqrt(variance.ravel()), shape)


def _draws(port: Port, readers: list[Any]) -> list[Draw]:
    """Ways to fill one input, the likeliest first."""
    if tokens := next(filter(None, (_tokens(layer, port.dtype) for layer in readers)), None):
        return [tokens]
    if port.dtype == "string":
        return [lambda rng, shape: rng.choice(np.array(["a", "b c", "7"], object), shape)]
    if not keras.backend.is_float_dtype(port.dtype):
        tops = (2,) if port.dtype == "bool" else (256 if port.dtype == "uint8" else 10, 2)
        return [lambda rng, shape, top=top: rng.integers(0, top, shape) for top in tops]  # type: ignore[misc]
    known = next(filter(None, (_expected_range(layer, port) for layer in readers)), None)
    usual: list[Draw] = [
        lambda rng, shape: rng.normal(size=shape),
        lambda rng, shape: rng.random(shape),
    ]
    return [known] if known else usual


def has_free_axes(inputs: Inputs) -> bool:
    return any(None in port.shape[1:] for port in inputs.ports)


def seeded_probes(
    readers: list[list[Any]], inputs: Inputs, accept: Callable[[Arrays], bool]
) -> None:
    """Offer `accept` inputs until it has taken each batch size, at two sizes of any free axis."""
    rng = np.random.default_rng(0)
    row = sum(math.prod(size or 1 for size in port.shape[1:]) for port in inputs.ports)
    batches = _BATCH_SIZES if row < _LARGE_ROW else _BATCH_SIZES_FOR_LARGE_ROWS
    draws = [_draws(port, found) for port, found in zip(inputs.ports, readers, strict=True)]

    def make(batch: int, size: int, step: int, choice: int) -> Arrays:
        arrays = []
        for port, options in zip(inputs.ports, draws, strict=True):
            free = [batch, *(size + step * axis for axis in range(len(port.shape) - 1))]
            shape = tuple(fixed or other for fixed, other in zip(port.shape, free, strict=True))
            arrays.append(port.cast(options[choice % len(options)](rng, shape)))
        return arrays

    def offer(turn: int, size: int, step: int) -> bool:
        # The last batch has the second kind of values. A kind that the model rejects is swapped.
        order = (1, 0) if turn == len(batches) - 1 else (0, 1)
        return any(accept(make(batches[turn], size, step, choice)) for choice in order)

    sizes = iter(_FREE_SIZES if has_free_axes(inputs) else _FREE_SIZES[:1])
    working = next((size for size in sizes if offer(0, *size)), None)
    if working:
        offer(1, *working)
        if not any(offer(2, *size) for size in sizes):
            offer(2, *working)
