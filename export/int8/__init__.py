"""Quantise a checked file, and judge the result against the original model."""

from .report import Int8Report
from .search import load_data, quantize

__all__ = ["Int8Report", "load_data", "quantize"]
