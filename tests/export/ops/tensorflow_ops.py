"""TensorFlow's own functions that custom layers often use, and that `keras.ops` does not reach."""

import tensorflow as tf

from tests.export.ops.differential import FINITE, ORDINARY, Case, cases

OLD = tf.compat.v1
OLD_RESIZING = (
    OLD.image.resize_bilinear,
    OLD.image.resize_bicubic,
    OLD.image.resize_nearest_neighbor,
)
PATCHES = [
    ((2, 3), (2, 3), (1, 1), "VALID"),
    ((3, 2), (2, 1), (1, 2), "SAME"),
    ((1, 1), (3, 4), (1, 1), "SAME"),
]


def patches(images):
    return [
        tf.image.extract_patches(images, *([1, *pair, 1] for pair in pairs), padding)
        for *pairs, padding in PATCHES
    ]


def parts(z):
    return tf.math.real(z), tf.math.imag(z)


TENSORFLOW = [
    *cases(
        {
            "add_n": lambda x, y: tf.add_n([x, y, x]),
            "boolean_mask": lambda x, flag: tf.boolean_mask(x, flag[:, 0]),
            "band_part": lambda matrix: [
                tf.linalg.band_part(matrix, *k) for k in ((1, -1), (0, 0))
            ],
            "ClipByValue": lambda x, y: tf.raw_ops.ClipByValue(
                t=x, clip_value_min=tf.cast(y > 0, y.dtype), clip_value_max=tf.ones_like(y) * 2
            ),
            "cumprod": lambda x: tf.math.cumprod(x, -1, exclusive=True, reverse=True),
            "divide_no_nan": lambda x, y: tf.math.divide_no_nan(x, y),
            "extract_patches": lambda image, free_image: patches(image) + patches(free_image),
            "gather": lambda matrix, index: [
                tf.gather(matrix, index % 4, axis=2, batch_dims=1),
                tf.gather_nd(matrix, tf.reshape(index % 4, (-1, 3, 2)), batch_dims=1),
            ],
            "multiply_no_nan": lambda x, y: tf.math.multiply_no_nan(x, y),
            "one_hot": lambda integer: tf.one_hot(integer, 3, 2.0, -1.0),
            "pow": lambda x, index: [x**2, x**5, tf.pow(x, tf.cast(index, x.dtype))],
            "relu": lambda x: tf.nn.relu(x),
            "sequence_mask": lambda index: tf.sequence_mask(index[:, 0], 6),
            "slice": lambda free, index: tf.slice(free, [0, index[0, 0] // 2 + 2], [-1, -1]),
            "split": lambda free: tf.split(free, [1, -1, 2], 1),
            "strings": lambda word, integer: [
                tf.equal(word, ["a", "b", "", "é", "a", "?"]),
                tf.where(tf.not_equal(word, ""), word, "none"),
                tf.strings.as_string(integer),
            ],
            "truncatediv": lambda x, divisor: [
                tf.truncatediv(x, divisor),
                tf.truncatemod(x, divisor),
            ],
            "where": lambda x, y, flag: OLD.where(flag[:, 0], x, y),
            "xlogy": lambda x, y: [tf.math.xlogy(x, y), tf.math.xdivy(x, y)],
        }
    ),
    *cases(
        {
            "complex arithmetic": lambda x, y: [
                parts(tf.math.conj(z := tf.complex(x, y)) * z[:, ::-1] / (z + 9j)),
                parts(tf.exp(tf.reshape(z, (-1, 2)))),
                tf.math.angle(z),
            ],
            "dct": lambda sound: tf.signal.mfccs_from_log_mel_spectrograms(sound),
            "fft3d": lambda volume: parts(tf.signal.ifft3d(tf.complex(volume, volume))),
            "l2_normalize": lambda x: tf.math.l2_normalize(x, 1),
            "lrn": lambda image: tf.nn.local_response_normalization(image, 1),
            "resize": lambda free_image: [
                tf.image.resize(free_image, (6, 9), method, antialias=True)
                for method in ("gaussian", "mitchellcubic")
            ],
            "resize: as in TensorFlow 1": lambda image: [
                resize(image, size, align_corners=corners)
                for resize in OLD_RESIZING
                for size in ((16, 18), (5, 1))
                for corners in (False, True)
            ],
            "resize_with_crop_or_pad": lambda free_image: tf.image.resize_with_crop_or_pad(
                free_image, 8, 8
            ),
            "rfft2d": lambda steps: [
                parts(spectrum := tf.signal.rfft2d(steps, (10, 4))),
                tf.signal.irfft2d(spectrum, (9, 5)),
            ],
            "searchsorted": lambda free, x: tf.searchsorted(tf.sort(free), x, "right"),
            "standardization": lambda free_image: tf.image.per_image_standardization(free_image),
            "stft": lambda free: tf.abs(tf.signal.stft(free, 5, 2, pad_end=True)),
        },
        mixes=True,
        feeds=FINITE,
    ),
    *cases(
        {
            "crop_and_resize": lambda image, x: tf.image.crop_and_resize(
                image, tf.sigmoid(tf.cast(x[:, :4], "float32")), tf.range(tf.shape(x)[0]), (3, 2)
            ),
            "non_max_suppression": lambda sound: tf.image.non_max_suppression(
                tf.reshape(sound[0], (16, 4)), tf.range(16.0), 5, 0.3
            ),
            "scan": lambda x: tf.scan(tf.add, x, x[0]),
        },
        mixes=True,
        feeds=ORDINARY,
    ),
    Case("scan: in reverse", lambda x: tf.scan(tf.add, x, x[0], reverse=True), refused="reverse"),
]
