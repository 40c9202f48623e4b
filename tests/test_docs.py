"""The code in the README and the docs prints what they show, and their links lead somewhere."""

import re
import shlex

import pytest

from keras_bn.folding.reasons import Reason
from keras_bn_export import cli
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
WITH_CODE = [page for page in PAGES if "```python" in page.read_text()]


def outline(text):
    """The lines without their figures and spacing, which differ between machines."""
    numbers = re.sub(r"-?\d[\d.,]*(e[-+]\d+)?|\b[kM]B\b", "#", text)
    return ["".join(line.split()) for line in numbers.splitlines() if line.strip()]


@pytest.mark.parametrize("page", WITH_CODE, ids=lambda page: page.name)
def test_code_runs(page, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    scope = {}
    for language, code in re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S):
        if language == "python":
            exec(compile(code, str(page), "exec"), scope)
        elif language == "text":
            printed = capfd.readouterr().out
            assert "".join(outline(code)) in "".join(outline(printed)), printed
        for line in re.findall(r"^keras-bn (.*)", code, re.M):
            assert cli.main(shlex.split(line, comments=True)) == 0, line


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for name, anchor in re.findall(r"\]\((?!http)([^#)]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / name if name else page
        assert target.exists(), name
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [
                re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings
            ]


def test_every_reason_is_documented():
    text = (ROOT / "docs/folding.md").read_text()
    assert all(f"`{reason}`" in text for reason in Reason)
