"""What a format writes from, and what its files look like once reloaded."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import keras

from ..model import Arrays, Inputs, Port

Runner = Callable[[Arrays], list[Any]]


@dataclass(frozen=True)
class Subject:
    """A model and its ends. `trusted` says that we wrote the file, so its code may run."""

    model: keras.Model
    inputs: Inputs
    outputs: tuple[Port, ...]
    trusted: bool = False


@dataclass(frozen=True)
class Written:
    """How a file differs from its model: the dtypes it computes in float32, and other `notes`."""

    lowered: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def account(self, name: str) -> list[str]:
        lowered = [f"{name} computes in float32 where the model uses {d}." for d in self.lowered]
        return [*lowered, *self.notes]


class Artifact(Protocol):
    # The shape of each input: the model's own, unless the format has to fix an axis.
    shapes: tuple[tuple[int | None, ...], ...]

    def runners(self) -> Iterator[tuple[str, Runner]]:
        """Each way in which users run the file, with a description."""

    def inner_tensors(self, arrays: Arrays) -> Iterator[Any]:
        """The tensors that the file computes on the way, the likely logits first."""


def ordered(names: list[str], ports: tuple[Port, ...]) -> list[str]:
    """The file's names in the model's order: by name if they all match, else as they stand."""
    options = [port.name for port in ports], [port.key for port in ports]
    return next((wanted for wanted in options if sorted(wanted) == sorted(names)), names)


def natural(name: str) -> str:
    """Puts output_10 after output_9."""
    stem = name.rstrip("0123456789")
    return stem + name[len(stem) :].zfill(9)
