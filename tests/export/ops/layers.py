"""Every layer of `keras.layers`, as cases."""

import functools

import numpy as np
from keras import layers as L
from keras import ops

from tests.export.ops.differential import FINITE, ORDINARY, Case

CALLS = {
    "x": lambda layer, x: layer(x),
    "x, y": lambda layer, x, y: layer([x, y]),
    "index": lambda layer, index: layer(index),
    "integer": lambda layer, integer: layer(integer),
    "word": lambda layer, word: layer(word),
    "sound": lambda layer, sound: layer(sound),
    "steps": lambda layer, steps: layer(steps),
    "image": lambda layer, image: layer(image),
    "volume": lambda layer, volume: layer(volume),
    "free": lambda layer, free: layer(free),
    "free_steps": lambda layer, free_steps: layer(free_steps),
    "free_image": lambda layer, free_image: layer(free_image),
    "at inference": lambda layer, image: layer(ops.abs(image) * 30, training=False),
    "padded": lambda layer, steps: layer(steps, mask=ops.greater(steps[..., 0], -1)),
    "query, value": lambda layer, steps, free_steps: layer(steps, free_steps),
    "[query, value]": lambda layer, steps, free_steps: layer([steps, free_steps]),
}
BY_RANK = {1: ("steps", "free_steps"), 2: ("image", "free_image"), 3: ("volume",)}
FIRST = {"data_format": "channels_first"}


def on(call, kind, *arguments, mixes=True, feeds=FINITE, refused=None, **options):
    """`call` is a key of `CALLS`, or a function like those. The rest makes the layer."""
    name = f"{kind.__name__}: {call if isinstance(call, str) else ''} {arguments} {options}"
    make = functools.partial(kind, *arguments, **options)
    return Case(name, CALLS.get(call, call), make, mixes, feeds, refused)


def exact(call, kind, *arguments, **options):
    """For layers that treat each value alone, or only move it."""
    return on(call, kind, *arguments, mixes=False, feeds=Case.feeds, **options)


def in_each_rank(name, *arguments, ranks=(1, 2, 3), free=True, make=on, **options):
    return [
        make(call, getattr(L, name.format(rank)), *arguments, **options)
        for rank in ranks
        for call in BY_RANK[rank][: 1 + free]
    ]


def wrapping(call, kind, inner, **options):
    return Case(
        f"{kind.__name__}: {call} {options}",
        CALLS[call],
        lambda: kind(inner(), **options),
        True,
        FINITE,
    )


CORE = [
    exact("x", L.Activation, "mish"),
    exact("x", L.ActivityRegularization, 0.1),
    exact("x", L.ELU, 0.7),
    exact("x", L.Identity),
    exact("x", L.Lambda, ops.square),
    exact("x", L.LeakyReLU, 0.2),
    exact("x", L.PReLU, "ones"),
    exact("x", L.ReLU),
    exact("x", L.ReLU, 2.0, 0.1, 0.5),
    exact("x", L.ReLU, threshold=0.5),
    exact("steps", L.Masking, 1.0),
    exact("index", L.Embedding, 6, 3),
    exact("index", L.ReversibleEmbedding, 6, 3),
    *(exact("x, y", kind) for kind in (L.Add, L.Average, L.Concatenate, L.Maximum)),
    *(exact("x, y", kind) for kind in (L.Minimum, L.Multiply, L.Subtract)),
    on("x, y", L.Dot, 1, normalize=True),
    on("x", L.Dense, 3, feeds=Case.feeds),
    on("free_steps", L.Dense, 3, "relu"),
    on("x", L.TernaryDense, 3),
    on("free_steps", L.EinsumDense, "abc,cde->abde", (None, 2, 3), bias_axes="de"),
    on("image", L.Softmax, (1, 2)),
    on(lambda layer, x, flag: layer(x, mask=flag), L.Softmax),
    on("[query, value]", L.AdditiveAttention),
    on("[query, value]", L.Attention, True),
    on("query, value", L.GroupQueryAttention, 2, 4, 2),
    on("query, value", L.MultiHeadAttention, 2, 3),
    on(
        lambda layer, free_steps: layer(free_steps, free_steps, use_causal_mask=True),
        *(L.MultiHeadAttention, 1, 2),
    ),
    on("image", L.BatchNormalization, feeds=Case.feeds),
    on("free_image", L.GroupNormalization, 3),
    on("free_steps", L.LayerNormalization),
    on("image", L.LayerNormalization, (1, 2)),
    on("free_steps", L.RMSNormalization),
    on("x", L.UnitNormalization),
    wrapping("x", L.SpectralNormalization, lambda: L.Dense(3)),
    wrapping("free_image", L.TimeDistributed, lambda: L.Conv1D(2, 3)),
    wrapping("x", L.Pipeline, lambda: [L.Rescaling(2.0), L.Dense(2)]),
]

WINDOWS = [
    *in_each_rank("Conv{}D", 2, 3, 2, "same"),
    *in_each_rank("Conv{}D", 3, 2, padding="same", dilation_rate=2),
    *in_each_rank("Conv{}DTranspose", 2, 3, 2, "same"),
    *in_each_rank("DepthwiseConv{}D", 3, 2, "same", 2, ranks=(1, 2)),
    *in_each_rank("SeparableConv{}D", 2, 2, padding="same", dilation_rate=3, ranks=(1, 2)),
    *in_each_rank("AveragePooling{}D", 3, 2, "same"),
    *in_each_rank("MaxPooling{}D", 3, 2, "same"),
    *in_each_rank("MaxPooling{}D", 2),
    *in_each_rank("GlobalAveragePooling{}D"),
    *in_each_rank("GlobalMaxPooling{}D"),
    *in_each_rank("AdaptiveAveragePooling{}D", 3, free=False),
    *in_each_rank("AdaptiveMaxPooling{}D", 3, free=False),
    on("free_steps", L.Conv1D, 2, 3, padding="causal", dilation_rate=4),
    on("padded", L.GlobalAveragePooling1D),
    on("image", L.AveragePooling2D, 2, **FIRST),
]

SHAPING = [
    *in_each_rank("Cropping{}D", 1, make=exact),
    *in_each_rank("UpSampling{}D", 2, make=exact),
    *in_each_rank("ZeroPadding{}D", 2, make=exact),
    *(
        on(c, L.UpSampling2D, (3, 2), interpolation=m)
        for c in BY_RANK[2]
        for m in ("bilinear", "bicubic")
    ),
    exact("free_image", L.Flatten),
    exact("image", L.Flatten, **FIRST),
    exact("free_image", L.Permute, (3, 1, 2)),
    exact("x", L.RepeatVector, 2),
    exact("free_image", L.Reshape, (-1, 3)),
    *in_each_rank("SpatialDropout{}D", 0.5, make=exact, free=False),
    *(
        exact("x", kind, 0.5)
        for kind in (L.AlphaDropout, L.Dropout, L.GaussianDropout, L.GaussianNoise)
    ),
]

RECURRENT = [
    *(
        on(call, kind, 2, return_sequences=True, return_state=True, go_backwards=call == "padded")
        for kind in (L.GRU, L.LSTM, L.SimpleRNN)
        for call in ("free_steps", "padded")
    ),
    on("padded", L.LSTM, 2, "gelu", return_sequences=True),
    wrapping("padded", L.Bidirectional, lambda: L.GRU(2, return_sequences=True), merge_mode="ave"),
    *(
        Case(kind.__name__, CALLS["free_steps"], lambda kind=kind: L.RNN(kind(2)), True, FINITE)
        for kind in (L.GRUCell, L.LSTMCell, L.SimpleRNNCell)
    ),
    wrapping("steps", L.RNN, lambda: L.GRUCell(2, reset_after=False), unroll=True),
    Case(
        "StackedRNNCells",
        CALLS["padded"],
        lambda: L.RNN(L.StackedRNNCells([L.LSTMCell(2), L.GRUCell(3)])),
        mixes=True,
        feeds=FINITE,
    ),
    on("image", L.ConvLSTM1D, 2, 3, padding="same"),
    on("volume", L.ConvLSTM2D, 2, 2, return_sequences=True),
    on(lambda layer, volume: layer(volume[..., None]), L.ConvLSTM3D, 1, 2),
]

MODES = ["int", "one_hot", "multi_hot", "count"]
NUMBERS, TEXTS = [1, -7, 2**53 + 1, 3], ["a", "é", "b"]
FEATURES = [
    *(exact("index", L.CategoryEncoding, 6, mode) for mode in MODES[1:]),
    on(lambda layer, index, x: layer(index, count_weights=x), L.CategoryEncoding, 6, "count"),
    exact(
        lambda layer, index: layer(ops.reshape(index, (-1, 2, 3))), L.CategoryEncoding, 6, "count"
    ),
    *(exact("x", L.Discretization, [-1, 0, 0.5], output_mode=mode) for mode in MODES),
    *(
        exact(call, kind, vocabulary=words, output_mode=mode, mask_token=mask, **extra)
        for call, kind, words, masks, extra in [
            ("integer", L.IntegerLookup, NUMBERS, (None, 0), {"num_oov_indices": 3}),
            ("word", L.StringLookup, TEXTS, (None, ""), {}),
        ]
        for mask in masks
        for mode in MODES
    ),
    exact("integer", L.IntegerLookup, vocabulary=NUMBERS, num_oov_indices=5, oov_method="farmhash"),
    exact("integer", L.IntegerLookup, vocabulary=NUMBERS, invert=True, mask_token=0),
    exact("integer", L.StringLookup, vocabulary=TEXTS, invert=True, mask_token=""),
    exact(
        "word", L.StringLookup, vocabulary=TEXTS, output_mode="tf_idf", idf_weights=[1.0, 2, 0.5]
    ),
    exact("word", L.StringLookup, 7, vocabulary=TEXTS, output_mode="count", pad_to_max_tokens=True),
    exact(
        lambda layer, index: layer(index),
        L.IntegerLookup,
        vocabulary=[5, 4, 3, 2, 1, 0],
        num_oov_indices=0,
    ),
    *(exact("integer", L.Hashing, 7, mask_value=0, output_mode=mode) for mode in MODES),
    exact(
        lambda layer, integer: [
            layer(integer * 10**digits + digits) for digits in (0, 2, 3, 6, 7, 15, 16)
        ],
        *(L.Hashing, 1_000_003),
    ),
    *(
        exact(
            lambda layer, integer: layer((integer[:, :1], integer[:, 1:2])),
            L.HashedCrossing,
            11,
            mode,
        )
        for mode in MODES[:2]
    ),
    exact("x", L.Normalization, mean=np.arange(6), variance=np.arange(6) + 0.5),
    exact("x", L.Rescaling, 1 / 255, -1),
    on("sound", L.MelSpectrogram, 16, 4, num_mel_bins=4),
    on("free", L.MelSpectrogram, 6, 2, num_mel_bins=2, power_to_db=False),
    *(on("free_steps", L.STFTSpectrogram, mode, 4, 2, padding="same") for mode in ("log", "stft")),
    exact("word", L.Hashing, 5, refused="cannot hash strings"),
    exact("integer", L.Hashing, 5, salt=3, refused="StringToHashBucketStrong"),
    exact(
        "word", L.StringLookup, vocabulary=TEXTS, num_oov_indices=2, refused="cannot hash strings"
    ),
    exact(
        lambda layer, word: layer(word[:, 0]),
        L.TextVectorization,
        vocabulary=TEXTS,
        output_sequence_length=2,
        refused="Regex",
    ),
]

AUGMENTING = {
    (): """AugMix AutoContrast ContrastLimitedAdaptiveHistogramEqualization CutMix Equalization
        MixUp Mosaic RandAugment RandomColorJitter RandomElasticTransform
        RandomErasing RandomFlip RandomGaussianBlur RandomGrayscale RandomInvert RandomPerspective
        RandomShear Solarization""",
    (0.3,): """RandomBrightness RandomColorDegeneration RandomContrast RandomHue RandomRotation
        RandomSaturation RandomSharpness RandomZoom""",
    (4,): "RandomPosterization",
    (4, 5): "RandomCrop",
    (0.1, 0.2): "RandomTranslation",
}
PICTURES = [
    *(
        on("at inference", getattr(L, name), *arguments, feeds=ORDINARY)
        for arguments, names in AUGMENTING.items()
        for name in names.split()
    ),
    on(
        lambda layer, image, matrix, index: layer(
            {"images": image, "bounding_boxes": {"boxes": matrix, "labels": index[:, :4]}}
        )["bounding_boxes"]["boxes"],
        *(L.MaxNumBoundingBoxes, 6),
        bounding_box_format="xyxy",
    ),
    *(on(call, L.CenterCrop, *size) for call in BY_RANK[2] for size in ((4, 5), (7, 14), (30, 30))),
    on(
        lambda layer, free_image: layer(ops.moveaxis(free_image, 3, 1)), L.CenterCrop, 7, 7, **FIRST
    ),
    *(on(call, L.Resizing, 5, 11) for call in BY_RANK[2]),
    on("free_image", L.Resizing, 7, 7, "lanczos5", True, antialias=True),
]

# These compute nothing themselves, or wrap a model from elsewhere.
NOT_LAYERS = {"InputLayer", "InputSpec", "Layer", "Wrapper"}
WRAPPERS = {"FlaxLayer", "JaxLayer", "TFSMLayer", "TorchModuleWrapper"}
LAYERS = [*CORE, *WINDOWS, *SHAPING, *RECURRENT, *FEATURES, *PICTURES]
