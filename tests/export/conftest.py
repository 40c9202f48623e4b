import pytest
from keras import layers as L

from keras_bn import BatchNorm
from keras_bn_export import cli
from tests.support import chain


@pytest.fixture
def model():
    return chain(
        (4,),
        L.Dense(5, name="hidden"),
        BatchNorm(name="bn"),
        L.ReLU(name="relu"),
        L.Dense(3, name="scores"),
    )


@pytest.fixture
def saved(model, tmp_path):
    model.save(path := tmp_path / "modèle final.keras")
    return path


@pytest.fixture
def command(capfd):
    """Run the CLI in this process; return its status, output and error output."""

    def run(*arguments):
        capfd.readouterr()
        status = cli.main(list(map(str, arguments)))
        return status, *capfd.readouterr()

    return run


@pytest.fixture
def refused(command, tmp_path):
    def run(model, *arguments, says):
        status, out, err = command("export", model, "-o", tmp_path / "out", *arguments)
        message = err[err.index("error:") :]
        assert (status, out) == (2, "")
        assert all(words in message for words in says), message
        assert len(message.splitlines()) <= 3
        assert not (tmp_path / "out").exists()

    return run
