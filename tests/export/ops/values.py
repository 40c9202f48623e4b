"""The inputs that cases ask for by name, and the values that they are fed."""

import itertools

import numpy as np
import tensorflow as tf

# Without the batch axis, which is always free.
SHAPES = {
    **dict.fromkeys(["x", "y", "divisor", "index", "integer", "flag", "word"], (6,)),
    "matrix": (4, 4),
    "steps": (12, 3),
    "image": (8, 9, 3),
    "volume": (4, 5, 6, 2),
    "sound": (64,),
    "free": (None,),
    "free_steps": (None, 3),
    "free_image": (None, None, 3),
}
# The others have the dtype under test.
OWN_DTYPES = {"index": "int32", "integer": "int64", "flag": "bool", "word": "string"}
# The rows of each feed, and its sizes on free axes. The last two hold every pair of edge values.
FEEDS = {
    "ordinary": (5, (13, 22)),
    "one row": (1, (5, 41)),
    "large": (54, (7, 6)),
    "not finite": (54, (7, 6)),
}
WORDS = ["a", "b", "", "é", "unknown", "[UNK]", "A", "a "]
_INTEGERS = [0, 1, -1, 2, -2, 3, -7, 100, 255, 2**24 + 1, -(2**24) - 1, 1_700_000_030, 2**53 + 1]
_FLOATS = [0, 1, -1, 0.5, -0.5, 2.5, -7, 21, 1e-9, -1e-4, 0.9999, 80, -80, 200, -200, 2**24 + 1]


def dtype_of(name, dtype):
    return OWN_DTYPES.get(name, dtype)


def _edges(dtype, feed):
    if feed == "not finite" and dtype.is_floating:
        return np.array([np.nan, np.inf, -np.inf, 0, 1, -1, 0.5, -2.5, 3])
    if dtype.is_floating:
        return np.array([*_FLOATS, -3e9, 1e15])
    ends = [dtype.min, dtype.min + 1, dtype.max - 1, dtype.max]
    fitting = [n for n in _INTEGERS if dtype.min <= n <= dtype.max]
    return np.array(fitting + ends, dtype.as_numpy_dtype)


def _draw(name, dtype, feed, shape, rng):
    if dtype == tf.string:
        return rng.choice(WORDS, shape).astype(object)
    if dtype == tf.bool:
        return rng.random(shape) < 0.5
    if name == "index":
        return rng.integers(0, 6, shape)
    # Quarters are exact in every dtype, and tie often.
    ordinary = rng.integers(-12, 13, shape) / 4
    if dtype.is_integer:
        ordinary = rng.integers(max(dtype.min, -4), 9, shape).astype(dtype.as_numpy_dtype)
    if feed == "one row" and dtype in (tf.float32, tf.float64):
        return rng.normal(size=shape)
    if feed in ("ordinary", "one row"):
        return ordinary
    edges = _edges(dtype, feed)
    if name in ("x", "y", "divisor"):
        pairs = np.random.default_rng(0).permutation(list(itertools.product(edges, edges)))
        return np.resize(pairs[:, int(name != "x")], shape)
    # A few a row, so that some results stay clear of them.
    return np.where(rng.random(shape) < 2 / np.prod(shape[1:]), rng.choice(edges, shape), ordinary)


def values(name, dtype, feed):
    dtype = tf.as_dtype(dtype_of(name, dtype))
    rows, free = FEEDS[feed]
    shape = (rows, *(size or free[axis] for axis, size in enumerate(SHAPES[name])))
    rng = np.random.default_rng(list(SHAPES).index(name))
    array = _draw(name, dtype, feed, shape, rng).astype(dtype.as_numpy_dtype)
    return np.where(array == 0, np.ones_like(array), array) if name == "divisor" else array
