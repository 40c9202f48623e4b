"""`recalibrate` and its callback."""

from collections.abc import Iterable, Iterator
from typing import Any

import keras

from ..graph import batch_norms, require_built
from . import population
from .batches import Batches


def recalibrate(
    model: keras.Model, data: Any, *, batch_size: int = 256, exact: bool = True, verbose: int = 1
) -> None:
    """Set each BN to the mean and unbiased variance of its input at inference over `data`.

    This is Algorithm 2 of Ioffe and Szegedy (2015). Frozen BNs are left alone, and nothing
    changes if it fails. `batch_size` applies to arrays, and does not affect an exact result.
    With `exact=False` it takes one pass instead of one for each BN depth; shuffle the data then.
    """
    require_built(model)
    batches = Batches(model, data, batch_size)
    layers = {path: bn for path, bn in batch_norms(model).items() if bn.trainable}

    def watch(items: Iterable[Any], number: int) -> Iterator[Any]:
        bar = keras.utils.Progbar(batches.count, verbose=verbose, unit_name=f"batch, pass {number}")
        done = 0
        for done, item in enumerate(items, 1):
            yield item
            bar.update(done, finalize=False)
        bar.update(done, finalize=done > 0)

    if layers:
        found = population.measure(model, layers, batches, exact=exact, watch=watch)
        for path, running in found.items():
            population.assign(layers[path], running)


class Recalibrate(keras.callbacks.Callback):
    """Runs `recalibrate` when training ends.

    With `every_epoch=True` it also runs before each validation, so that validation metrics and
    checkpoints see population statistics. List it after an `EarlyStopping` that restores weights.
    """

    def __init__(
        self,
        data: Any,
        *,
        batch_size: int = 256,
        exact: bool = True,
        every_epoch: bool = False,
        verbose: int = 1,
    ) -> None:
        super().__init__()
        self.data, self.batch_size, self.exact = data, batch_size, exact
        self.every_epoch, self.verbose = every_epoch, verbose
        self.stale = False

    def _run(self) -> None:
        recalibrate(
            self.model,
            self.data,
            batch_size=self.batch_size,
            exact=self.exact,
            verbose=self.verbose,
        )
        self.stale = False

    def on_train_begin(self, logs: Any = None) -> None:
        # Bad data should fail now, not after the training.
        Batches(self.model, self.data, self.batch_size)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.stale = self.every_epoch

    def on_test_begin(self, logs: Any = None) -> None:
        if self.stale:
            self._run()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.stale:
            self._run()

    def on_train_end(self, logs: Any = None) -> None:
        self._run()
