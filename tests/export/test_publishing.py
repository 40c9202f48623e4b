import errno
import hashlib
import itertools
import json
import shutil
from pathlib import Path

import keras
import pytest

from keras_bn import InputError
from keras_bn_export import CheckFailed, export, publishing, verify
from keras_bn_export.formats import saved_model


def content(folder):
    return {
        p.relative_to(folder).as_posix(): p.is_file() and p.read_bytes() for p in folder.rglob("*")
    }


def listing(hashes, version="0"):
    files = [
        {"name": Path(path).parts[0], "bytes": 0, "error": 0, "tolerance": 0, "sha256": {path: h}}
        for path, h in hashes.items()
    ]
    return json.dumps({"versions": {"keras-bn": version}, "files": files})


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()


def fake_export(folder, text, names=("model.onnx", "saved_model/saved_model.pb")):
    with publishing.staging(folder, [Path(name).parts[0] for name in names]) as stage:
        for name in names:
            (stage.path / name).parent.mkdir(exist_ok=True)
            (stage.path / name).write_text(text)
        (stage.path / "report.json").write_text(listing(dict.fromkeys(names, digest(text)), text))
        return stage.account()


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
    report = export(model, tmp_path, formats=["onnx"])
    assert report.notes == ("Removed the earlier export's saved_model, folded.keras.",)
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


@pytest.mark.parametrize("name", ["precious", "saved_model/../precious", "{}/precious"])
def test_a_report_cannot_point_outside_its_files(name, tmp_path):
    (tmp_path / "saved_model").mkdir()
    (tmp_path / "precious").write_text("mine")
    (tmp_path / "report.json").write_text(listing({name.format(tmp_path): digest("mine")}))
    fake_export(tmp_path, "new")
    assert (tmp_path / "precious").read_text() == "mine"


def change_a_file(folder):
    (folder / "saved_model/saved_model.pb").write_text("fine-tuned")


def link_the_folder(folder):
    (folder / "saved_model").rename(folder.parent / "release")
    (folder / "saved_model").symlink_to(folder.parent / "release")


def link_a_file(folder):
    (folder / "saved_model/saved_model.pb").rename(folder.parent / "kept.pb")
    (folder / "saved_model/saved_model.pb").symlink_to(folder.parent / "kept.pb")


@pytest.mark.parametrize("take_over", [change_a_file, link_the_folder, link_a_file])
def test_what_the_user_has_changed_is_neither_replaced_nor_removed(take_over, tmp_path):
    fake_export(folder := tmp_path / "out", "old")
    take_over(folder)
    before = content(tmp_path)
    with pytest.raises(InputError, match="saved_model has been changed or linked"):
        fake_export(folder, "new")
    assert content(tmp_path) == before
    (note,) = fake_export(folder, "new", ["model.onnx"])
    assert note.startswith("Left saved_model alone")
    after = content(tmp_path)
    assert {name for name in before if before[name] != after[name]} == {
        "out/model.onnx",
        "out/report.json",
    }
    with pytest.raises(InputError, match="not part of an earlier"):
        fake_export(folder, "newer")


def test_a_file_changed_while_the_export_runs_is_kept(tmp_path):
    fake_export(tmp_path, "old")
    with pytest.raises(InputError, match="changed"), publishing.staging(tmp_path, ["model.onnx"]):
        (tmp_path / "model.onnx").write_text("mine")
    assert (tmp_path / "model.onnx").read_text() == "mine"


@pytest.mark.parametrize("url", ["gs://bucket/out", Path("s3://bucket"), "https://host/out"])
def test_a_url_is_no_folder(url, model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="is a URL"):
        export(model, url)
    assert not content(tmp_path)


def test_verify_checks_every_listed_file_and_its_hash(model, tmp_path, rng):
    x = rng.normal(size=(200, 4))
    export(model, tmp_path, data=x, int8=True, int8_tolerance=0.5)
    names = ["model.onnx", "saved_model", "model.int8.onnx"]
    assert [file.name for file in verify(model, tmp_path).files] == names
    assert verify(model, tmp_path, data=x).int8.tolerance == 0.5
    for name in ("model.int8.onnx", "saved_model/fingerprint.pb"):
        whole = (tmp_path / name).read_bytes()
        (tmp_path / name).write_bytes(whole + b" ")
        with pytest.raises(CheckFailed, match=f"{name} has changed"):
            verify(model, tmp_path)
        (tmp_path / name).unlink()
        with pytest.raises(CheckFailed, match=f"{name} is missing"):
            verify(model, tmp_path)
        (tmp_path / name).write_bytes(whole)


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
