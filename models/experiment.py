"""What the example scripts share: their options, training by steps, and plots over seeds."""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import keras
import numpy as np

from keras_bn import InputError

from .data import DATASETS, Data, load_data


@dataclass(frozen=True)
class Setup:
    data: Data
    dataset: str
    quick: bool
    seeds: range
    out: Path

    @property
    def shape(self) -> Any:
        return self.data.x_train.shape[1:]

    def save(self, figure: Any, name: str) -> Path:
        """Write a Matplotlib figure into the output folder."""
        self.out.mkdir(parents=True, exist_ok=True)
        figure.savefig(path := self.out / f"{name}.png", dpi=90)
        return path


def setup(description: str | None) -> Setup:
    """Read the command line, and load the data that it names."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--dataset", choices=DATASETS, default="digits")
    parser.add_argument("--quick", action="store_true", help="one seed and few steps")
    parser.add_argument("--out", type=Path, default=Path("out"), help="folder for the plot")
    options = parser.parse_args()
    try:
        data = load_data(options.dataset)
    except InputError as error:
        parser.exit(2, f"error: {error}\n")
    return Setup(
        data, options.dataset, options.quick, range(1 if options.quick else 3), options.out
    )


def seeded(seed: int, build: Callable[..., keras.Model], *args: Any, **options: Any) -> keras.Model:
    """A network whose initial weights depend on `seed` alone."""
    keras.utils.set_random_seed(seed)
    return build(*args, **options)


def train(
    model: keras.Model, data: Data, *, steps: int, every: int | None = None, batch_size: int = 64
) -> Iterator[tuple[int, float]]:
    """Train on shuffled batches; every so many steps, yield the step and the mean loss since."""
    import tensorflow as tf

    every = every or steps
    x, y = tf.constant(data.x_train), tf.constant(data.y_train)
    rows = tf.data.Dataset.range(len(x)).shuffle(len(x)).repeat().batch(batch_size)
    batches = iter(rows.map(lambda i: (tf.cast(tf.gather(x, i), "float32"), tf.gather(y, i))))
    model.optimizer.build(model.trainable_variables)

    # `fit` spends more on each call than these networks spend on a hundred steps.
    @tf.function(jit_compile=True)
    def step(x: Any, y: Any) -> Any:
        with tf.GradientTape() as tape:
            loss = model.compute_loss(x, y, model(x, training=True))
        model.optimizer.apply(tape.gradient(loss, model.trainable_variables))
        return loss

    @tf.function
    def run(batches: Any) -> Any:
        total = 0.0
        for _ in tf.range(every):
            total += step(*next(batches))
        return total / every

    for done in range(every, steps + 1, every):
        yield done, float(run(batches))


def accuracy(model: keras.Model, x: np.ndarray, y: np.ndarray) -> float:
    scores = keras.ops.convert_to_numpy(model(x.astype("float32"), training=False))
    return float((scores.argmax(1) == y).mean())


def band(axes: Any, x: Any, runs: Any, label: str, **style: Any) -> None:
    """Plot the mean over seeds, and shade from the lowest seed to the highest."""
    (line,) = axes.plot(x, np.mean(runs, 0), label=label, **style)
    axes.fill_between(x, np.min(runs, 0), np.max(runs, 0), color=line.get_color(), alpha=0.2, lw=0)


def spread(values: Any, digits: int = 3) -> str:
    """The mean over seeds, and their range."""
    return (
        f"{np.mean(values):.{digits}f} ({np.min(values):.{digits}f} to {np.max(values):.{digits}f})"
    )
