"""Each private name of another library that the architecture page lists is still there."""

import pkgutil
import re

import keras
import pytest

from tests.support import ROOT

PAGE = (ROOT / "docs/architecture.md").read_text()
TABLE = PAGE[PAGE.index("## Private names") : PAGE.index("## Working on it")]
NAMES = [
    name
    for cell in re.findall(r"^\| (`.*?) \|", TABLE, re.M)
    for name in re.findall("`(.*?)`", cell)
]


@pytest.mark.parametrize("name", NAMES)
def test_it_has_not_moved(name):
    owner, _, attribute = name.partition(".")
    if owner in ("layer", "model", "tensor"):
        x, layer = keras.Input((2, 3)), keras.layers.Masking()
        tensor = layer(x)
        model = keras.Model(x, tensor)
        model.compile("sgd", "mse")
        assert hasattr({"layer": layer, "model": model, "tensor": tensor}[owner], attribute), name
    else:
        pytest.importorskip(owner)
        assert pkgutil.resolve_name(name) is not None


def test_the_page_lists_every_private_module_that_is_imported():
    private = r"(?:keras\.src|tf_keras\.src|tensorflow\.(?:python|core|compiler)|onnxruntime\.capi)"
    sources = [*(ROOT / "keras_bn").rglob("*.py"), *(ROOT / "export").rglob("*.py")]
    text = "\n".join(path.read_text() for path in sources)
    modules = set(re.findall(rf"^\s*(?:from|import) ({private}[\w.]*)", text, re.M))
    assert len(modules) > 5
    assert not [module for module in modules if not any(n.startswith(module) for n in NAMES)]
