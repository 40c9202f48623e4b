"""Gradient descent on two badly scaled features, before and after normalising them.

A linear model tells class 0 from class 1 by an image's mean brightness and its centre pixel.
"""

import matplotlib.pyplot as plt
import numpy as np

from keras_bn import BatchNorm
from keras_bn_models.experiment import setup, spread

run = setup(__doc__)
chosen = run.data.y_train < 2
images = run.data.x_train[chosen]
centre = images[:, images.shape[1] // 2, images.shape[2] // 2, 0]
raw = np.stack([images.mean((1, 2, 3)) / 255, centre / 100], 1).astype("float32")
target = run.data.y_train[chosen] - run.data.y_train[chosen].mean()
normalised = np.asarray(BatchNorm(epsilon=1e-9)(raw, training=True))
figure, panels = plt.subplots(1, 2, figsize=(10, 4.2), layout="constrained")

for panel, label, x in zip(panels, ("raw", "normalised"), (raw, normalised), strict=True):
    # The squared error is a bowl: its excess over the minimum is (w - best) H (w - best).
    hessian, best = x.T @ x / len(x), np.linalg.lstsq(x, target)[0]
    low, high = np.linalg.eigvalsh(hessian)
    rate = 1.8 / (low + high)  # nine tenths of the fastest rate that converges
    paths = []
    for seed in run.seeds:
        angle = np.random.default_rng(seed).uniform(0, 2 * np.pi)
        path = [best + np.array([np.cos(angle), np.sin(angle)])]
        while np.linalg.norm(path[-1] - best) > 0.01:
            path.append(path[-1] - rate * hessian @ (path[-1] - best))
        paths.append(np.array(path))
        panel.plot(*paths[-1].T, ".-", ms=3, lw=0.8, label=f"{len(path) - 1} steps")
    steps = spread([len(path) - 1 for path in paths], 0)
    print(f"{label}: condition number {high / low:.0f}, steps to cover 99% of the way {steps}")

    offsets = np.stack(np.meshgrid(*[np.linspace(-1.3, 1.3, 200)] * 2), -1)
    excess = np.einsum("...i,ij,...j", offsets, hessian, offsets)
    panel.contour(*np.moveaxis(best + offsets, -1, 0), excess**0.5, 12, colors="0.7", zorder=0)
    panel.plot(*best, "k*", ms=10, label="minimum")
    panel.set(title=f"{label} features", xlabel="weight of the mean", ylabel="weight of the centre")
    panel.legend()

figure.suptitle(f"Contours of the squared error on {run.dataset}, and descent from random starts")
print("Saved", run.save(figure, "loss_surface"))
