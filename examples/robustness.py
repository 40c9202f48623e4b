"""Test accuracy of the MLP over learning rates and initial weight scales."""

import matplotlib.pyplot as plt
import numpy as np

from keras_bn_models import mlp
from keras_bn_models.experiment import accuracy, seeded, setup, train

run = setup(__doc__)
steps = 20 if run.quick else 500
rates = (0.01, 1.0) if run.quick else (0.001, 0.01, 0.1, 1.0)
scales = (1,) if run.quick else (0.01, 0.1, 1, 10)
variants = {
    "without BN": {"norm": "none"},
    "BN after ReLU": {"norm": "ours"},
    "BN before ReLU": {"norm": "ours", "before_activation": True},
}
figure, panels = plt.subplots(1, 3, figsize=(12, 3.8), layout="constrained")


def score(seed, **options):
    model = seeded(seed, mlp, run.shape, **options)
    list(train(model, run.data, steps=steps))
    return accuracy(model, *run.data[2:])


for panel, (label, options) in zip(panels, variants.items(), strict=True):
    grid = np.zeros((len(scales), len(rates)))
    for row, column in np.ndindex(grid.shape):
        settings = options | {"weight_scale": scales[row], "learning_rate": rates[column]}
        grid[row, column] = np.mean([score(seed, **settings) for seed in run.seeds])
        panel.text(column, row, f"{grid[row, column]:.2f}", ha="center", va="center")
    print(f"{label}: best {grid.max():.3f}, worst {grid.min():.3f},", end=" ")
    print(f"{(grid > 0.8).sum()} of {grid.size} settings above 0.8")
    image = panel.imshow(grid, vmin=0.1, vmax=1, cmap="RdYlGn", aspect="auto")
    panel.set(title=label, xlabel="learning rate", ylabel="initial weight scale")
    panel.set_xticks(range(len(rates)), rates)
    panel.set_yticks(range(len(scales)), scales)

figure.colorbar(image, label="test accuracy")
figure.suptitle(f"MLP on {run.dataset} after {steps} steps: mean over seeds")
print("Saved", run.save(figure, "robustness"))
