import re
import runpy
import sys

import pytest

from tests.support import ROOT, python


def run(name, monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")


@pytest.mark.parametrize(
    "name", ["with_and_without", "paper_figure", "robustness", "loss_surface", "batch_size"]
)
def test_experiments_in_quick_mode(name, tmp_path, monkeypatch, capsys):
    run(name, monkeypatch, "--quick", "--out", str(tmp_path))
    assert (tmp_path / f"{name}.png").stat().st_size > 10_000
    printed = capsys.readouterr().out
    assert re.search(r"\d", printed)
    assert "nan" not in printed.replace(str(tmp_path), "")


def test_quickstart_then_serving(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    run("quickstart", monkeypatch)
    assert float(re.search(r"Test accuracy: (\S+)", capsys.readouterr().out)[1]) > 0.93
    script = ROOT / "examples/serve.py"
    process = python("-X", "importtime", script, "out/digits/model.onnx", "out/x.npy", cwd=tmp_path)
    assert "1000 images" in process.stdout
    assert not re.search(r"\| +(keras|tensorflow|keras_bn)$", process.stderr, re.MULTILINE)
