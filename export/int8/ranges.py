"""The range that each activation's 256 levels cover."""

import numpy as np

_BINS = 4096
# Each end is tried at these shares of the furthest value.
_SHARES = np.geomspace(1, 1 / 16, 49)
# Rounding errors cancel in the next layer's sums. Clipping errors all point one way and hit the
# strongest features, so they count this many times.
_CLIPPING_WEIGHT = 2.0
# A dead tensor would get a step of zero.
_LEAST_WIDTH = 1e-6


class Histogram:
    """The values of one tensor: `widen` on every batch first, then `count` on every batch."""

    def __init__(self) -> None:
        self.low, self.high = 0.0, 0.0
        self.counts = np.zeros(_BINS + 1)

    @property
    def bin_width(self) -> float:
        return max(self.high - self.low, _LEAST_WIDTH) / _BINS

    def widen(self, values: np.ndarray) -> None:
        self.low = min(self.low, float(values.min(initial=0)))
        self.high = max(self.high, float(values.max(initial=0)))

    def count(self, values: np.ndarray) -> None:
        bins = (values.ravel() - self.low) / self.bin_width + 0.5
        self.counts += np.bincount(bins.astype("uint16"), minlength=_BINS + 1)[: _BINS + 1]

    def best_range(self) -> tuple[float, float]:
        """The ends, around zero, that give the least squared error."""
        low, high = self.low, max(self.high, self.low + _LEAST_WIDTH)
        highs, lows = high * _SHARES, low * _SHARES
        for _ in range(2):
            high = min(highs, key=lambda end: self._error(low, end))
            low = min(lows, key=lambda end: self._error(end, high))
        return float(low), float(high)

    def _error(self, low: float, high: float) -> float:
        values = self.low + self.bin_width * np.arange(_BINS + 1)
        step = (high - low) / 255
        inside = values.clip(low, high)
        errors = np.square(inside - np.rint(inside / step) * step)
        errors += _CLIPPING_WEIGHT * np.square(values - inside)
        return float(errors @ self.counts)
