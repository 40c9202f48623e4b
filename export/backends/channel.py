"""Messages between the two processes. The second can call functions that stay in the first."""

import io
import pickle
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO, Any

import cloudpickle


@dataclass(frozen=True)
class Kept:
    """A function that does not travel. It arrives as a function that calls it where it is."""

    function: Callable[..., Any]


@dataclass(frozen=True)
class Outcome:
    """What a function returned or raised."""

    value: Any = None
    error: Exception | None = None

    @staticmethod
    def of(function: Callable[..., Any], *args: Any) -> "Outcome":
        try:
            return Outcome(function(*args))
        except Exception as error:
            return Outcome(error=error)

    def unwrap(self) -> Any:
        if self.error:
            raise self.error
        return self.value


class Channel:
    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes]) -> None:
        self.incoming, self.outgoing = incoming, outgoing
        self.kept: list[Callable[..., Any]] = []

    def send(self, message: object) -> None:
        """Classes and functions from a script or a notebook travel as their code."""
        # A message that cannot be pickled must leave no part of itself in the pipe.
        buffer = io.BytesIO()
        pickler = cloudpickle.Pickler(buffer)
        pickler.persistent_id = self._keep
        pickler.dump(message)
        self.outgoing.write(buffer.getbuffer())
        self.outgoing.flush()

    def receive(self) -> Any:
        unpickler = pickle.Unpickler(self.incoming)
        unpickler.persistent_load = self._caller  # type: ignore[method-assign]
        return unpickler.load()

    def serve(self) -> Outcome:
        """Run the kept functions as the other side asks, until it sends an outcome of its own."""
        while not isinstance(message := self.receive(), Outcome):
            index, args = message
            self.send(Outcome.of(self.kept[index], *args))
        return message

    def _keep(self, value: object) -> int | None:
        if not isinstance(value, Kept):
            return None
        self.kept.append(value.function)
        return len(self.kept) - 1

    def _caller(self, index: int) -> Callable[..., Any]:
        def call(*args: Any) -> Any:
            self.send((index, args))
            return self.receive().unwrap()

        return call
