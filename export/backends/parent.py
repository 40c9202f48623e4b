"""Start the second process, and answer it until it is done."""

import functools
import inspect
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import keras

from .channel import Channel, Kept
from .copies import Copy
from .data import lent

P = ParamSpec("P")
R = TypeVar("R")


def on_any_backend(function: Callable[P, R]) -> Callable[P, R]:
    """For a function that needs TensorFlow, and takes `model`, `data`, `labels` and `progress`."""

    @functools.wraps(function)
    def wrapper(*args: P.args, **kwargs: P.kwargs) -> R:
        if keras.config.backend() == "tensorflow":
            return function(*args, **kwargs)
        arguments = inspect.signature(function).bind(*args, **kwargs).arguments
        with tempfile.TemporaryDirectory() as folder:
            if not isinstance(arguments["model"], str | os.PathLike):
                arguments["model"] = Copy.of(arguments["model"], Path(folder, "model.keras"))
            arguments |= {
                key: lent(arguments[key]) for key in arguments.keys() & {"data", "labels"}
            }
            if "progress" in arguments:
                arguments["progress"] = Kept(arguments["progress"])
            result: R = _run(wrapper, arguments, Path(folder, "log"))
            return result

    return wrapper


def _run(function: Callable[..., Any], arguments: dict[str, Any], log: Path) -> Any:
    settings = {"KERAS_BACKEND": "tensorflow", "PYTHONPATH": os.pathsep.join(sys.path)}
    with (
        log.open("wb") as errors,
        subprocess.Popen(
            [sys.executable, "-m", f"{__package__}.child"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=errors,
            env=os.environ | settings,
        ) as child,
    ):
        assert child.stdout and child.stdin
        channel = Channel(child.stdout, child.stdin)
        try:
            channel.send((function, arguments, dict(keras.saving.get_custom_objects())))
            outcome = channel.serve()
        except (EOFError, BrokenPipeError):
            raise RuntimeError(
                f"The TensorFlow process ended with status {child.wait()}:\n"
                + log.read_text(errors="replace")[-2000:]
            ) from None
        finally:
            child.terminate()
    return outcome.unwrap()
