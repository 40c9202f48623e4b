"""The picture of `keras-bn inspect --plot`."""

from pathlib import Path

from keras_bn import InputError
from keras_bn.text import printable

from ..errors import gist
from .drift import Drift


def drift_plot(drifts: dict[str, Drift], path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise InputError(
            "--plot needs Matplotlib. In the checkout, run: pip install '.[plot]'"
        ) from error
    figure = Figure(figsize=(9, 1.6 + 0.22 * len(drifts)), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True)
    positions = range(len(drifts))
    left.barh(positions, [d.mean_shift for d in drifts.values()])
    left.set_yticks(positions, [printable(name)[-50:] for name in drifts], parse_math=False)
    left.set_xlabel("error of the stored mean, in std (0 is right)")
    left.set_xlim(0, max(1.0, left.get_xlim()[1]))
    left.invert_yaxis()
    right.barh(positions, [d.std_ratio - 1 for d in drifts.values()], left=1)
    right.axvline(1, color="black", linewidth=0.8)
    right.set(xscale="log", xlabel="the data's std over the stored std (1 is right)")
    right.set_xlim(min(0.1, right.get_xlim()[0]), max(10, right.get_xlim()[1]))
    figure.suptitle("Stored BN statistics against the data's")
    try:
        figure.savefig(path)
    except (OSError, ValueError) as error:
        raise InputError(
            f"Cannot write {path}: {gist(error)}. Name a .png, .svg or .pdf file."
        ) from error
