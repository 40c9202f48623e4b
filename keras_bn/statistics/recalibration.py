"""`recalibrate`: give a model's BNs the statistics of a whole data set."""

import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import keras

from ..data import Data, Nest, PixelRange
from ..errors import InputError
from ..graph import batch_norms, require_built
from .learning import learning_batch_norms
from .population import Method, Running, assign, measure
from .scale import require_pixel_range


def recalibrate(
    model: keras.Model,
    data: Nest,
    *,
    labels: Nest = None,
    pixel_range: PixelRange | None = None,
    batch_size: int = 256,
    exact: bool = True,
    verbose: int = 1,
) -> None:
    """Set each BN to the mean and unbiased variance of its input at inference over `data`.

    This is Algorithm 2 of Ioffe and Szegedy (2015). A BN that runs at inference during training,
    frozen or called with `training=False`, is left alone. Nothing changes if this fails.

    Args:
        model: A built model. It is changed in place.
        data: The model's inputs: whatever `fit` takes, or the path of a file or an image folder.
        labels: The name of a column or key of `data` that is no input.
        pixel_range: What 0 and 255 become in a folder of images; (0, 255) by default.
        batch_size: The rows in a batch, unless `data` has its own batches. It does not affect an
            exact result.
        exact: If false, take one pass instead of one for each BN depth. Shuffle the data then.
        verbose: 0 hides the progress bars.

    Raises:
        InputError: If the data cannot be read, does not fit the model or makes a BN's input NaN.
    """
    require_built(model)
    check_batch_size(batch_size)
    opened = Data(model, data, labels=labels, pixel_range=pixel_range)
    layers = to_recalibrate(opened)
    store(layers, measure_all(opened, layers, batch_size=batch_size, exact=exact, verbose=verbose))


def check_batch_size(batch_size: int) -> None:
    if not isinstance(batch_size, int) or batch_size < 1:
        raise InputError(f"`batch_size` must be a positive integer. Received: {batch_size!r}")


def to_recalibrate(data: Data) -> dict[str, keras.Layer]:
    """The BNs that `data` may change, by path."""
    layers = learning_batch_norms(data, by_fit=data.model.compiled)
    if not layers and batch_norms(data.model):
        warnings.warn(
            f"There is nothing to recalibrate: each BN of {data.model.name!r} uses its stored "
            "statistics in training too. It is frozen, or does not get `training=True`.",
            stacklevel=3,
        )
    if layers:
        require_pixel_range(data)
    return layers


def measure_all(
    data: Data, layers: dict[str, keras.Layer], *, batch_size: int, exact: bool, verbose: int
) -> dict[str, Running]:
    """The statistics over every row of `data`, with a progress bar for each pass."""

    def watch(items: Iterable[Any], number: int) -> Iterator[Any]:
        batches = data.batch_count(batch_size)
        bar = keras.utils.Progbar(batches, verbose=verbose, unit_name=f"batch, pass {number}")
        done = 0
        for done, item in enumerate(items, 1):
            yield item
            bar.update(done, finalize=False)
        bar.update(done, finalize=done > 0)

    method: Method = "exact" if exact else "estimate"
    return measure(
        data, layers, lambda: data.stream(batch_size=batch_size), method=method, watch=watch
    )


def store(layers: dict[str, keras.Layer], found: dict[str, Running]) -> None:
    for path, running in found.items():
        assign(layers[path], running)
