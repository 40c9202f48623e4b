"""`Recalibrate`: `recalibrate` as a callback of `fit`."""

import contextlib
from typing import Literal

import keras
import numpy as np

from ..data import Data, Nest, PixelRange, Rows
from ..errors import InputError
from .population import measure
from .recalibration import check_batch_size, measure_all, store, to_recalibrate
from .saving import before_saving

Logs = dict[str, float] | None

# The sample that stands for the data between epochs.
_SAMPLE_ROWS, _SAMPLE_BYTES = 8192, 2**28


class Recalibrate(keras.callbacks.Callback):
    """Runs `recalibrate` when training ends, and keeps the statistics fresh until then.

    Validation and saved checkpoints see fresh statistics wherever this stands in the list of
    callbacks.

    Args:
        data, labels, pixel_range, batch_size, exact, verbose: As for `recalibrate`.
        every_epoch: What to do before each validation, checkpoint and end of an epoch. "estimate"
            takes one pass over a sample of `data`, True recalibrates as at the end, and False
            does nothing.

    Raises:
        InputError: From `fit`, before it trains, if `recalibrate` would refuse the data.
    """

    def __init__(
        self,
        data: Nest,
        *,
        labels: Nest = None,
        pixel_range: PixelRange | None = None,
        batch_size: int = 256,
        exact: bool = True,
        every_epoch: bool | Literal["estimate"] = "estimate",
        verbose: int = 1,
    ) -> None:
        super().__init__()
        check_batch_size(batch_size)
        if every_epoch not in ("estimate", True, False):
            raise InputError(
                f"`every_epoch` must be 'estimate', True or False. Received: {every_epoch!r}"
            )
        self.batch_size, self.exact = batch_size, exact
        self.every_epoch, self.verbose = every_epoch, verbose
        self.data, self.labels, self.pixel_range = data, labels, pixel_range
        self._opened: Data | None = None
        self._layers: dict[str, keras.Layer] | None = None
        self._sample: list[Rows] = []
        self._stale = False
        self._hooks = contextlib.ExitStack()

    def on_train_begin(self, logs: Logs = None) -> None:
        self._layers = None
        # Even an unbuilt model need not train to learn that the data is missing or endless.
        next(self._open().stream())
        if self.model.built:
            self._prepare()

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        # A checkpoint callback may come before this one, so the model's own saving is the cue.
        self._hooks.close()
        if self.every_epoch:
            self._hooks.enter_context(before_saving(self.model, self._refresh))

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        # A subclassed model may be built only by its first step.
        if self._layers is None and self.model.built:
            self._prepare()
        self._stale = bool(self.every_epoch)

    def on_test_begin(self, logs: Logs = None) -> None:
        self._refresh()

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        self._hooks.close()
        self._refresh()

    def on_train_end(self, logs: Logs = None) -> None:
        self._hooks.close()
        self._recalibrate()

    def _open(self) -> Data:
        # Once for each model: a generator gives its batches only once.
        if self._opened is None or self._opened.model is not self.model:
            self._opened = Data(
                self.model, self.data, labels=self.labels, pixel_range=self.pixel_range
            )
        return self._opened

    def _prepare(self) -> dict[str, keras.Layer]:
        """Find the BNs, and run all the data through once, so that bad data fails now."""
        if self._layers is None:
            data = self._open()
            self._layers = to_recalibrate(data)
            measure_all(data, self._layers, batch_size=self.batch_size, exact=False, verbose=0)
            if self._layers and self.every_epoch == "estimate":
                self._sample = _shuffled_sample(data, self.batch_size)
        return self._layers

    def _refresh(self) -> None:
        if not self._stale:
            return
        self._stale = False
        if self.every_epoch == "estimate":
            layers = self._prepare()
            store(layers, measure(self._open(), layers, lambda: self._sample, method="estimate"))
        else:
            self._recalibrate()

    def _recalibrate(self) -> None:
        layers, data = self._prepare(), self._open()
        found = measure_all(
            data, layers, batch_size=self.batch_size, exact=self.exact, verbose=self.verbose
        )
        store(layers, found)


def _shuffled_sample(data: Data, batch_size: int) -> list[Rows]:
    """Batches of random rows: one pass is close only if each batch is like the whole."""
    rng = np.random.default_rng(0)
    parts = data.sample(min(_SAMPLE_ROWS, data.rows_in(_SAMPLE_BYTES)))
    # A stream's own batches are the size that is known to fit in memory.
    size = len(next(data.stream(batch_size=batch_size)))
    return [batch for part in parts for batch in part[rng.permutation(len(part))].cut(size)]
