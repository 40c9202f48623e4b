import json

import keras
import numpy as np
import onnxruntime
import pytest
from keras import layers as L

from keras_bn import BatchNorm, InputError, fold, recalibrate
from keras_bn_export import export, inspect
from keras_bn_models import cnn, load_data
from tests.support import chain


def test_tells_a_briefly_trained_model_from_the_same_model_recalibrated(tmp_path, command):
    model, digits = cnn(norm="keras"), load_data()
    model.fit(digits.x_train[:1024], digits.y_train[:1024], verbose=0)
    np.save(tmp_path / "x.npy", digits.x_test[:400])
    arguments = ("inspect", tmp_path / "m.keras", "--data", tmp_path / "x.npy")
    model.save(tmp_path / "m.keras")
    status, out, _ = command(*arguments, "--plot", tmp_path / "drift.png")
    assert (status, "keras_bn.recalibrate(model, data)" in out) == (1, True)
    assert (tmp_path / "drift.png").read_bytes().startswith(b"\x89PNG")
    recalibrate(model, digits.x_train[:1024], verbose=0)
    model.save(tmp_path / "m.keras")
    status, out, _ = command(*arguments, "--json")
    assert status == 0
    assert all(abs(bn["drift"]["std_ratio"] - 1) < 0.1 for bn in json.loads(out)["batch_norms"])


def test_flags_and_the_fold():
    dead, fresh = BatchNorm(name="dead"), BatchNorm(name="positive")
    model = chain((4,), L.Dense(4, name="d"), dead, L.Dense(4, "relu"), fresh)
    dead.moving_variance.assign([0, 1, 1, 1])
    fresh.moving_mean.assign(np.zeros(4))
    fresh.moving_variance.assign(np.ones(4))
    report = inspect(model)
    assert [list(map(str, bn.flags)) for bn in report.batch_norms] == [
        ["dead_channels (2 of 4)", "cancelled_bias (d)"],
        ["never_trained"],
    ]
    assert report.ok
    assert report.fold == fold(model).report
    assert "use_bias=False" in str(report)
    dead.moving_mean.assign([np.nan] * 4)
    report = inspect(model)
    assert (report.ok, report.batch_norms[0].flags[0].code) == (False, "not_finite")
    assert not report.fold.batch_norms[0].folded


def test_a_subclassed_model_folds_as_in_fold(rng):
    class Net(keras.Model):
        def __init__(self):
            super().__init__()
            self.dense, self.bn = L.Dense(3), BatchNorm()

        def call(self, x, training=False):
            return self.bn(self.dense(x), training=training)

    (model := Net())(x := rng.normal(size=(40, 4)).astype("float32"))
    assert inspect(model).fold == inspect(model, data=x).fold == fold(model).report
    assert inspect(model).fold.batch_norms[0].folded


def test_regression_outputs_and_an_untouched_model(model, rng):
    x, before = rng.normal(5, 3, (500, 4)), model.get_weights()
    assert not inspect(model, data=x).ok
    np.testing.assert_equal(model.get_weights(), before)
    recalibrate(model, x, verbose=0)
    assert inspect(model, data=rng.normal(5, 3, (500, 4))).ok


def test_bad_input(model, tmp_path):
    with pytest.raises(InputError, match="Pass --data too"):
        inspect(model, plot=tmp_path / "p.png")
    with pytest.raises(InputError, match="too few"):
        inspect(model, data=np.ones((3, 4)))
    with pytest.raises(InputError, match="Cannot write"):
        inspect(model, data=np.ones((40, 4)), plot=tmp_path / "missing/p.png")


def problem(rng, rows, shift=0.0):
    x = rng.normal(size=(rows, 8)).astype("float32")
    return x * 3 + 5 + shift, x[:, :4].argmax(1)


def train(model, x, y, epochs, rate=0.02):
    model.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
    model.fit(x, y, batch_size=64, epochs=epochs, verbose=0)


def test_the_fine_tuning_recipe_loses_no_accuracy(rng, tmp_path):
    def accuracy(scores):
        return (np.argmax(scores, 1) == y_test).mean()

    base = keras.Sequential([keras.Input((8,)), L.Dense(32), BatchNorm(), L.ReLU()])
    train(keras.Sequential([base, L.Dense(4, "softmax")]), *problem(rng, 1024), epochs=3)
    shift = np.float32([4, -4, 0, 2, 0, 3, 0, -3])
    (x, y), (x_test, y_test) = problem(rng, 1024, shift), problem(rng, 1024, shift)
    inputs, base.trainable = keras.Input((8,), name="x"), False
    own = L.Dense(2, "tanh")(L.BatchNormalization(momentum=0.8)(inputs))
    features = L.Concatenate()([own, base(inputs, training=False)])
    model = keras.Model(inputs, L.Dense(4, "softmax")(features))
    train(model, x, y, epochs=5)
    base.trainable = True
    train(model, x, y, epochs=2, rate=1e-3)
    tuned, pretrained = accuracy(model(x_test)), base.get_weights()
    assert tuned > 0.85

    report = inspect(model, data=x)
    assert report.ok
    assert [bn.drift.learns for bn in report.batch_norms] == [True, False]
    assert report.batch_norms[1].drift.mean_shift > 0.5, "the shift is still shown"
    assert "trainable" not in str(report)
    recalibrate(model, x, verbose=0)
    np.testing.assert_equal(base.get_weights(), pretrained)
    export(model, tmp_path, data=x, formats=["onnx"])
    served = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, {"x": x_test})[0]
    assert accuracy(served) >= tuned - 0.005

    # Had the base been recalibrated too, the model would be ruined.
    recalibrate(base, x, verbose=0)
    assert accuracy(model(x_test)) < tuned - 0.15


@pytest.mark.parametrize("stale", [True, False])
def test_labels_decide_the_advice(stale, rng):
    model = keras.Sequential([keras.Input((8,)), bn := L.BatchNormalization(), L.Dense(4)])
    x, y = problem(rng, 1024, np.float32([9, -9, 0, 0, 0, 0, 0, 0]) / (1 if stale else 3))
    # A BN that was frozen in training, and is no longer, looks just like a stale one.
    bn.trainable = stale
    model.compile(keras.optimizers.Adam(0.1), keras.losses.SparseCategoricalCrossentropy(True))
    model.fit(x, y, epochs=3, verbose=0)
    bn.trainable = True
    report = inspect(model, data=x, labels=y)
    stored, fresh = report.effect.scores.stored, report.effect.scores.recalibrated
    assert report.effect.change > report.effect.limit
    assert stored.value == pytest.approx((np.argmax(model(x), 1) == y).mean())
    assert (report.ok, "keras_bn.recalibrate" in str(report)) == (not stale, stale)
    assert (
        json.loads(json.dumps(report.to_dict()))["effect"]["scores"]["stored"]["name"] == "accuracy"
    )
    recalibrate(model, x, verbose=0)
    assert fresh.value == pytest.approx((np.argmax(model(x), 1) == y).mean())
    assert fresh.beats(stored) == stale


def test_targets_give_an_rms_error_and_sorted_batches_no_false_alarm(model, rng):
    x = np.sort(rng.normal(5, 3, (6000, 4)), 0).astype("float32")
    targets = np.asarray(model(x))
    report = inspect(model, data=x, labels=targets)
    assert (report.ok, report.effect.scores.stored.name) == (True, "RMS error")
    assert report.effect.scores.stored.value < 1e-4 < report.effect.scores.recalibrated.value
    recalibrate(model, x, verbose=0)
    assert inspect(model, data=(part for part in np.split(x, 100))).ok


def test_labels_that_do_not_fit_are_named_and_not_used(model, rng):
    x = rng.normal(size=(40, 4))
    for labels, note in [(["a", "b"] * 20, "name 2 classes"), (np.ones((40, 5)), "do not fit")]:
        report = inspect(model, data=x, labels=labels)
        assert (report.effect.scores, note in str(report)) == (None, True)


def test_a_frozen_model_gets_figures_and_no_advice(model, rng):
    model.trainable = False
    report = inspect(model, data=rng.normal(5, 3, (500, 4)))
    assert (report.ok, report.effect, report.batch_norms[0].drift.learns) == (True, None, False)
    assert "recalibrate" not in str(report)


def test_batches_of_several_shapes_all_count(rng):
    model = chain((None, 2), bn := BatchNorm())
    batches = [rng.normal(length, 1, (20, length, 2)) for length in (2, 9)]
    recalibrate(model, iter(batches), verbose=0)
    report = inspect(model, data=iter(batches))
    assert report.effect.rows == 40
    assert report.batch_norms[0].drift.mean_shift < 1e-4 < float(bn.moving_mean[0]) - 7
