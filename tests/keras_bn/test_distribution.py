import json
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from keras_bn import BatchNorm
from tests.support import python, tensorflow_only

pytestmark = tensorflow_only


def replicas(**environment):
    process = python("-m", "tests.keras_bn.replicas", **environment)
    assert process.returncode == 0, process.stderr[-3000:]
    return json.loads(process.stdout.splitlines()[-1])


def assert_equal_to_one_device(results):
    import tensorflow as tf

    from tests.keras_bn.replicas import CASES, MASK, X, step

    for name, (synchronized, offset, masked, _) in CASES.items():
        layer, got = BatchNorm(), results[name]
        y, dx = step(layer, tf.constant(X + np.float32(offset)), MASK if masked else None)
        tolerance = 1e-5 * (1 + offset / 50)
        for key, wanted in (("mean", layer.moving_mean), ("var", layer.moving_variance)):
            assert got[key][0] == got[key][1], name
            np.testing.assert_allclose(got[key][0], wanted.numpy(), atol=tolerance, err_msg=name)
        for key, wanted in (("y", y), ("dx", dx)) if synchronized else ():
            whole = got[key][0] + got[key][1]
            np.testing.assert_allclose(whole, wanted, atol=tolerance, err_msg=name)


def test_mirrored_strategy():
    from tests.keras_bn.replicas import X

    results = replicas()
    assert_equal_to_one_device(results)
    assert results["fit"][0] == results["fit"][1] == pytest.approx(X.mean((0, 1)), abs=1e-6)
    # In a loop or a nested function each replica keeps its own averages, as in Keras's layer.
    assert results["function"][1] == pytest.approx(X[:4].mean((0, 1)), abs=1e-6)
    for gamma, mean in (results["cell"], results["function"]):
        assert np.isfinite([gamma, mean]).all()
        assert 1 not in gamma
        assert 0 not in mean


def test_two_workers_on_loopback():
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{s.getsockname()[1]}" for s in (a, b)]}

    def worker(index):
        config = {"cluster": cluster, "task": {"type": "worker", "index": index}}
        return replicas(TF_CONFIG=json.dumps(config), no_proxy="127.0.0.1")

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(worker, (0, 1))
    assert_equal_to_one_device(
        {case: {key: first[case][key] + second[case][key] for key in first[case]} for case in first}
    )
