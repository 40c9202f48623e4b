import errno
import hashlib
import itertools
import json
import shutil
from pathlib import Path

import keras
import pytest

from keras_bn import InputError
from keras_bn_export import export, publishing, verify
from keras_bn_export.formats import saved_model


def content(folder):
    return {
        p.relative_to(folder).as_posix(): p.is_file() and p.read_bytes() for p in folder.rglob("*")
    }


def fake_export(folder, text, names=("model.onnx", "saved_model/saved_model.pb")):
    with publishing.staging(folder, [Path(name).parts[0] for name in names]) as stage:
        for name in names:
            (stage / name).parent.mkdir(exist_ok=True)
            (stage / name).write_text(text)
        report = {"versions": {"keras-bn": text}, "files": [{"sha256": dict.fromkeys(names)}]}
        (stage / "report.json").write_text(json.dumps(report))


def test_the_report_describes_the_files(model, tmp_path):
    report = export(model, tmp_path, formats=["onnx", "saved_model", "keras"])
    stored = json.loads((tmp_path / "report.json").read_text())
    assert stored == json.loads(json.dumps(report.to_dict()))
    assert (stored["format_version"], stored["fold"]["folded"]) == (1, 1)
    assert stored["versions"]["keras"] == keras.__version__
    assert stored["outputs"] == [{"name": "scores", "shape": [None, 3], "dtype": "float32"}]
    hashes = {name: digest for file in stored["files"] for name, digest in file["sha256"].items()}
    files = {
        name: data for name, data in content(tmp_path).items() if data and name != "report.json"
    }
    assert hashes == {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
    assert len(verify(model, tmp_path).files) == 3
    assert not any(b"keras_bn>" in data for data in files.values())


def test_stale_files_go_and_the_users_stay(model, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    export(model, tmp_path, formats=["saved_model", "keras"])
    export(model, tmp_path, formats=["onnx"])
    assert set(content(tmp_path)) == {"notes.txt", "model.onnx", "report.json"}
    export(model, tmp_path)
    (tmp_path / "saved_model/warmup").write_text("mine")
    export(model, tmp_path, formats=["onnx"])
    export(model, tmp_path)
    assert content(tmp_path)["saved_model/warmup"] == b"mine"


@pytest.mark.parametrize("name", ["model.onnx", "report.json"])
def test_a_file_of_someone_else_is_not_overwritten(name, model, tmp_path):
    (tmp_path / name).write_text("{}")
    with pytest.raises(InputError, match="not part of an earlier keras-bn export"):
        export(model, tmp_path)
    assert content(tmp_path) == {name: b"{}"}


def test_the_input_is_not_replaced(model, tmp_path):
    export(model, tmp_path, formats=["keras"])
    with pytest.raises(InputError, match="its own input"):
        export(tmp_path / "folded.keras", tmp_path)


def test_a_report_cannot_point_outside_its_files(tmp_path):
    (tmp_path / "precious").write_text("mine")
    names = ["precious", "saved_model/../precious", str(tmp_path / "precious")]
    report = {"versions": {"keras-bn": "0"}, "files": [{"sha256": dict.fromkeys(names)}]}
    (tmp_path / "report.json").write_text(json.dumps(report))
    fake_export(tmp_path, "new")
    assert (tmp_path / "precious").read_text() == "mine"


@pytest.mark.parametrize(
    ("error", "raised", "message"),
    [
        (OSError(errno.ENOSPC, "No space left on device"), InputError, "No space left.*Free some"),
        (KeyboardInterrupt("stop"), KeyboardInterrupt, "stop"),
    ],
)
def test_a_failed_export_leaves_the_last_good_one(
    error, raised, message, model, tmp_path, monkeypatch
):
    fake_export(tmp_path, "old")
    before = content(tmp_path)

    def fail(*_):
        raise error

    monkeypatch.setattr(saved_model, "write", fail)
    with pytest.raises(raised, match=message):
        export(model, tmp_path)
    assert content(tmp_path) == before


@pytest.mark.parametrize("kind", ["onnx", "saved_model", "keras"])
def test_a_disk_that_fills_up_inside_a_writer(kind, tmp_path):
    resource = pytest.importorskip("resource")
    model = keras.Sequential([keras.Input((300,)), keras.layers.Dense(300)])
    fake_export(tmp_path, "old")
    before, limits = content(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
    try:
        with pytest.raises(InputError, match="Cannot write to .*Free some space"):
            export(model, tmp_path, formats=[kind])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert content(tmp_path) == before


@pytest.mark.parametrize("step", range(6))
def test_a_stop_between_any_two_renames(step, tmp_path, monkeypatch):
    """An interrupt is undone at once; after a kill, the next export undoes it."""
    folder, killed = tmp_path / "out", tmp_path / "killed"
    fake_export(folder, "old")
    before, move, count = content(folder), publishing._move, itertools.count()

    def stopping(source, target):
        if next(count) == step:
            shutil.copytree(folder, killed)
            raise KeyboardInterrupt
        move(source, target)

    monkeypatch.setattr(publishing, "_move", stopping)
    with pytest.raises(KeyboardInterrupt):
        fake_export(folder, "new")
    assert content(folder) == before
    with pytest.raises(ZeroDivisionError), publishing.staging(killed, ["model.onnx"]):
        raise ZeroDivisionError
    assert content(killed) == before


def test_two_exports_do_not_share_a_folder(tmp_path):
    with pytest.raises(InputError, match="Another export"), publishing.staging(tmp_path, []):
        fake_export(tmp_path, "second")
