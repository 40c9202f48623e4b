"""Files written by earlier releases. Add to `stored/`; never regenerate what is there."""

import shutil

from keras_bn_export import publishing
from tests.support import ROOT

STORED = ROOT / "tests/stored"


def test_report_of_version_1(tmp_path):
    shutil.copy(STORED / "v1.report.json", tmp_path / "report.json")
    assert publishing.listed_files(tmp_path) == ["report.json", "model.onnx"]
