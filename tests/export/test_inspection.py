import json

import numpy as np
import pytest
from keras import layers as L

from keras_bn import BatchNorm, InputError, fold, recalibrate
from keras_bn_export import inspect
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
