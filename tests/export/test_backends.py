"""Export and inspect from Python, where Keras does not run on TensorFlow."""

import importlib.util

import pytest

from tests.support import python


@pytest.mark.thorough
@pytest.mark.parametrize("backend", ["jax", "torch"])
@pytest.mark.parametrize("case", ["exports", "the_rest"])
def test_other_backends(backend, case, tmp_path):
    if not importlib.util.find_spec(backend):
        pytest.skip(f"needs {backend}")
    done = python("tests/export/other_backend.py", tmp_path, case, KERAS_BACKEND=backend)
    assert done.returncode == 0, done.stderr[-3000:]
