"""The gate, on models that pass their inputs on, against runners with a planted fault."""

import itertools
from types import SimpleNamespace

import keras
import numpy as np
import pytest
from keras import layers as L

from keras_bn import InputError
from keras_bn_export.check.changes import Change, OutputKind, change
from keras_bn_export.data import inputs_for, open_data
from keras_bn_export.int8 import Gate, sample
from keras_bn_export.model import Port, open_model, to_array

PORTS = [Port("out", (), "float32")]


@pytest.fixture(autouse=True)
def small_sample(monkeypatch):
    monkeypatch.setattr(sample, "MAX_ROWS", 1024)


def gate_for(x, activation=None, *, labels=None, loss=None, layer=None, shape=None, tolerance=None):
    given = keras.Input(batch_shape=shape or (None, *x.shape[1:]))
    model = keras.Model(given, (layer or L.Activation(activation))(given))
    if loss:
        model.compile(loss=loss)
    data = open_data(model, x, labels=labels)
    inputs = inputs_for(model, data)
    reference = SimpleNamespace(
        model=model, inputs=inputs, run=lambda arrays: [to_array(inputs.call(model, arrays))]
    )
    return Gate.of(open_model(model), reference, data, tolerance)


def verdict_with(gate, fault):
    """The verdict on a file that changes its input by `fault`."""
    return gate.judge(lambda arrays: gate.reference.run([fault(arrays[0])]), PORTS)


def rare_logits(rng, positives=50, logit=3.0):
    """10,000 rows, sorted so that the positives come last."""
    x = rng.uniform(-9, -2, (10_000, 1)).astype("float32")
    x[-positives:] = logit
    return x


def test_a_rare_class_may_be_neither_lost_nor_swamped(rng):
    gate = gate_for(rare_logits(rng), "sigmoid")
    assert sum((batch.arrays[0] > 0).sum() for batch in gate.sample.calibration) == 25
    assert gate.notes(PORTS) == []
    assert verdict_with(gate, lambda x: x + 0.5).passed
    lost = verdict_with(gate, lambda x: np.minimum(x, -1))
    assert lost.change.agreement == pytest.approx(0.995, abs=0.001), "the data's, not the sample's"
    assert (lost.passed, lost.worst.error) == (False, 1)
    assert lost.worst.name == "overlap lost by class 1"
    swamped = verdict_with(gate, lambda x: np.where(x > -2.05, 3, x))
    assert swamped.measures[-1].name == "overlap lost by class 1"
    assert swamped.measures[-1].error > 0.3


def test_near_ties_are_excused_but_not_a_whole_class_of_them(rng):
    x = rare_logits(rng, positives=200)
    x[-20:] = 0.1
    assert verdict_with(gate_for(x, "sigmoid"), lambda x: x - 0.2).passed
    x[-200:] = 0.1
    assert not verdict_with(gate_for(x, "sigmoid"), lambda x: x - 0.2).passed


def test_near_ties_count_in_a_model_of_nothing_but_ties():
    wanted = np.array([[0.51, 0.49], [0.9, 0.1], [0.01, 0.99], [0.99, 0.01]])
    got = np.array([[0.49, 0.51], [0.4, 0.6], [0.01, 0.99], [0.99, 0.01]])
    assert change(wanted, got, OutputKind("classes")) == Change(0.25, 0.5)
    assert change(wanted[:1], got[:1], OutputKind("classes")).error == 1


def test_a_class_too_rare_to_judge_is_named_and_still_may_not_vanish(rng):
    gate = gate_for(rare_logits(rng, positives=6), "sigmoid")
    assert gate.notes(PORTS) == ["Too rare to judge in out, with under 10 held-out rows: class 1."]
    assert not verdict_with(gate, lambda x: np.minimum(x, -1)).passed


def test_scores_are_judged_where_the_answer_never_varies(rng):
    gate = gate_for(rng.uniform(-4, -1, (400, 1)).astype("float32"), "sigmoid")
    assert verdict_with(gate, lambda x: x + 0.01).passed
    assert not verdict_with(gate, lambda x: np.full_like(x, -2)).passed


@pytest.mark.parametrize("channels_first", [False, True])
def test_each_channel_is_judged_in_its_own_units(rng, channels_first):
    units = np.float32([100, 0.5, 0])[:, None] if channels_first else np.float32([100, 0.5, 0])
    x = rng.normal(size=(200, 3, 3)).astype("float32") * units
    form = "channels_first" if channels_first else "channels_last"
    gate = gate_for(x, layer=L.ZeroPadding1D(0, data_format=form))
    assert verdict_with(gate, lambda x: x + 0.01).passed
    verdict = verdict_with(gate, np.rint)
    assert verdict.change.error < 0.01
    assert (verdict.passed, verdict.worst.name) == (False, "relative error in channel 1")


def test_extremes_calibrate_and_judge(rng):
    x = rng.normal(size=(10_000, 2)).astype("float32")
    x[[17, 9000], 1] = 50, 40
    gate = gate_for(x)
    assert max(batch.arrays[0].max() for batch in gate.sample.calibration) == 50
    assert sum(w.sum() for w in gate.sample.weights) == pytest.approx(10_000, rel=0.1)
    assert not verdict_with(gate, lambda x: x.clip(-5, 5)).passed


@pytest.mark.parametrize("activation", ["softmax", "sigmoid"])
def test_a_small_class_keeps_its_overlap(rng, activation):
    """Class 2 covers one pixel of 256, in one image of ten."""
    classes = rng.integers(0, 2, (400, 16, 16))
    classes[::10, 3, 3] = 2
    gate = gate_for(np.eye(3, dtype="float32")[classes] * 8 - 4, activation)
    assert verdict_with(gate, lambda x: x + 0.01).passed
    verdict = verdict_with(gate, lambda x: np.minimum(x, np.float32([4, 4, -5])))
    assert verdict.change.error < verdict.limit
    assert (verdict.passed, verdict.worst.name) == (False, "overlap lost by class 2")


def test_labels_catch_near_ties_that_all_go_the_wrong_way(rng):
    x = rng.choice(np.float32([-5, 0.1, 5]), (1000, 1), p=[0.45, 0.1, 0.45])
    assert verdict_with(gate_for(x, "sigmoid"), lambda x: x - 0.2).passed
    verdict = verdict_with(gate_for(x, "sigmoid", labels=(x > 0).astype(int)), lambda x: x - 0.2)
    assert (verdict.passed, verdict.worst.name) == (False, "accuracy lost")
    (found,) = verdict.accuracy
    assert (found.original, found.recall["0"]) == (1, (1, 1))
    assert (found.int8, found.recall["1"][1]) == pytest.approx((0.9, 0.82), abs=0.04)


def test_the_tolerance_sets_the_limit_of_each_class_too(rng):
    x = rare_logits(rng, positives=400)
    x[-60:] = 1
    for tolerance, passes in ((None, False), (0.05, True)):
        gate = gate_for(x, "sigmoid", tolerance=tolerance)
        assert verdict_with(gate, lambda x: x - 1.5).passed == passes


INDEXES = np.arange(64) % 3


@pytest.mark.parametrize(
    ("activation", "options", "kind"),
    [
        (None, {}, OutputKind("values")),
        ("tanh", {}, OutputKind("values")),
        ("softmax", {"loss": "mse"}, OutputKind("classes")),
        ("sigmoid", {}, OutputKind("multi-label")),
        ("sigmoid", {"loss": "mae"}, OutputKind("values")),
        ("sigmoid", {"labels": np.eye(3)[INDEXES] / 2}, OutputKind("values")),
        (None, {"loss": "sparse_categorical_crossentropy"}, OutputKind("classes", True)),
        (None, {"loss": keras.losses.BinaryCrossentropy(True)}, OutputKind("multi-label", True)),
        (None, {"labels": INDEXES}, OutputKind("classes", True)),
        (None, {"labels": np.eye(3)[INDEXES]}, OutputKind("classes", True)),
        (None, {"labels": 1 - np.eye(3)[INDEXES]}, OutputKind("multi-label", True)),
    ],
)
def test_what_an_output_means(rng, activation, options, kind):
    gate = gate_for(rng.normal(size=(64, 3)).astype("float32"), activation, **options)
    assert gate.kinds == [kind]
    assert gate.may_be_logits == (kind.task == "values" and not options)
    assert verdict_with(gate, lambda x: x).passed
    assert not verdict_with(gate, lambda x: x[:, ::-1]).passed
    assert not verdict_with(gate, lambda x: x * np.nan).passed


def test_an_endless_stream_of_several_shapes(rng, monkeypatch):
    monkeypatch.setattr(sample, "_STREAM_ROWS", 2048)
    batches = ((rng.normal(size=(50, n, 2)).astype("float32"),) for n in itertools.cycle((3, 5)))
    gate = gate_for(batches, shape=(None, None, 2))
    assert gate.notes(PORTS) == ["Rows were chosen from 2,048 of the data's, not all."]
    assert not verdict_with(gate, lambda x: x * (x.shape[1] == 3)).passed


def test_a_fixed_batch_size(rng):
    gate = gate_for(rng.normal(size=(110, 2)).astype("float32"), shape=(48, 2))
    assert [len(batch) for batch in gate.sample.calibration + gate.sample.judged] == [48, 48]


def test_data_on_which_the_model_gives_nan(rng):
    x = rng.normal(size=(300, 2)).astype("float32")
    x[250] = np.nan
    with pytest.raises(InputError, match="NaN or infinite outputs on some of the data"):
        gate_for(x)
