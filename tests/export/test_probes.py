"""Faults that only awkward inputs show. Each file is right on ordinary values."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L
from keras import ops

from keras_bn import InputError
from keras_bn_export import CheckFailed, export, verify
from tests.support import chain


def of(function, shape=(4,), dtype=None):
    x = keras.Input(shape, dtype=dtype)
    return keras.Model(x, function(x))


def pooled(*first):
    return chain((7, 3), *first, L.GlobalAveragePooling1D())


def as_float(x):
    return ops.cast(x, "float32")


def imputed(x):
    return ops.where(ops.isnan(x), 0.0, x)


def half_imputed(fill):
    return of(lambda x: L.Dense(2, "relu")(ops.concatenate([x[:, :3], fill(x[:, 3:])], 1)))


def words(vocabulary, unknown):
    lookup = L.StringLookup(vocabulary=vocabulary)
    return of(lambda x: ops.where(ops.equal(y := lookup(x), 0), unknown, y), (2,), "string")


def by_length(low, high):
    def factor(x):
        steps = ops.shape(x)[1]
        return x * as_float(ops.logical_and(steps >= low, steps <= high))

    return chain((None, 2), L.Lambda(factor, output_shape=(None, 2)))


def pair(combine):
    a, b = keras.Input((4,), name="a"), keras.Input((4,), name="b")
    return keras.Model([a, b], L.Lambda(lambda x: combine(*x), output_shape=(4,))([a, b]))


INT = {"dtype": "int64"}
# The model, the model that the file was made from, and the probe that tells them apart.
FAULTS = {
    "guard for zero": (
        lambda: of(lambda x: ops.where(ops.equal(x, 0), 7.0, x)),
        lambda: of(L.Identity()),
        "zeros",
    ),
    "mask": (lambda: pooled(L.Masking()), pooled, "padding"),
    "mask value": (lambda: pooled(L.Masking(-999.0)), pooled, "padding"),
    "sentinel": (
        lambda: of(lambda x: ops.where(ops.equal(x, -999.5), 0.0, x)),
        lambda: of(L.Identity()),
        "limits",
    ),
    "relu6": (lambda: chain((4,), L.ReLU(6)), lambda: chain((4,), L.ReLU()), "large"),
    "distant clip": (
        lambda: of(lambda x: ops.minimum(x, 1e7)),
        lambda: of(L.Identity()),
        "limits",
    ),
    "epsilon": (
        lambda: chain((40,), L.LayerNormalization(epsilon=1e-6)),
        lambda: chain((40,), L.LayerNormalization(epsilon=1e-7)),
        "tiny",
    ),
    "NaN": (lambda: of(imputed), lambda: of(L.Identity()), "missing"),
    "NaN in one column": (
        lambda: half_imputed(imputed),
        lambda: half_imputed(L.Identity()),
        "missing",
    ),
    "infinity": (
        lambda: of(lambda x: ops.where(ops.isfinite(x), x, 0.0)),
        lambda: of(imputed),
        "infinite",
    ),
    "negative integers": (
        lambda: of(L.Identity(), **INT),
        lambda: of(ops.abs, **INT),
        "negative",
    ),
    "integers through float32": (
        lambda: of(L.Identity(), **INT),
        lambda: of(lambda x: ops.cast(as_float(x), "int64"), **INT),
        "large",
    ),
    "unknown words": (lambda: words(["a"], 5), lambda: words(["a"], 6), ""),
    "one word of many": (
        lambda: words([f"w{i}" for i in range(3000)], 0),
        lambda: words([f"w{i}" if i != 1234 else "other" for i in range(3000)], 0),
        "entries",
    ),
    "short sequences": (lambda: by_length(0, 10**6), lambda: by_length(4, 10**6), "sizes"),
    "long sequences": (lambda: by_length(0, 10**6), lambda: by_length(0, 300), "sizes"),
    "row counts": (
        lambda: pair(lambda a, b: a + ops.sum(b, 0)),
        lambda: pair(lambda a, b: a + ops.sum(b[: ops.shape(a)[0]], 0)),
        "unlike row",
    ),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault_at_the_edge_is_found_with_and_without_data(name, tmp_path, rng):
    *makers, probe = FAULTS[name]
    right, wrong = (keras.utils.set_random_seed(0) or make() for make in makers)
    export(wrong, tmp_path, formats=["onnx"])
    data = [
        np.full((8, 2), "w1", object)
        if x.dtype == "string"
        else rng.uniform(1, 3, (8, *(size or 20 for size in x.shape[1:])))
        for x in right.inputs
    ]
    for given in (None, data if len(data) > 1 else data[0]):
        with pytest.raises(CheckFailed, match=probe if given is None else None):
            verify(right, tmp_path / "model.onnx", data=given)


@pytest.mark.parametrize("dtype", ["int32", "float32"])
@pytest.mark.parametrize("row", [0, 12_345, 19_999])
def test_every_embedding_row_is_tried(row, dtype, tmp_path):
    table = L.Embedding(20_000, 4)
    model = chain((20,), table, L.GlobalAveragePooling1D(), L.Dense(2), dtype=dtype)
    export(model, tmp_path, formats=["onnx"])
    values = table.embeddings.numpy()
    values[row] += 0.05
    table.embeddings.assign(values)
    with pytest.raises(CheckFailed):
        verify(model, tmp_path)


def test_each_column_goes_through_its_own_table(tmp_path):
    small, large = L.Embedding(3, 2), L.Embedding(5000, 2)
    model = of(lambda x: small(x[:, 0]) + large(x[:, 1]), (2,), "int32")
    export(model, tmp_path, formats=["onnx"])
    large.embeddings.assign(tf.tensor_scatter_nd_add(large.embeddings, [[4321, 0]], [1.0]))
    with pytest.raises(CheckFailed, match="entries"):
        verify(model, tmp_path)


def test_tables_too_costly_to_go_through_are_reported(tmp_path, monkeypatch):
    monkeypatch.setattr("keras_bn_export.check.probes._TABLE_WORK", 10_000)
    model = chain((2,), L.Embedding(50_000, 4, name="words"), dtype="int32")
    (note,) = export(model, tmp_path, formats=["onnx"]).notes
    assert "of the 50,000 entries of 'words'" in note


@pytest.mark.parametrize(
    "function",
    [
        ops.log,
        lambda x: L.ReLU()(L.Dense(3)(ops.sqrt(x))),
        lambda x: ops.cast(x * 100, "uint8"),
        lambda x: ops.argmax(x / ops.sum(x, 1, keepdims=True), 1),
    ],
    ids=["NaN outputs", "NaN into a ReLU", "a cast out of range", "argmax of NaN"],
)
def test_probes_without_a_proper_answer_do_not_count(function, tmp_path, rng):
    assert export(of(function), tmp_path, data=rng.random((8, 4))).ok


def test_limits_in_half_precision_are_seen(tmp_path):
    keras.config.set_dtype_policy("mixed_bfloat16")
    export(of(lambda x: L.Activation("linear")(x)), tmp_path, formats=["onnx"])
    with pytest.raises(CheckFailed, match="limits"):
        verify(of(lambda x: ops.minimum(L.Activation("linear")(x), 1e7)), tmp_path)


def test_a_model_without_any_proper_answer_asks_for_data(tmp_path):
    model = of(lambda x: ops.log(x - 100))
    with pytest.raises(InputError, match="NaN.*\n.*made-up inputs.*--data"):
        export(model, tmp_path)
    assert export(model, tmp_path, data=np.full((4, 4), 101.0), formats=["onnx"]).ok


def test_a_shape_error_is_not_blamed_on_the_weights(tmp_path):
    model = chain((None, 2), L.Lambda(lambda x: ops.reshape(x, (-1, 1234)), output_shape=(1234,)))
    with pytest.raises(InputError, match="(?s)fails.*special shapes.*--data") as caught:
        export(model, tmp_path)
    assert "weights" not in str(caught.value)


class Sampling(keras.Layer):
    def call(self, x):
        return x + tf.random.normal(tf.shape(x))


def stateful():
    return keras.Sequential(
        [keras.Input(batch_shape=(2, 3, 4)), L.Dense(4), L.GRU(2, stateful=True, name="odd")]
    )


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: chain((4,), L.Dense(4), Sampling(name="odd"), L.Dense(2)), "draws random"),
        (lambda: of(lambda x: L.Dropout(0.5, name="odd")(x, training=True), (40,)), "training=T"),
        (stateful, "keeps a state"),
    ],
)
def test_a_model_that_is_random_at_inference_is_refused_for_its_true_cause(make, cause, tmp_path):
    with pytest.raises(InputError, match=f"differently each time.*\n'odd' .*{cause}"):
        export(make(), tmp_path)
