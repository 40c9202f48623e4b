"""Export folders written by earlier releases. Add to `stored/`; never regenerate what is there."""

import json
import shutil

import keras
import pytest

from keras_bn_export import export, publishing, verify
from tests.support import ROOT

STORED = ROOT / "tests/stored"
# Measured anew by each export, or free to improve.
MEASURED = {"bytes", "error", "sha256", "versions", "checked_shapes", "notes", "int8"}


@pytest.fixture
def source():
    return keras.saving.load_model(STORED / "v1.source.keras")


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(STORED / "v1.export", tmp_path / "out")


def assert_holds(new, old, exact=True):
    """Each field of the old report is in the new one, with its type and, if `exact`, its value."""
    if isinstance(old, dict):
        for key in old:
            assert key in new
            if key != "sha256":
                assert_holds(new[key], old[key], exact and key not in MEASURED)
    elif isinstance(old, list) and exact:
        for pair in zip(new, old, strict=True):
            assert_holds(*pair)
    else:
        assert new == old if exact else type(new) is type(old)


def test_a_folder_of_version_1_verifies(source, folder):
    stored, report = json.loads((folder / "report.json").read_text()), verify(source, folder)
    assert [(f.name, f.bytes, f.sha256) for f in report.files] == [
        (f["name"], f["bytes"], f["sha256"]) for f in stored["files"]
    ]


def test_a_folder_of_version_1_is_replaced_by_a_report_with_the_same_fields(source, folder, rng):
    old = json.loads((folder / "report.json").read_text())
    formats, x = ["onnx", "saved_model", "keras"], rng.normal(size=(128, 2))
    export(source, folder, data=x, formats=formats, int8=True, int8_tolerance=0.2)
    assert_holds(json.loads((folder / "report.json").read_text()), old)


def test_a_report_of_version_1_is_read_whole(tmp_path):
    shutil.copy(STORED / "v1.report.json", tmp_path / "report.json")
    (listed,) = json.loads((STORED / "v1.report.json").read_text())["files"]
    assert vars(publishing.read_report(tmp_path).files["model.onnx"]) == listed
