"""timm's pretrained ResNets as Keras models, and crops of photographs to show them."""

import keras
import numpy as np
from keras import layers as L

# name: (blocks a stage, the kernel sizes in a block)
RESNETS = {"resnet18": ((2, 2, 2, 2), (3, 3)), "resnet50": ((3, 4, 6, 3), (1, 3, 1))}
# The mean and the spread of each colour, which the inputs are normalised by.
IMAGENET = np.float32([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]) * 255


def resnet(name):
    """`timm/NAME.a1_in1k`. It takes normalised 224 x 224 images, and ends in logits."""
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file

    stored = load_file(hf_hub_download(f"timm/{name}.a1_in1k", "model.safetensors"))

    def applied(layer, weights, x):
        y = layer(x)
        layer.set_weights(weights)
        return y

    def convolve(x, conv, bn, stride):
        kernel = stored[f"{conv}.weight"].transpose(2, 3, 1, 0)
        size, filters = kernel.shape[0], kernel.shape[-1]
        # With a stride, Keras's "same" pads on one side only, and PyTorch on both.
        if stride > 1 and size > 1:
            x = L.ZeroPadding2D(size // 2)(x)
        padding = "same" if stride == 1 else "valid"
        x = applied(
            L.Conv2D(filters, size, stride, padding, use_bias=False, name=conv), [kernel], x
        )
        state = [stored[f"{bn}.{key}"] for key in ("weight", "bias", "running_mean", "running_var")]
        return applied(L.BatchNormalization(epsilon=1e-5, name=bn), state, x)

    def block(x, path, sizes, stride):
        shortcut = x
        if f"{path}.downsample.0.weight" in stored:
            shortcut = convolve(x, f"{path}.downsample.0", f"{path}.downsample.1", stride)
        for index in range(len(sizes)):
            step = stride if index == sizes.index(3) else 1
            x = L.ReLU()(x) if index else x
            x = convolve(x, f"{path}.conv{index + 1}", f"{path}.bn{index + 1}", step)
        return L.ReLU()(L.Add()([x, shortcut]))

    counts, sizes = RESNETS[name]
    image = keras.Input((224, 224, 3))
    x = L.MaxPooling2D(3, 2)(L.ZeroPadding2D(1)(L.ReLU()(convolve(image, "conv1", "bn1", 2))))
    for stage, count in enumerate(counts):
        for index in range(count):
            x = block(x, f"layer{stage + 1}.{index}", sizes, 2 if stage and not index else 1)
    x = L.GlobalAveragePooling2D()(x)
    logits = applied(L.Dense(1000, name="fc"), [stored["fc.weight"].T, stored["fc.bias"]], x)
    model = keras.Model(image, logits, name=name)
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def photographs():
    from skimage import data
    from sklearn.datasets import load_sample_images

    found = [data.astronaut(), data.chelsea(), data.coffee(), data.rocket()]
    return [*found, data.stereo_motorcycle()[0], *load_sample_images().images]


def crops(count, size, seed):
    """Random squares of 30 to 100% of a photograph's short side, half of them mirrored; 0-255."""
    from PIL import Image

    rng, sources, found = np.random.default_rng(seed), photographs(), []
    for index in range(count):
        photo = sources[index % len(sources)]
        side = round(min(photo.shape[:2]) * rng.uniform(0.3, 1))
        top, left = (rng.integers(length - side + 1) for length in photo.shape[:2])
        square = photo[top : top + side, left : left + side][:, :: rng.choice([1, -1])]
        found.append(Image.fromarray(square).resize(size[::-1], Image.Resampling.BILINEAR))
    return np.array(found, "float32")
