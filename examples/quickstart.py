"""Train with BatchNorm on real digits, export, and classify test digits with onnxruntime."""

import os

import numpy as np
import onnxruntime

from keras_bn_export import quietly

# TensorFlow logs some lines as it loads, and more unless it is told not to.
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
with quietly():
    import keras

    from keras_bn import BatchNorm
    from keras_bn_export import export
    from keras_bn_models import load_data

keras.utils.set_random_seed(0)
x_train, y_train, x_test, y_test = load_data("digits")

model = keras.Sequential()
model.add(keras.Input((28, 28, 1), name="image"))
model.add(keras.layers.Rescaling(1 / 255))
for filters in (16, 32):
    model.add(keras.layers.Conv2D(filters, 3, use_bias=False))
    model.add(BatchNorm())
    model.add(keras.layers.ReLU())
    model.add(keras.layers.MaxPooling2D())
model.add(keras.layers.Flatten())
model.add(keras.layers.Dense(10, activation="softmax", name="digit"))
model.compile("adam", "sparse_categorical_crossentropy", metrics=["accuracy"])
model.fit(x_train, y_train, batch_size=64, epochs=4, verbose=2)

print(export(model, "out/digits", data=x_test))
model.save("out/model.keras")
np.save("out/x.npy", x_test)

session = onnxruntime.InferenceSession("out/digits/model.onnx")
(scores,) = session.run(None, {"image": x_test.astype("float32")})
print(f"onnxruntime reads {scores[:10].argmax(1)}, the labels are {y_test[:10]}")
print(f"Test accuracy: {(scores.argmax(1) == y_test).mean():.3f}")
