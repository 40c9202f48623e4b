"""Ordinary values for each input of a model, and the tokens that its tables know."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import keras
import numpy as np
from keras import layers

from keras_bn.graph import BN_TYPES, Value, descendants, has_graph, read, to_numpy, walk

from ..model import Inputs, Port

Draw = Callable[[np.random.Generator, tuple[int, ...]], np.ndarray]

_WORDS_A_SENTENCE = 4


@dataclass(frozen=True)
class Table:
    """Every token that `layer`, an embedding or a lookup, has an entry for."""

    layer: str
    tokens: np.ndarray


@dataclass(frozen=True)
class Values:
    """Ways to fill one input, the likeliest first, and the tables that may read it."""

    draws: list[Draw]
    tables: list[Table]


def values_of(model: keras.Model, inputs: Inputs) -> list[Values]:
    if has_graph(model):
        readers = [list(_first_readers(value)) for value in read(model).inputs]
    else:
        readers = [[layer for _, layer in walk(model)]] * len(inputs.ports)
    found = []
    for port, first in zip(inputs.ports, readers, strict=True):
        tables = [table for layer in first if (table := _table(layer, port.dtype))]
        found.append(Values(_draws(port, first, tables), tables))
    return found


def _first_readers(value: Value) -> Iterator[keras.Layer]:
    """The layers that see an input before any layer with weights has."""
    for node in descendants([value], past=lambda n: not getattr(n.operation, "weights", None)):
        if isinstance(node.operation, keras.Layer):
            yield from (part for _, part in walk(node.operation))


def _table(layer: keras.Layer, dtype: str) -> Table | None:
    text = dtype == "string"
    if isinstance(layer, layers.TextVectorization) and text:
        words = layer.get_vocabulary()
        starts = range(0, len(words), _WORDS_A_SENTENCE)
        tokens = np.array([" ".join(words[i : i + _WORDS_A_SENTENCE]) for i in starts], object)
    elif isinstance(layer, layers.StringLookup | layers.IntegerLookup):
        words = layer.get_vocabulary()
        if layer.invert:
            tokens = np.arange(len(words))
        else:
            tokens = np.array(words, object if isinstance(layer, layers.StringLookup) else "int64")
    elif isinstance(layer, layers.Embedding):
        tokens = np.arange(layer.input_dim)
    elif isinstance(layer, layers.CategoryEncoding):
        tokens = np.arange(layer.num_tokens)
    else:
        return None
    return Table(layer.name, tokens) if tokens.size and text == (tokens.dtype == object) else None


def _draws(port: Port, readers: list[keras.Layer], tables: list[Table]) -> list[Draw]:
    # Where several tables read one input, the tokens of the smallest suit most of them.
    by_size = sorted(tables, key=lambda table: len(table.tokens))
    draws = [_choice(table.tokens) for table in (*tables[:1], *by_size[:1])]
    if port.dtype == "string":
        return draws or [_choice(np.array(["a", "b c", "7"], object))]
    if not keras.backend.is_float_dtype(port.dtype):
        tops = (2,) if port.dtype == "bool" else (256 if port.dtype == "uint8" else 10, 2)
        return draws or [_choice(np.arange(top)) for top in tops]
    known = [draw for layer in readers if (draw := _expected_range(layer, port))]
    return [
        *known[:1],
        lambda rng, shape: rng.normal(size=shape),
        lambda rng, shape: rng.random(shape),
        *draws,
    ]


def _choice(tokens: np.ndarray) -> Draw:
    return lambda rng, shape: rng.choice(tokens, shape)


def _expected_range(layer: keras.Layer, port: Port) -> Draw | None:
    """Values of the size that a layer which scales its input was made for."""
    if isinstance(layer, layers.Rescaling) and 0 < np.abs(layer.scale).max() < 0.02:
        top = min(1 / np.abs(layer.scale).max(), 255.0 if np.max(layer.scale) > 1e-3 else np.inf)
        return lambda rng, shape: rng.uniform(0, top, shape)
    if isinstance(layer, layers.Normalization) and layer.built and not layer.invert:
        mean, variance = to_numpy(layer.mean), to_numpy(layer.variance)
    elif isinstance(layer, BN_TYPES) and layer.built and layer.axis in (-1, len(port.shape) - 1):
        mean, variance = to_numpy(layer.moving_mean), to_numpy(layer.moving_variance)
    else:
        return None
    if mean.size not in (1, port.shape[-1]):
        return None
    return lambda rng, shape: rng.normal(mean.ravel(), np.sqrt(variance.ravel()), shape)
