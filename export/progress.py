"""How long jobs say what they are doing."""

from collections.abc import Callable

Progress = Callable[[str], None]


def silent(_: str) -> None:
    """The default: say nothing."""
