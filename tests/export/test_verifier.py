"""Planted faults. A check that cannot fail proves nothing."""

import dataclasses

import keras
import numpy as np
import onnx
import pytest
from keras import layers as L

from keras_bn import BatchNorm, InputError
from keras_bn.folding import search
from keras_bn_export import CheckFailed, export, verify
from keras_bn_export.formats.onnx import writer as onnx_writer
from tests.export.judge import damage
from tests.support import chain, graph, sample


def one_percent(array):
    array[..., 1] *= 1.01


def exported(model, folder):
    export(model, folder, formats=["onnx"])
    return folder / "model.onnx"


@pytest.mark.parametrize(
    ("shape", "change", "layer"),
    [
        ((4, 5), one_percent, "hidden"),
        ((5, 3), one_percent, "scores"),
        ((3,), lambda bias: bias.fill(0), "scores"),
        ((5, 3), lambda kernel: kernel.fill(np.nan), "scores"),
    ],
    ids=["first channel", "last channel", "dropped bias", "NaN"],
)
def test_a_damaged_weight_is_rejected_and_located(shape, change, layer, model, tmp_path):
    path = exported(model, tmp_path)
    assert verify(model, path).files[0].error < 1e-5
    with pytest.raises(
        CheckFailed, match=f"output 'scores'.*\n.*first layer that differs is '{layer}'"
    ):
        verify(model, damage(path, tmp_path / "bad.onnx", shape, change))


def test_data_of_zeros_does_not_hide_a_kernel(model, tmp_path):
    bad = damage(exported(model, tmp_path), tmp_path / "bad.onnx", (4, 5), one_percent)
    with pytest.raises(CheckFailed):
        verify(model, bad, data=np.zeros((8, 4)))


def test_the_tolerance_can_be_set(model, tmp_path):
    bad = damage(exported(model, tmp_path), tmp_path / "bad.onnx", (5, 3), one_percent)
    assert verify(model, bad, tolerance=0.1).files[0].error > 1e-3
    with pytest.raises(InputError, match="finite number"):
        verify(model, bad, tolerance=float("nan"))


def test_a_small_channel_beside_a_large_one(model, tmp_path):
    for weight in model.get_layer("scores").weights:
        weight.assign(weight * [1e6, 1, 1])
    bad = damage(exported(model, tmp_path), tmp_path / "bad.onnx", (5, 3), one_percent)
    with pytest.raises(CheckFailed):
        verify(model, bad)


@pytest.mark.parametrize("rename", [False, True])
def test_swapped_outputs(rename, tmp_path):
    model = graph((4,), lambda x: [L.Dense(2, name="a")(x), L.Dense(2, name="b")(x)])
    proto = onnx.load(exported(model, tmp_path))
    if rename:
        for node in proto.graph.node:
            node.output[0] = {"a": "b", "b": "a"}.get(node.output[0], node.output[0])
    else:
        proto.graph.output.reverse()
    onnx.save(proto, tmp_path / "bad.onnx")
    with pytest.raises(CheckFailed, match="output 'a' is off" if rename else "in the order"):
        verify(model, tmp_path / "bad.onnx")


def with_head(activation, bias, epsilon=1e-3):
    keras.utils.set_random_seed(0)
    layers = [L.Dense(5, name="hidden"), BatchNorm(epsilon=epsilon), L.ReLU()]
    model = chain((4,), *layers, L.Dense(3, activation, name="head"))
    model.layers[-1].bias.assign(bias)
    return model


@pytest.mark.parametrize("artifact", ["model.onnx", "saved_model", "folded.keras"])
@pytest.mark.parametrize(
    ("activation", "bias"),
    [(None, [0, 0, 0]), ("softmax", [1e5, 0, 0]), ("sigmoid", [40, 40, 40]), ("relu", [-1e5] * 3)],
    ids=["plain", "saturated softmax", "saturated sigmoid", "constant output"],
)
def test_a_wrong_epsilon_shows_through_any_head(activation, bias, artifact, tmp_path):
    wrong = with_head(activation, bias, epsilon=1e-2)
    kind = {"model.onnx": "onnx", "saved_model": "saved_model", "folded.keras": "keras"}[artifact]
    export(wrong, tmp_path, formats=[kind])
    with pytest.raises(CheckFailed, match="is off by"):
        verify(with_head(activation, bias), tmp_path / artifact)


def test_a_wrong_fold_is_blamed_on_the_fold(model, tmp_path, monkeypatch):
    right = search.as_affine
    monkeypatch.setattr(
        search, "as_affine", lambda bn: dataclasses.replace(right(bn), shift=right(bn).shift + 0.01)
    )
    with pytest.raises(CheckFailed, match="The fold failed") as caught:
        export(model, tmp_path / "out")
    assert (caught.value.stage, caught.value.layer) == ("fold", "hidden")
    assert not (tmp_path / "out").exists()


def test_a_wrong_conversion_is_blamed_on_the_conversion(saved, tmp_path, monkeypatch, command):
    optimise = onnx_writer.optimise

    def faulty(model, path):
        optimise(model, path)
        damage(path, path, (5, 3), one_percent)

    monkeypatch.setattr(onnx_writer, "optimise", faulty)
    status, out, err = command("export", saved, "-o", tmp_path / "out", "--json")
    assert status == 1
    assert "The conversion failed" in err
    assert '"layer": "scores"' in out
    assert not (tmp_path / "out").exists()


def test_files_of_keras_own_exporter(tmp_path):
    model = chain((6, 6, 2), L.Conv2D(4, 3), BatchNorm(), L.Flatten(), L.Dense(3, "softmax"))
    model(sample(model))
    for name, kind in (("theirs.onnx", "onnx"), ("theirs", "tf_saved_model")):
        model.export(tmp_path / name, kind, verbose=False)
        assert verify(model, tmp_path / name).files[0].name == name


def test_a_file_for_one_size_only_fails(tmp_path):
    def build(shape):
        keras.utils.set_random_seed(0)
        return chain(shape, L.Conv1D(2, 3))

    free = build((None, 2))
    with pytest.raises(CheckFailed, match=r"does not run .* on other sizes of shape \(3, 32, 2\)"):
        verify(free, exported(build((17, 2)), tmp_path))


def test_wrong_shapes_and_broken_files_fail(model, tmp_path):
    with pytest.raises(CheckFailed, match=r"has shape \(2, 2\), not \(2, 3\)"):
        verify(model, exported(chain((4,), L.Dense(2)), tmp_path))
    (tmp_path / "junk.onnx").write_text("not a model")
    with pytest.raises(CheckFailed, match="does not load"):
        verify(model, tmp_path / "junk.onnx")
