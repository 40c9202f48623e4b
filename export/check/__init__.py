"""Hold a file to the original model."""

from .changes import Change, change
from .reference import Reference, default_tolerance
from .verifier import Verifier

__all__ = ["Change", "Reference", "Verifier", "change", "default_tolerance"]
