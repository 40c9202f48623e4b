import re
import runpy
import sys

import numpy as np
import pytest

from tests.support import ROOT, python


def run(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")


# A line that each experiment prints, and what its figures must show even after a few steps.
FINDINGS = {
    "with_and_without": (r"best test accuracy (\S+)", lambda none, _, bn: 0.3 < none < bn <= 1),
    "paper_figure": (r"last ten checks: (\S+)", lambda none, bn: 0 < none < bn <= 1),
    "robustness": (r"best (\S+),", lambda none, _, bn: 0.1 < none < bn <= 1),
    "loss_surface": (r"condition number (\d+)", lambda raw, normalised: 1 <= normalised < raw),
    "batch_size": (r"contrast 0.4: (\S+) .* recalibrated (\S+)", lambda old, new: old < new <= 1),
}


@pytest.mark.parametrize("name", FINDINGS)
def test_experiments_in_quick_mode(name, tmp_path, monkeypatch, capsys):
    run(name, monkeypatch, "--quick", "--out", str(tmp_path))
    assert (tmp_path / f"{name}.png").stat().st_size > 10_000
    printed, (pattern, holds) = capsys.readouterr().out, FINDINGS[name]
    assert holds(*np.array(re.findall(pattern, printed), float).ravel())
    assert "nan" not in printed.replace(str(tmp_path), "")


def test_quickstart_then_serving(tmp_path, monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    process = python(ROOT / "examples/quickstart.py", cwd=tmp_path)
    assert float(re.search(r"Test accuracy: (\S+)", process.stdout)[1]) > 0.93
    assert process.stderr == "", "TensorFlow's log lines stay out of a newcomer's first run"
    script = ROOT / "examples/serve.py"
    process = python("-X", "importtime", script, "out/digits/model.onnx", "out/x.npy", cwd=tmp_path)
    assert "1000 images" in process.stdout
    assert not re.search(r"\| +(keras|tensorflow|keras_bn)$", process.stderr, re.MULTILINE)
