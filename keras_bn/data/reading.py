"""`Data`: the one way from whatever the user has to rows that fit a model."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import keras
import numpy as np
from keras import tree

from ..errors import InputError
from . import catalog, streams
from . import labels as labelling
from .arrays import open_arrays, split
from .fitting import Shape, Signature
from .numpy_files import open_numpy_file
from .rows import Rows, by_shape, draw, spread
from .sources import Indexed, Nest, PixelRange, Stream
from .tensors import ArrayLike, take, with_arrays

_KINDS = "x.npy, x.npz[:KEY], t.csv, a folder of images, or tfds:NAME[:VERSION][:SPLIT]"
_PART_BYTES = 2**20
# A stream may be sorted by class, or endless. A sample looks at this many rows for each that it
# keeps, and goes on through a stream of known length until it has seen these bytes.
_ROWS_SEEN_FOR_ONE, _BYTES_SEEN = 100, 2**28


class Data:
    """A model's data. It can be read many times, and reads only the rows asked for.

    Args:
        model: The built model that the rows have to fit.
        data: Whatever `fit` takes, or the path of a file or a folder of images.
        labels: The name of a column or key, or arrays with one row for each row of `data`.
        pixel_range: What 0 and 255 become in a folder of images; (0, 255) by default.
        shapes: One shape for each input, to fix sizes that the model leaves free.

    Attributes:
        count: The number of rows, or None for a stream.
        first: The first two rows, or the first batch where the model fixes its size.
        fixed_batch: The batch size, if the model fixes it.
        is_folder: Whether the data is a folder of images.
        notes: Why the labels were left out, if they were.

    Raises:
        InputError: If the data cannot be read, or does not fit the model.
    """

    def __init__(
        self,
        model: keras.Model,
        data: Nest,
        *,
        labels: Nest = None,
        pixel_range: PixelRange | None = None,
        shapes: Sequence[Shape] = (),
    ) -> None:
        self.model, self.signature = model, Signature.of(model).narrowed(shapes)
        self.is_folder = isinstance(data, str | os.PathLike) and Path(data).is_dir()
        self.pixel_range = _checked_range(pixel_range, self.is_folder)
        self._label = labels if isinstance(labels, str) else None
        self._source = self._open(data)
        self.count = self._source.count if isinstance(self._source, Indexed) else None
        if self.count == 0:
            raise InputError("The data is empty.")
        self.notes: tuple[str, ...] = ()
        self._labels = self._all_labels(None if self._label else labels)
        self._structure: Nest = None
        self.fixed_batch = (self.signature.inputs[0].shape or (None,))[0]
        self.first = self._first(self.fixed_batch or 2)

    def pack(self, arrays: list[np.ndarray]) -> Nest:
        """The arrays of some rows, nested as the model takes them."""
        return tree.pack_sequence_as(self._structure, arrays)

    def sample(self, rows: int) -> list[Rows]:
        """Up to `rows` rows from all over the data, the same each time: one part for each shape.

        Where the model fixes its batch size, there are enough for one batch.
        """
        batch = self.fixed_batch or 1
        rows = max(rows, batch)
        if isinstance(self._source, Indexed):
            found = by_shape(self.stream(rows))
        else:
            found = draw(self._search(self._source, rows), rows)
        if max(map(len, found), default=0) < batch:
            raise InputError(
                f"The data has fewer than {batch} row(s). Pass at least one whole batch."
            )
        return found

    def stream(self, limit: int | None = None, batch_size: int | None = None) -> Iterator[Rows]:
        """All rows, a part at a time, or `limit` rows: from all over, but a stream's first.

        A stream keeps its own batches, whatever `batch_size` is.
        """
        if isinstance(self._source, Indexed):
            size = batch_size or self.rows_in(_PART_BYTES)
            yield from self._rows(self._source, spread(self._source.count, limit), size)
            return
        for part in self._batches(self._source, whole=limit is None):
            yield part[:limit]
            if limit is not None and (limit := limit - len(part)) <= 0:
                return

    def rows_in(self, size: int) -> int:
        """How many rows fit in `size` bytes: at least one batch, and only whole fixed ones."""
        rows = size * len(self.first) // max(self.first.nbytes, 1)
        batch = self.fixed_batch or 1
        return max(rows // batch, 1) * batch

    def batch_count(self, batch_size: int) -> int | None:
        """How many parts a whole `stream` has, if that is known."""
        if isinstance(self._source, Stream):
            return self._source.batches
        return math.ceil(self._source.count / batch_size)

    def _open(self, data: Nest) -> Indexed | Stream:
        if isinstance(data, str | os.PathLike):
            return self._open_path(os.fspath(data))
        if isinstance(data, list | tuple | dict) or hasattr(data, "shape"):
            return open_arrays(with_arrays(data), self.signature, self._label)
        if isinstance(data, Iterable | keras.utils.PyDataset):
            return streams.open_stream(data)
        raise InputError(
            "The data must be arrays, a DataFrame, a dataset, a generator or a path. "
            f"Received: {type(data).__name__}"
        )

    def _open_path(self, source: str) -> Indexed | Stream:
        if source.startswith(catalog.PREFIX):
            return catalog.open_tfds(source, self.signature, self._label)
        # These two readers load large libraries.
        if self.is_folder:
            from .images import open_images

            if self._label:
                raise InputError("Images are labelled by their class folders. Leave out --labels.")
            return open_images(Path(source), self.signature, self.pixel_range or (0, 255))
        if Path(source).is_file() and source.lower().endswith((".csv", ".tsv")):
            from .csv_files import open_csv

            return open_csv(Path(source), self.signature, self._label)
        if Path(source).is_file():
            return open_numpy_file(Path(source), "", self.signature, self._label)
        name, _, key = source.rpartition(":")
        if Path(name).is_file():
            return open_numpy_file(Path(name), key, self.signature, self._label)
        raise InputError(f"{source} is not a file or folder. Data is {_KINDS}.")

    def _all_labels(self, given: Nest) -> list[ArrayLike]:
        if isinstance(self._source, Stream):
            if given is not None:
                raise InputError("A dataset or generator brings its own labels. Leave out labels=.")
            return []
        labels = self._source.labels if given is None else given
        try:
            return labelling.of_all_rows(labels, self.model, self._source.count)
        except labelling.ClassCountError as error:
            # The inputs are still good, and most uses need nothing else.
            self.notes = (str(error),)
            return []

    def _first(self, rows: int) -> Rows:
        if isinstance(self._source, Indexed):
            parts = self._rows(self._source, range(min(rows, self._source.count)), rows)
        else:
            parts = self._batches(self._source, whole=False)
        for part in parts:
            return part[:rows]
        raise InputError("The data is empty.")

    def _rows(self, source: Indexed, chosen: range | np.ndarray, size: int) -> Iterator[Rows]:
        for start in range(0, len(chosen), size):
            rows = np.asarray(chosen[start : start + size])
            yield Rows(self._fit(source.read(rows)), [take(each, rows) for each in self._labels])

    def _batches(self, source: Stream, *, whole: bool) -> Iterator[Rows]:
        return filter(len, map(self._batch, source.read(whole)))

    def _batch(self, batch: Nest) -> Rows:
        if isinstance(batch, list | tuple) and not 1 <= len(batch) <= 3:
            raise InputError(
                f"A batch has {len(batch)} parts. It must be (inputs,), (inputs, labels) or "
                "(inputs, labels, weights), as for `fit`."
            )
        given, labels, _ = keras.utils.unpack_x_y_sample_weight(batch)
        inputs, named = split(with_arrays(given), self.signature, self._label)
        arrays = self._fit(inputs)
        labels = named if self._label else labels
        return Rows(arrays, labelling.of_batch(labels, self.model, len(arrays[0])))

    def _fit(self, inputs: Nest) -> list[np.ndarray]:
        if self._structure is None:
            self._structure = tree.map_structure(lambda _: 0, inputs)
        return self.signature.fit(inputs)

    def _search(self, source: Stream, rows: int) -> Iterator[Rows]:
        """The parts of a stream that a sample of `rows` rows is drawn from."""
        seen = size = 0
        for part in self._batches(source, whole=False):
            yield part
            seen, size = seen + len(part), size + max(part.nbytes, streams.SMALLEST_BATCH)
            if seen >= _ROWS_SEEN_FOR_ONE * rows and (source.batches is None or size > _BYTES_SEEN):
                return


def _checked_range(pixel_range: PixelRange | None, is_folder: bool) -> PixelRange | None:
    if pixel_range is None:
        return None
    if not is_folder:
        raise InputError("--pixel-range (pixel_range=) applies only to a folder of images.")
    if np.shape(pixel_range) != (2,) or not -math.inf < pixel_range[0] < pixel_range[1] < math.inf:
        raise InputError(
            f"The pixel range must be a low and a high number, as in 0 1. Received: {pixel_range}"
        )
    return float(pixel_range[0]), float(pixel_range[1])
