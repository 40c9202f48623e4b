import json
import tracemalloc

import keras
import numpy as np
import pytest
from keras import layers as L
from keras import ops

from keras_bn import BatchNorm, InputError, fold
from keras_bn.folding import Folding
from keras_bn.graph.structure import batch_norms, building, is_standard, output_names, walk
from tests.support import (
    assert_same_outputs,
    both_layers,
    chain,
    graph,
    lifelike,
    randomised,
    sample,
    tensorflow_only,
)


def checked_fold(model, kept=0, tolerance=1e-5):
    x, config = sample(model), model.to_json()
    result = fold(model)
    assert len(result.report.kept) == len(batch_norms(result.model)) == kept
    wanted, got = model(x), result.model(x)
    keras.tree.assert_same_structure(wanted, got)
    assert_same_outputs(wanted, got, tolerance)
    for ends in ("inputs", "outputs"):
        described = [[(t.shape, t.dtype) for t in getattr(m, ends)] for m in (model, result.model)]
        assert described[0] == described[1]
    assert [t.name for t in result.model.inputs] == [t.name for t in model.inputs]
    assert output_names(result.model) == output_names(model)
    assert model.to_json() == config
    return result


class Gain(L.Layer):
    def __init__(self, power=1, **kwargs):
        super().__init__(**kwargs)
        self.power = power

    def build(self, shape):
        self.gain = self.add_weight(shape=shape[-1:], initializer="uniform")

    def call(self, x):
        return x**self.power + self.gain


class ForgetfulGain(Gain):
    def get_config(self):
        return {"name": self.name}


class Subclassed(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.dense, self.bn = L.Dense(4), BatchNorm(name="inner")

    def call(self, x):
        return self.bn(self.dense(x))


@both_layers
def test_result_is_a_sequential_of_standard_layers_that_trains_on_its_own(bn, tmp_path):
    model = chain(
        (4,), L.Dense(4, "relu", name="a"), bn(name="b"), L.Dense(4, "tanh", name="c"), bn(name="d")
    )
    result, before = checked_fold(model, kept=1), model.get_weights()
    assert isinstance(result.model, keras.Sequential)
    assert [layer.name for layer in result.model.layers] == ["a", "c", "d"]
    assert all(is_standard(layer) for _, layer in walk(result.model))
    report = json.loads(json.dumps(result.report.to_dict()))
    assert (report["folded"], report["batch_norms"][0]["into"]) == (1, ["c"])
    result.model.compile("sgd", "mse")
    result.model.fit(sample(model), sample(model), verbose=0)
    np.testing.assert_equal(model.get_weights(), before)


def test_a_shared_layer_splits_only_where_its_calls_differ():
    dense, bn = L.Dense(4), BatchNorm()
    twins = graph((4,), lambda x: bn(dense(x)) * bn(dense(x * x)))
    assert len(checked_fold(twins).model.weights) == 2
    mixed = graph((4,), lambda x: [bn(dense(x)), dense(x * x), BatchNorm()(dense(-x))])
    assert len(checked_fold(mixed).model.weights) == 6


def test_nested_models_with_repeated_names():
    def block(name):
        layers = [BatchNorm(name="bn"), L.Lambda(ops.tanh, name="f"), L.Dense(4, name="d")]
        return keras.Sequential(layers, name=name)

    inner = graph(
        (4,),
        lambda x: [
            y := block("a")(x),
            BatchNorm()(block("b")(ops.sin(y) @ np.eye(4, dtype="float32"))),
        ],
    )
    result = checked_fold(graph((4,), lambda x: inner(L.Dense(4, name="d")(x), training=False)))
    assert f"{inner.name}/a/bn" in [outcome.name for outcome in result.report.folded]


def test_a_nested_model_hands_training_down():
    inner = chain((4,), L.Dense(4), BatchNorm())
    model = graph((4,), lambda x: inner(x, training=True))
    assert checked_fold(model, kept=1).report.kept[0].blocks[0].reason == "training_mode"
    inner.trainable = False
    checked_fold(model)


def test_training_reaches_the_layers_inside_a_custom_one():
    inner = chain((4,), Subclassed())
    checked_fold(graph((4,), lambda x: inner(x, training=True)), kept=1)


def test_nested_ends_keywords_and_optional_inputs():
    a, b = keras.Input((4,), name="a"), keras.Input((4,), name="b", optional=True)
    y = BatchNorm(name="last")(inputs=L.Dense(4)(inputs=a))
    model = randomised(keras.Model({"a": a, "b": b}, {"z": [y, L.Dense(2)(b)], "k": (y, a)}))
    assert checked_fold(model).model.get_layer("b").optional


def test_time_distributed():
    residual = graph((4, 4), lambda x: x + BatchNorm()(L.Conv1D(4, 3, padding="same")(x)))
    stepped = [L.TimeDistributed(layer) for layer in (residual, L.Dense(4), BatchNorm())]
    model = chain((3, 4, 4), *stepped, L.ReLU(), BatchNorm(), L.TimeDistributed(L.Dense(2)))
    assert len(checked_fold(model).report.folded) == 3


def test_an_explicit_training_mode_reaches_later_layers_as_in_the_source():
    """Keras 3.16 hands it on, so the BN normalizes with the batch."""
    model = graph((4,), lambda x: BatchNorm()(L.Dense(4)(L.Dropout(0)(x, training=True))))
    assert_same_outputs(model(sample(model)), fold(model).model(sample(model)))


def test_masks_still_reach_later_layers():
    layers = [L.Embedding(5, 4, mask_zero=True), BatchNorm(), L.Dense(4, "tanh"), BatchNorm()]
    checked_fold(chain((6,), *layers, L.LSTM(3), dtype="int32"))
    checked_fold(graph((3, 4), lambda x: BatchNorm()(L.Dense(4)(x), mask=x[..., 0] > 0)))


def deaf_bn(x):
    layer = BatchNorm()
    layer.supports_masking = False
    return layer(x)


@pytest.mark.filterwarnings("ignore:.*mask")
@pytest.mark.parametrize(
    ("between", "kept"),
    [
        (lambda x: L.TimeDistributed(BatchNorm())(x), 0),
        (lambda x: L.TimeDistributed(keras.Sequential([BatchNorm()]))(x), 0),
        (lambda x: BatchNorm()(x @ np.eye(4, dtype="float32")), 0),
        (lambda x: L.Add()([x, L.MultiHeadAttention(2, 2)(y := BatchNorm()(x), y)]), 1),
        (deaf_bn, 1),
    ],
)
def test_a_mask_ends_where_it_ended_in_the_source(between, kept):
    model = graph((6, 4), lambda x: L.LSTM(3)(between(L.Masking()(x))))
    result, x = fold(model), sample(model)
    x[:, 3:] = 0
    assert len(result.report.kept) == kept
    assert_same_outputs(model(x), result.model(x))


@pytest.mark.parametrize("norm", [BatchNorm, L.Identity])
def test_settings_that_a_config_forgets(norm):
    both_ways = L.Bidirectional(L.GRU(2, use_cudnn=False, return_sequences=True, use_bias=False))
    last = L.LSTM(3, use_cudnn=False, autocast=False)
    folded = checked_fold(chain((5, 4), norm(), both_ways, norm(), last)).model
    recurrent = [layer for _, layer in walk(folded) if isinstance(layer, L.RNN)]
    assert [layer.use_cudnn for layer in recurrent] == [False] * 3
    assert not recurrent[-1].autocast


def test_layers_with_state_outside_their_config(rng):
    normalization = L.Normalization()
    normalization.adapt(rng.normal(3, 2, (20, 4)))
    dense = L.Dense(4, activation=lambda x: x * x)
    model = chain((4,), normalization, Gain(3), BatchNorm(), dense, ForgetfulGain(2))
    result = checked_fold(model)
    assert not result.report.shared_layers
    assert not {id(w) for w in model.weights} & {id(w) for w in result.model.weights}


@tensorflow_only
def test_vocabularies_are_kept():
    text = L.TextVectorization(output_mode="tf_idf")
    text.adapt(["a b", "b c c"])
    model = chain((), text, BatchNorm(), L.Dense(2), dtype="string")
    result, x = fold(model), ops.convert_to_tensor(["c a", "b d"])
    assert not result.report.shared_layers
    assert_same_outputs(model(x), result.model(x))


@tensorflow_only
@pytest.mark.parametrize("trainable", [True, False])
def test_a_layer_that_cannot_be_copied_is_reported(trainable):
    import tensorflow as tf

    gains = [Gain(name="gain", trainable=trainable) for _ in range(2)]
    for gain in gains:
        gain.compiled_call = tf.function(gain.call)
    model = chain((4,), gains[0], keras.Sequential([gains[1]], name="inner"), L.Dense(2))
    assert checked_fold(model).report.shared_layers == ("gain", "inner/gain")


def test_a_layer_that_reads_another_keeps_the_weights_of_the_source():
    class Tied(L.Layer):
        def __init__(self, other):
            super().__init__()
            self.other = other

        def call(self, x):
            return x @ ops.transpose(self.other.kernel)

    dense = L.Dense(3)
    model = chain((4,), dense, BatchNorm(), Tied(dense))
    result = fold(model)
    assert not result.report.kept
    assert_same_outputs(model(sample(model)), result.model(sample(model)))


@tensorflow_only
def test_an_edit_needs_two_copies_of_a_kernel_at_most():
    model = chain((1000,), BatchNorm(), L.Dense(1000), BatchNorm())
    Folding(model)
    tracemalloc.start()
    Folding(model)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2.2 * 4e6


def test_the_private_names_of_keras_that_are_used():
    x = keras.Input((3, 4))
    masking, dense = L.Masking(), L.Dense(2)
    model = keras.Model(x, dense(masking(x)))
    assert model.output._keras_history.operation is dense
    assert model._run_through_graph(
        ["x"], lambda step: step, call_fn=lambda step, x: f"{x} {step.name}"
    ) == (f"x {masking.name} {dense.name}")
    assert masking(x)._keras_mask.shape == (None, 3)
    tracker = dense._tracker
    assert tracker.config["trainable_variables"][1] == dense.weights
    assert tracker.is_in_store("trainable_variables", dense.bias)
    assert callable(tracker.add_to_store) and callable(tracker.untrack)
    model.compile("sgd", "mse")
    assert {"_compile_config", "_compiled_trainable_state"} <= vars(model).keys()


def test_reading_leaves_no_calls_on_the_source():
    model = chain((4,), L.Dense(4), BatchNorm())
    before = len(model.layers[0]._inbound_nodes)
    fold(model)
    assert len(model.layers[0]._inbound_nodes) == before


@pytest.mark.parametrize(
    ("policy", "tolerance"), [("mixed_float16", 5e-3), ("mixed_bfloat16", 4e-2)]
)
def test_mixed_precision_keeps_the_output_dtype(policy, tolerance):
    keras.config.set_dtype_policy(policy)
    inner = graph((4,), lambda x: BatchNorm()(x))
    model = graph((4,), lambda x: BatchNorm(dtype="float32")(L.Dense(4)(inner(L.Dense(4)(x)))))
    checked_fold(model, tolerance=tolerance)


def test_merged_bns_count_once():
    model = chain((4,), L.ReLU(), BatchNorm(name="a", scale=False), BatchNorm(name="b"))
    assert checked_fold(model, kept=1).report.folded[0].into == ("a",)


@pytest.mark.parametrize(
    ("weight", "value"), [("moving_mean", np.nan), ("gamma", np.inf), ("moving_variance", -1e-9)]
)
def test_broken_statistics_name_the_layer(weight, value):
    model = chain((4,), L.Dense(1), BatchNorm(name="broken"))
    getattr(model.layers[1], weight).assign([value])
    with pytest.raises(InputError, match=f"'broken' has .*{weight}.*recalibrate"):
        fold(model)


def test_not_a_built_model():
    with pytest.raises(InputError, match="no weights yet"):
        fold(keras.Sequential([L.Dense(1)]))
    with pytest.raises(InputError, match="received str"):
        fold("model.keras")


def test_names_stay_text():
    assert "\x1b" not in str(fold(chain((4,), BatchNorm(name="\x1b[2J"))).report)


@tensorflow_only
def test_a_chain_deeper_than_the_recursion_limit():
    with building(1200):
        model = chain((4,), L.Dense(4), *(L.Identity() for _ in range(1200)), BatchNorm())
    assert len(fold(model).report.folded) == 1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "total", "kept"),
    [
        *[("ResNet50", 53, 0), ("MobileNetV2", 52, 0), ("EfficientNetB0", 49, 0)],
        *[("Xception", 40, 0), ("InceptionV3", 94, 0), ("NASNetMobile", 192, 0)],
        *[("ResNet50V2", 49, 17), ("DenseNet121", 121, 62)],
    ],
)
def test_applications(name, total, kept):
    options = {"weights": None, "input_shape": (96, 96, 3), "classifier_activation": None}
    model = getattr(keras.applications, name)(**options)
    result = checked_fold(lifelike(model, sample(model, 16)), kept, tolerance=1e-4)
    assert len(result.report.batch_norms) == total
