"""Prepare tensorflow-datasets' Fashion-MNIST from Debian's dataset-fashion-mnist, offline.

python -m tests.fashion DIR prepares all of it; then set TFDS_DATA_DIR=DIR.
"""

import contextlib
import hashlib
import os
import sys
from pathlib import Path
from unittest import mock

DEBIAN = Path("/usr/share/datasets/fashion-mnist")


@contextlib.contextmanager
def offline():
    """Keep tensorflow-datasets from asking Google Cloud for anything, and fail its downloads."""
    core = "tensorflow_datasets.core"
    with (
        mock.patch.dict(os.environ, NO_GCE_CHECK="true"),
        mock.patch(f"{core}.utils.gcs_utils._is_gcs_disabled", True),
        mock.patch(
            f"{core}.download.downloader._Downloader.download", side_effect=OSError("offline")
        ),
    ):
        yield


def prepare(folder, train=60_000, test=10_000):
    with offline():
        import tensorflow_datasets as tfds
        from tensorflow_datasets.image_classification import mnist

        builder = tfds.builder("fashion_mnist", data_dir=folder, try_gcs=False)
        # Debian compressed the files again, so their sizes and checksums are its own.
        for info in builder.url_infos.values():
            content = (DEBIAN / info.filename).read_bytes()
            info.size, info.checksum = (
                tfds.core.utils.Size(len(content)),
                hashlib.sha256(content).hexdigest(),
            )
        config = tfds.download.DownloadConfig(manual_dir=DEBIAN, try_download_gcs=False)
        with mock.patch.multiple(mnist, _TRAIN_EXAMPLES=train, _TEST_EXAMPLES=test):
            builder.download_and_prepare(download_config=config)


if __name__ == "__main__":
    prepare(sys.argv[1])
