"""Quantise a checked file, and judge the result against the original model.

`sample` keeps rows in a `pool`, and the `gate` judges any file on them by its `measures`. For ONNX,
`calibration` balances `channels`, sets `ranges` and does the `rounding`; `qdq` writes the file; and
the `search` keeps some `layers` in float32.
"""

from .files import verify, write
from .gate import Gate
from .report import Accuracy, Int8Report, Measure

__all__ = ["Accuracy", "Gate", "Int8Report", "Measure", "verify", "write"]
