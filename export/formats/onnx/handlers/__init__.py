"""Conversions for the TensorFlow ops that tf2onnx lacks or gets wrong, one kind of op a file."""

from .table import handlers

__all__ = ["handlers"]
