"""Run a custom `call` once without data, and record the layers and operations that it calls."""

from .tracer import Unreadable
from .watching import trace

__all__ = ["Unreadable", "trace"]
