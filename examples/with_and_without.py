"""The MLP with and without BN: loss and test accuracy by step."""

import matplotlib.pyplot as plt
import numpy as np

from keras_bn_models import mlp
from keras_bn_models.experiment import accuracy, band, seeded, setup, spread, train

run = setup(__doc__)
steps, every = (60, 20) if run.quick else (6000, 100)
figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.6), layout="constrained")
x, accuracies = np.arange(every, steps + 1, every), {}

variants = {
    "without BN": {"norm": "none"},
    "BN after ReLU": {"norm": "ours"},
    "BN before ReLU": {"norm": "ours", "before_activation": True},
}

for label, options in variants.items():
    curves = []
    for seed in run.seeds:
        model = seeded(seed, mlp, run.shape, **options)
        progress = train(model, run.data, steps=steps, every=every)
        curves.append([(loss, accuracy(model, *run.data[2:])) for _, loss in progress])
    losses, accuracies[label] = np.moveaxis(curves, -1, 0)
    band(left, x, losses, label)
    band(right, x, accuracies[label], label)
    print(f"{label}: final training loss {spread(losses[:, -1])}")
    print(f"{label}: best test accuracy {spread(accuracies[label].max(1))}")

best = accuracies["without BN"].max(1, keepdims=True)
for label, curves in accuracies.items():
    needed = [str(x[row.argmax()]) if row.any() else "never" for row in curves >= best]
    print(f"{label}: steps to the plain network's best accuracy, by seed: {', '.join(needed)}")

left.set(xlabel="step", ylabel="training loss", yscale="log")
right.set(xlabel="step", ylabel="test accuracy")
right.legend()
figure.suptitle(f"MLP on {run.dataset}: mean and range over seeds")
print("Saved", run.save(figure, "with_and_without"))
