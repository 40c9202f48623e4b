"""Keep the libraries' log lines off the terminal."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import TextIO


@contextlib.contextmanager
def quietly() -> Iterator[TextIO]:
    """Discard what is written to standard error inside this block. Exceptions still show.

    TensorFlow's C++ code logs before it reads any setting, so the descriptor itself is moved.

    Yields:
        The real standard error, for messages of your own.
    """
    sys.stderr.flush()
    with (
        os.fdopen(os.dup(2), "w", errors="backslashreplace") as real,
        Path(os.devnull).open("w") as sink,
    ):
        os.dup2(sink.fileno(), 2)
        try:
            with contextlib.redirect_stderr(sink):
                yield real
        finally:
            os.dup2(real.fileno(), 2)
