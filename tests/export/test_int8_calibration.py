"""Ranges, rounding and the search, on arrays and single ONNX nodes."""

from types import SimpleNamespace

import numpy as np
import onnx_ir as ir
import pytest

from keras_bn_export.formats.onnx.runtime import session
from keras_bn_export.int8 import channels, layers, rounding
from keras_bn_export.int8.ranges import Histogram
from keras_bn_export.int8.search import search
from keras_bn_export.progress import silent


def graph_of(*steps):
    """A chain of (op, weights or None, attributes)."""
    x = ir.val("x", ir.DataType.FLOAT)
    graph, value = ir.Graph([x], [], nodes=[], opset_imports={"": 18}, name="chain"), x
    for op, weights, options in steps:
        graph.append(node := ir.node(op, [value], options))
        if weights is not None:
            layers.set_constant(node, 1, weights)
        value = node.outputs[0]
    graph.outputs.append(value)
    return graph


def run(graph, x):
    proto = ir.to_proto(ir.Model(graph, ir_version=9))
    return session(proto.SerializeToString()).run(None, {"x": x})[0]


@pytest.mark.parametrize(
    ("op", "kernel", "rows", "options"),
    [
        ("Conv", (8, 4, 3, 3), (4, 9, 9), {"pads": [1, 1, 1, 1]}),
        ("Conv", (8, 4, 3, 2), (4, 8, 9), {"auto_pad": "SAME_UPPER", "strides": [2, 1]}),
        ("Conv", (8, 2, 5), (4, 30), {"group": 2, "dilations": [2]}),
        ("Conv", (8, 1, 3, 3), (4, 9, 9), {"group": 4}),
        ("Gemm", (51, 8), (51,), {}),
        ("Gemm", (8, 51), (51,), {"transB": 1}),
        ("MatMul", (51, 8), (6, 51), {}),
    ],
)
def test_rounding_halves_the_error_of_rounding_to_nearest(
    rng, monkeypatch, op, kernel, rows, options
):
    monkeypatch.setattr(rounding, "_BLOCK", 26)
    monkeypatch.setattr(rounding, "_PANEL", 8)
    weights = rng.normal(size=kernel).astype("float32")
    # Neighbours are alike, as in real activations.
    seen, unseen = 3 + rng.normal(size=(2, 500, *rows)).astype("float32").cumsum(-1)
    layer = rounding.Rounding(graph_of((op, weights, options))[0], batch_count=1)
    layer.centre(seen)
    layer.observe(seen)
    found = layer.rounded(np.array(1e-20))
    assert np.abs(found.codes).max() <= 64
    others = tuple(axis for axis in range(weights.ndim) if axis != found.axis)
    ours = found.codes * np.expand_dims(found.scale, others)
    step = np.abs(weights).max(others, keepdims=True) / 64
    wanted, got, nearest = (
        run(graph_of((op, w, options)), unseen)
        for w in (weights, ours, np.rint(weights / step) * step)
    )
    got += found.shift.reshape(-1, *[1] * (weights.ndim - 2))
    assert np.square(got - wanted).mean() < np.square(nearest - wanted).mean() / 4


def range_of(values):
    histogram = Histogram()
    histogram.widen(values)
    histogram.count(values)
    return histogram.best_range()


def test_a_range_cuts_a_long_tail_but_not_pixels(rng):
    values = rng.laplace(size=10**6)
    low, high = range_of(values)
    assert values.min() < low < -8
    assert 8 < high < values.max()
    assert range_of(np.rint(rng.normal(100, 40, 10**5)).clip(0, 255)) == (0, 255)
    low, high = range_of(np.zeros(10))
    assert low == 0 < high


def test_balancing_lifts_a_weak_channel_and_changes_no_output(rng):
    first = rng.normal(size=(3, 2, 1, 1)) * np.reshape([1, 1e-2, 0], (3, 1, 1, 1))
    depthwise = ("Conv", rng.normal(size=(6, 1, 3, 3)), {"group": 3})
    graph = graph_of(("Conv", first, {}), ("Relu", None, {}), depthwise)
    x = rng.normal(size=(4, 2, 5, 5)).astype("float32")
    before = run(graph, x)
    (pair,) = channels.pairs([graph[0], graph[2]])
    channels.balance(*pair, np.array([1, 1e-2, 0]))
    np.testing.assert_allclose(layers.weights(graph[0])[1], 16 * first[1], rtol=1e-6)
    np.testing.assert_allclose(run(graph, x), before, atol=1e-5)
    graph = graph_of(("Conv", first, {}), ("Sigmoid", None, {}), depthwise)
    assert not list(channels.pairs([graph[0], graph[2]]))


@pytest.mark.parametrize(
    ("limit", "kept", "passes"),
    [(30, [], True), (14, ["cheap"], True), (5, ["slow", "cheap"], True), (-1, None, False)],
)
def test_the_search_keeps_what_does_most_damage_for_its_time(limit, kept, passes):
    damages = {"harmless": 0.01, "slow": 10, "cheap": 9, "large": 1}
    times = {"harmless": 1, "slow": 40, "cheap": 4, "large": 55}

    def build(int8_layers):
        assert int8_layers
        return sum(damages[layer] for layer in int8_layers)

    def judge(damage):
        return SimpleNamespace(passed=damage <= limit)

    found, verdict = search(times, build, judge, float, silent)
    assert verdict.passed == passes
    assert found == kept if passes else "large" not in found
