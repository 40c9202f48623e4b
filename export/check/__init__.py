"""Hold a file to the original model."""

from .judge import Judge
from .reference import Reference

__all__ = ["Judge", "Reference"]
