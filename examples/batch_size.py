"""Moving averages against recalibrated statistics: by batch size, then on shifted test data."""

import matplotlib.pyplot as plt
import numpy as np

from keras_bn import recalibrate
from keras_bn_models import mlp
from keras_bn_models.experiment import accuracy, band, seeded, setup, spread, train

run = setup(__doc__)
x_train, _, x_test, y_test = run.data
sizes = (2, 64) if run.quick else (2, 4, 8, 16, 32, 64)
samples = 512 if run.quick else 32_000
contrasts = (1.0, 0.4) if run.quick else (1.0, 0.8, 0.6, 0.4, 0.2)
by_size = np.zeros((2, len(run.seeds), len(sizes)))
by_shift = np.zeros((2, len(run.seeds), len(contrasts)))

for seed in run.seeds:
    for column, size in enumerate(sizes):
        # The same samples at every size, with a learning rate in proportion to the batch.
        options = {"before_activation": True, "learning_rate": 0.02 * size / 64}
        model = seeded(seed, mlp, run.shape, **options)
        list(train(model, run.data, steps=samples // size, batch_size=size))
        by_size[0, seed, column] = accuracy(model, x_test, y_test)
        recalibrate(model, x_train, batch_size=2048, verbose=0)
        by_size[1, seed, column] = accuracy(model, x_test, y_test)

    # Fade the images to grey. Recalibrate on one half, without labels, and score the other.
    trained, half = model.get_weights(), len(x_test) // 2
    for column, contrast in enumerate(contrasts):
        faded = contrast * x_test + (1 - contrast) * 128
        model.set_weights(trained)
        by_shift[0, seed, column] = accuracy(model, faded[half:], y_test[half:])
        recalibrate(model, faded[:half], verbose=0)
        by_shift[1, seed, column] = accuracy(model, faded[half:], y_test[half:])

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
for panel, name, values, results, stored in (
    (left, "batch size", sizes, by_size, "moving averages"),
    (right, "contrast", contrasts, by_shift, "statistics of the training data"),
):
    band(panel, values, results[0], stored, marker="o")
    band(panel, values, results[1], "recalibrated", marker="o")
    panel.set(xlabel=name, ylabel="test accuracy")
    panel.legend()
    for value, before, after in zip(values, results[0].T, results[1].T, strict=True):
        print(f"{name} {value}: {spread(before)}, recalibrated {spread(after)}")
left.set_xscale("log", base=2)
left.set_xticks(sizes, sizes)
right.invert_xaxis()
figure.suptitle(f"MLP on {run.dataset}: mean and range over seeds")
print("Saved", run.save(figure, "batch_size"))
