"""Figure 1 of Ioffe and Szegedy (2015): test accuracy, and the input of one sigmoid."""

import keras
import matplotlib.pyplot as plt
import numpy as np

from keras_bn_models import paper_network
from keras_bn_models.experiment import accuracy, band, seeded, setup, spread, train

run = setup(__doc__)
steps, every = (100, 20) if run.quick else (50_000, 500)
figure, (left, *panels) = plt.subplots(1, 3, figsize=(12, 3.6), layout="constrained")
panels[1].sharey(panels[0])
x, images = np.arange(every, steps + 1, every), run.data.x_test[:2000].astype("float32")

for panel, label, norm in zip(panels, ("without BN", "with BN"), ("none", "ours"), strict=True):
    accuracies, percentiles = [], []
    for seed in run.seeds:
        model = seeded(seed, paper_network, run.shape, norm=norm)
        last_hidden = keras.Model(model.input, model.get_layer("sigmoid_3").input)
        accuracies.append([])
        percentiles.append([])
        for _ in train(model, run.data, steps=steps, every=every, batch_size=60):
            accuracies[-1].append(accuracy(model, *run.data[2:]))
            percentiles[-1].append(np.percentile(last_hidden(images), (15, 50, 85), axis=0))
    accuracies, percentiles = np.array(accuracies), np.array(percentiles)
    medians = percentiles[:, :, 1]  # (seed, step, unit)
    print(f"{label}: test accuracy at step {x[0]}: {spread(accuracies[:, 0])}")
    print(f"{label}: test accuracy, last ten checks: {spread(accuracies[:, -10:].mean(1))}")
    print(f"{label}: range of a unit's median input: {spread(np.ptp(medians, axis=1).mean(1), 2)}")
    band(left, x, accuracies, label)
    panel.plot(x, percentiles[0, :, :, 0], label=["15th", "50th", "85th"])
    panel.set(
        title=f"{label}: first seed, first unit", xlabel="step", ylabel="input of the sigmoid"
    )

left.set(xlabel="step", ylabel="test accuracy", title="mean and range over seeds")
left.legend()
panels[1].legend(title="percentile")
figure.suptitle(f"Three layers of 100 sigmoids on binarised {run.dataset}")
print("Saved", run.save(figure, "paper_figure"))
