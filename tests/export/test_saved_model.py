"""What a SavedModel holds, and what its `serve` takes."""

import gc

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers as L

from keras_bn_export import export
from keras_bn_export.formats.saved_model import writer
from tests.export.judge import assert_files_match
from tests.support import assert_same_outputs, chain, sample


@pytest.mark.parametrize(("room", "variables"), [(2**24, 1), (100_000, 2), (0, 3)])
def test_each_weight_is_held_once(room, variables, tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_FROZEN_BYTES", room)
    model = chain((5,), L.Embedding(2000, 128), L.Conv1D(500, 1), dtype="int32")
    report = export(model, tmp_path)
    assert_files_match(model, tmp_path, sample(model))
    assert all(file.bytes < 1.1 * 4 * model.count_params() for file in report.files)
    assert len(tf.saved_model.load(str(tmp_path / "saved_model")).captured) == variables


def test_an_endpoint_outlives_the_loaded_module(tmp_path):
    lookup = [L.IntegerLookup(vocabulary=[1, 3]), L.Embedding(3, 100)]
    model = chain((2,), *lookup, L.Dense(100), dtype="int64")
    export(model, tmp_path, formats=["saved_model"])
    path, x = str(tmp_path / "saved_model"), tf.constant(sample(model))
    serve = tf.saved_model.load(path).serve
    signature = tf.saved_model.load(path).signatures["serving_default"]
    gc.collect()
    assert_same_outputs([model(x)] * 2, [serve(x), signature(x)])
    assert tf.saved_model.experimental.read_fingerprint(path).saved_model_checksum


def test_a_list_of_one_input_may_be_a_plain_tensor(tmp_path):
    x = keras.Input((None, 3))
    model = keras.Model([x], L.Dense(2)(x))
    export(model, tmp_path, formats=["saved_model"])
    loaded = tf.saved_model.load(str(tmp_path / "saved_model"))
    for shape in ((1, 1, 3), (2, 4, 3)):
        rows = np.random.default_rng(0).normal(size=shape)
        tensor = tf.constant(rows, "float32")
        for given in (rows, [rows], tensor, [tensor]):
            assert_same_outputs(model([tensor]), loaded.serve(given))
    for wrong in ([tensor, tensor], tensor[0], tensor[..., :1]):
        with pytest.raises(tf.errors.InvalidArgumentError):
            loaded.serve(wrong)
    (spec,) = loaded.signatures["serving_default"].structured_input_signature[1].values()
    assert spec.shape.as_list() == [None, None, 3]
