import json
import os

from keras import layers as L

from tests.support import chain, python


def test_a_real_process_prints_progress_and_a_table_and_nothing_else(saved, tmp_path):
    process = python(
        "-m", "keras_bn_export", "export", saved, "-o", tmp_path / "là bas", KERAS_BACKEND="jax"
    )
    assert process.returncode == 0, process.stderr
    assert [line.split()[0] for line in process.stdout.splitlines()] == [
        "1",
        "File",
        "model.onnx",
        "saved_model",
    ]
    assert all(line.startswith("[") for line in process.stderr.splitlines())
    assert "Checking model.onnx" in process.stderr


def test_help_loads_no_framework():
    process = python("-X", "importtime", "-m", "keras_bn_export", "--help")
    assert "export" in process.stdout
    imported = {line.split("|")[-1].strip() for line in process.stderr.splitlines()}
    assert not imported & {"keras", "tensorflow", "numpy", "onnx"}


def test_export_then_verify_as_json(saved, tmp_path, command):
    status, out, _ = command("export", saved, "-o", tmp_path / "out", "--format", "onnx", "--json")
    assert (status, json.loads(out)) == (0, json.loads((tmp_path / "out/report.json").read_text()))
    assert command("verify", saved, tmp_path / "out/model.onnx")[0] == 0
    chain((4,), L.Dense(3)).save(tmp_path / "other.keras")
    assert command("verify", tmp_path / "other.keras", tmp_path / "out")[0] == 1
    status, _, err = command("verify", saved, tmp_path / "missing.onnx")
    assert (status, "does not exist" in err) == (2, True)


def test_a_folder_that_cannot_be_written(saved, command):
    status, _, err = command("export", saved, "-o", saved / "out")
    assert status == 2
    assert "Cannot write to" in err
    assert "choose another folder" in err


def test_a_bug_has_its_own_status_and_keeps_its_traceback(saved, tmp_path, command, monkeypatch):
    monkeypatch.setattr("keras_bn_export.pipeline.Folding", lambda *_, **__: {}["oops"])
    status, out, err = command("export", saved, "-o", tmp_path / "out", "--json")
    assert (status, json.loads(out)["ok"]) == (3, False)
    assert all(words in err for words in ("Traceback", "KeyError: 'oops'", "a bug in keras-bn"))
    assert not (tmp_path / "out").exists()


def test_verbose_shows_what_libraries_print_beside_clean_json(saved, command, monkeypatch):
    def noisy(names):
        print("from Python")
        os.write(2, b"from C++")

    monkeypatch.setattr("keras_bn_export.model.import_modules", noisy)
    for flags in ([], ["--verbose"]):
        _, out, err = command("inspect", saved, "--json", *flags)
        assert json.loads(out)["ok"]
        assert ("from Python" in err) == ("from C++" in err) == bool(flags)
