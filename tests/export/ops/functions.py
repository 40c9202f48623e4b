"""Every function of `keras.ops`, as cases."""

import numpy as np
from keras import ops

from tests.export.ops.differential import FINITE, ORDINARY, Case, cases


def unary(names, **options):
    def case(function):
        return lambda x: function(x)

    return cases({name: case(getattr(ops, name)) for name in names.split()}, **options)


def binary(names, **options):
    def case(function):
        return lambda x, y: function(x, y)

    return cases({name: case(getattr(ops, name)) for name in names.split()}, **options)


def along_axes(names, axes=(-1, 0), **options):
    """The last axis is fixed, and the first is free."""

    def case(function):
        return lambda x: [function(x, axis=axis) for axis in axes]

    return cases({name: case(getattr(ops, name)) for name in names.split()}, **options)


def weights(like, *shape):
    return ops.cast(
        np.random.default_rng(0).integers(0 if like.dtype.is_unsigned else -2, 3, shape), like.dtype
    )


def positive(x):
    return ops.sigmoid(x) * 0.9 + 0.05


def spread(matrix):
    """Symmetric, and far from singular."""
    return ops.matmul(matrix, ops.swapaxes(matrix, 1, 2)) + ops.eye(4, dtype=matrix.dtype) * 4


def pairs(index):
    """Three positions in the first row, often repeated."""
    return ops.stack([ops.zeros_like(index[0, :3]), index[0, :3] // 2], -1)


ELEMENTWISE = [
    *unary(
        """abs absolute angle arccos arccosh arcsin arcsinh arctan arctanh array bitwise_invert
        bitwise_not cbrt ceil celu conj conjugate convert_to_tensor copy cos cosh deg2rad elu erf
        erfc exp exp2 expm1 fabs floor gelu hard_shrink hard_sigmoid hard_silu hard_swish hard_tanh
        imag isneginf isposinf isreal leaky_relu log log10 log1p log2
        log_sigmoid logical_not nan_to_num negative ones_like rad2deg real reciprocal relu relu6
        round rsqrt selu sigmoid sign signbit silu sin sinc sinh soft_shrink softplus softsign
        sparse_plus sparse_sigmoid sqrt square squareplus stop_gradient swish tan tanh tanh_shrink
        trunc zeros_like empty_like"""
    ),
    *binary(
        """add arctan2 bitwise_and bitwise_left_shift bitwise_or bitwise_right_shift bitwise_xor
        copysign divide divide_no_nan equal float_power fmax fmin greater greater_equal heaviside
        hypot isclose left_shift less less_equal logaddexp logaddexp2 logical_and logical_or
        logical_xor maximum minimum multiply not_equal right_shift subtract true_divide"""
    ),
    *cases(
        {
            "cast": lambda x: [ops.cast(x, "bool"), ops.cast(x, "float32"), ops.cast(x, "float64")],
            "cast: between integers": lambda integer: [
                ops.cast(ops.cast(integer, dtype), "int64")
                for dtype in ("bool", "uint8", "int8", "int16", "int32", "float32")
            ],
            "clip": lambda x, y: [ops.clip(x, 1, 3), ops.clip(x, ops.minimum(y, 2), 2)],
            "digitize": lambda x: ops.digitize(x, [-1, 0, 0.5, 3, 2**24 + 2]),
            "floor_divide": lambda x, divisor: [ops.floor_divide(x, d) for d in (divisor, 1, 7)],
            "floor: of a quotient": lambda x: [ops.floor(x / d) for d in (3, 7, 41)],
            "fmod": lambda x, divisor: [ops.fmod(x, divisor), ops.fmod(x, 3)],
            "full_like": lambda x: ops.full_like(x, 3),
            "gelu: exact": lambda x: ops.gelu(x, approximate=False),
            "greater: as a factor": lambda x: [
                x * ops.cast(ops.greater(*pair), x.dtype) for pair in ((1, x), (x, 1))
            ],
            "ldexp": lambda x, index: ops.ldexp(x, index),
            "mod": lambda x, divisor: [ops.mod(x, divisor), ops.mod(x, 3)],
            "power": lambda x, index: [ops.power(x, n) for n in (2, 3, index)],
            "power: real": lambda x, y: ops.power(ops.cast(x, "float32"), ops.cast(y, "float32")),
            "select": lambda x, y, flag: ops.select([flag, ops.greater(x, y)], [x, y], 1),
            "threshold": lambda x: ops.threshold(x, 1, 0),
            "where": lambda x, y, flag: [ops.where(flag, x, y), ops.where(flag[:, :1], x, y[0])],
            "where: a guarded ratio": lambda x, y: ops.where(ops.not_equal(y, 0), x / y, 0),
        }
    ),
    Case(
        "saturate_cast",
        lambda x: [ops.saturate_cast(x, t) for t in ("uint8", "int16")],
        feeds=FINITE,
    ),
    Case("cast: to integers", lambda x: ops.cast(ops.cast(x, "int32"), x.dtype), feeds=ORDINARY),
    Case(
        "log: of a far tail",
        lambda x: [
            ops.log(tail)
            for tail in (ops.sigmoid(x * 9 - 30), ops.erfc(x + 4), ops.softplus(x * 9))
        ],
        feeds=ORDINARY,
        integer_feeds=(),
    ),
    *unary("isfinite isinf isnan", integer_feeds=()),
    Case("where: missing values", lambda x: ops.where(ops.isfinite(x), x, 0), integer_feeds=()),
    Case("round: decimals", lambda x: [ops.round(x, 1), ops.round(x, -1)], integer_feeds=ORDINARY),
    Case("gcd", lambda x, y: ops.gcd(x[0], y[0]), feeds=ORDINARY),
    Case("lcm", lambda x, y: ops.lcm(x[0], y[0]), feeds=ORDINARY),
]

ARRANGING = [
    *unary("fliplr flipud ravel rot90 transpose tril triu diagonal nonzero shape size ndim"),
    *along_axes("flip argmax argmin nanargmax nanargmin all any count_nonzero diff"),
    *along_axes("max min amax amin nanmax nanmin ptp"),
    *along_axes("sort argsort", feeds=FINITE),
    *binary("append allclose"),
    *cases(
        {
            "argpartition": lambda x: ops.argpartition(x, 2),
            "median": lambda x: [ops.median(x, axis=1), ops.median(x, axis=0)],
            "percentile": lambda x: ops.percentile(x, 30, axis=1, method="nearest"),
            "quantile": lambda x: ops.quantile(x, [0.25, 0.5], axis=1),
            "searchsorted": lambda x, y: [
                ops.searchsorted(ops.sort(x[0]), y, side) for side in ("left", "right")
            ],
            "top_k": lambda x: ops.top_k(x, 3),
            "unique": lambda x: ops.unique(x[:, 0], return_inverse=True, return_counts=True),
        },
        feeds=FINITE,
    ),
    *cases(
        {
            "array_split": lambda x: ops.array_split(x, 4, axis=1),
            "bincount": lambda index: [ops.bincount(index), ops.bincount(index[0], minlength=8)],
            "broadcast_to": lambda x: ops.broadcast_to(x[0], (2, 3, 6)),
            "column_stack": lambda x, y: ops.column_stack([x, y[:, 0]]),
            "concatenate": lambda x, y: [ops.concatenate([x, y], axis) for axis in (0, -1)],
            "depth_to_space": lambda matrix: ops.depth_to_space(matrix[:, None], 2),
            "diag": lambda x: [ops.diag(x[0], 1), ops.diag(x)],
            "diagflat": lambda x: ops.diagflat(x[:2], -1),
            "diagonal: offset": lambda matrix: [ops.diagonal(matrix, k, 1, 2) for k in (-1, 2)],
            "dsplit": lambda matrix: ops.dsplit(matrix, 2),
            "dstack": lambda x, y: ops.dstack([x, y]),
            "expand_dims": lambda x: [ops.expand_dims(x, -1), ops.expand_dims(x, (0, 2))],
            "extract_sequences": lambda sound, free: [
                ops.extract_sequences(sound, 8, 3),
                ops.extract_sequences(free, 6, 4),
            ],
            "flip: several axes": lambda image: [ops.flip(image), ops.flip(image, (1, 2, 3))],
            "get_item": lambda image, index: [
                ops.get_item(image, (0, -1)),
                image[:, ::-2, 1:-1:3],
                image[..., None, -1],
                image[None, -1, ..., 2:0:-1, None, :],
                image[:, -3:0],
                image[:, index[0, 0], index[0, 1] :],
            ],
            "hsplit": lambda x: ops.hsplit(x, [1, 4]),
            "hstack": lambda x, y: ops.hstack([x, y]),
            "in_top_k": lambda x, index: ops.in_top_k(index[:, 0], x, 2),
            "meshgrid": lambda x, y: ops.meshgrid(x[0], y[:, 0]),
            "moveaxis": lambda image: ops.moveaxis(image, 1, -1),
            "multi_hot": lambda integer: ops.multi_hot(integer, 4),
            "one_hot": lambda integer: [
                ops.one_hot(integer, 4, axis, dtype)
                for axis, dtype in ((-1, "float32"), (0, "int32"), (1, "bool"))
            ],
            "pad": lambda x, free: [
                ops.pad(x, 1),
                ops.pad(x, ((0, 1), (2, 0)), constant_values=1),
                ops.pad(free, ((0, 0), (2, 3)), "reflect"),
                ops.pad(free, ((1, 0), (2, 3)), "symmetric"),
            ],
            "rearrange": lambda matrix: ops.rearrange(matrix[:1], "b h w -> b (w h)"),
            "repeat": lambda x, index: [ops.repeat(x, 2, 0), ops.repeat(x, index[0], 1)],
            "reshape": lambda free_steps: [
                ops.reshape(ops.reshape(free_steps, (-1, 3)), (ops.shape(free_steps)[0], -1)),
                ops.reshape(free_steps[:, :0], (0, ops.shape(free_steps)[1])),
            ],
            "roll": lambda x: [ops.roll(x, -8, 1), ops.roll(x, 2, 0), ops.roll(x, 1)],
            "scatter_update": lambda x, y, index: [
                ops.scatter_update(x, pairs(index), y[0, :3], reduction)
                for reduction in (None, "max", "min")
            ],
            "slice": lambda x, index: [
                ops.slice(x, (0, 1), (1, 3)),
                ops.slice(x, ops.stack([0, index[0, 0]]), (-1, -1)),
            ],
            "slice_update": lambda x, y: ops.slice_update(x, (0, 2), y[:1, :3]),
            "space_to_depth": lambda image: ops.space_to_depth(image[:, :, :8], 2),
            "split": lambda x: [ops.split(x, 3, 1), ops.split(x, [1, 3], 1)],
            "squeeze": lambda x: ops.squeeze(x[:, :1], -1),
            "stack": lambda x, y: [ops.stack([x, y], axis) for axis in (0, -1)],
            "swapaxes": lambda image: ops.swapaxes(image, 0, 2),
            "take": lambda x, index: [ops.take(x, index[0] - 3, 1), ops.take(x, index)],
            "take_along_axis": lambda x, index: ops.take_along_axis(x, index - 3, 1),
            "tile": lambda x: ops.tile(x, (2, 1, 2)),
            "tril: offset": lambda matrix: [ops.tril(matrix, -1), ops.triu(matrix, 2)],
            "unravel_index": lambda index: ops.unravel_index(index, (2, 3)),
            "unstack": lambda x: ops.unstack(x, axis=1),
            "view": lambda index: ops.view(index, "uint32"),
            "vsplit": lambda x: ops.vsplit(ops.transpose(x), 2),
            "vstack": lambda x, y: ops.vstack([x, y]),
            "where: positions": lambda flag: ops.where(flag),
        }
    ),
]

CREATING = cases(
    {
        "arange": lambda index: [ops.arange(index[0, 0] + 1), ops.arange(9, index[0, 0], -2)],
        "empty": lambda index: ops.empty((index[0, 0], 2)),
        "eye": lambda index: [ops.eye(index[0, 0] + 1), ops.eye(index[0, 0] + 2, 3, k=1)],
        "full": lambda x, index: ops.full((index[0, 0], 2), x[0, 0]),
        "geomspace": lambda x: ops.geomspace(positive(x[0]), 4, 3),
        "identity": lambda index: ops.identity(index[0, 0] + 1),
        "linspace": lambda x, y: ops.linspace(x[0], y[0], 4),
        "logspace": lambda x, y: ops.logspace(x[0], y[0], 3),
        "ones": lambda index: ops.ones((index[0, 0], 2)),
        "tri": lambda index: ops.tri(index[0, 0] + 1, 4, 1),
        "zeros": lambda index: ops.zeros((index[0, 0], 2)),
        "blackman": lambda index: ops.blackman(index[0, 0] + 2),
        "hamming": lambda index: ops.hamming(index[0, 0] + 2),
        "hanning": lambda index: ops.hanning(index[0, 0] + 2),
        "kaiser": lambda x: x * ops.cast(ops.kaiser(6, 2.0), x.dtype),
    },
    feeds=ORDINARY,
)

MIXING = [
    *along_axes(
        """average cumprod cumsum log_softmax logsumexp mean nancumprod nancumsum nanmean nanprod
        nanstd nansum nanvar norm normalize prod std sum trapezoid var""",
        mixes=True,
    ),
    *unary("glu layer_normalization rms_normalization", mixes=True, integer_feeds=()),
    *unary("trace", mixes=True),
    *unary("sparsemax", mixes=True, feeds=FINITE),
    *binary("cdist kron outer", mixes=True),
    # Keras sums these products of integers as floats. Large ones then cancel in an order that is
    # each kernel's own, or overflow when they are cast back.
    *binary("inner vdot", mixes=True, integer_feeds=ORDINARY),
    *cases(
        {
            "dot": lambda x, y: ops.dot(x, y[0]),
            "einsum": lambda matrix: [
                ops.einsum(equation, matrix, matrix)
                for equation in ("bij,bjk->bik", "baA,bAa->bA", "...i,...i->...")
            ],
            "matmul": lambda x, matrix: [
                ops.matmul(x, weights(x, 6, 2)),
                ops.matmul(matrix, matrix),
            ],
            "tensordot": lambda x, y: ops.tensordot(x, y, ((1,), (1,))),
        },
        mixes=True,
        integer_feeds=ORDINARY,
    ),
    *cases(
        {
            "batch_normalization": lambda x: ops.batch_normalization(
                x, weights(x, 6), weights(x, 6) + 3, 1, weights(x, 6), weights(x, 6)
            ),
            "bincount: weights": lambda x, index: ops.bincount(index, x),
            "corrcoef": lambda sound: ops.corrcoef(ops.reshape(sound[0], (4, 16))),
            "correlate": lambda x, y: [ops.correlate(x[0], y[0, :3], m) for m in ("same", "full")],
            "cov": lambda sound: ops.cov(ops.reshape(sound[0], (4, 16))),
            "cross": lambda x, y: ops.cross(x[:, :3], y[:, :3]),
            "matrix_power": lambda matrix: ops.matrix_power(matrix, 3),
            "moments": lambda x: ops.moments(x, [1]),
            "nanmedian": lambda x: ops.nanmedian(x, axis=1),
            "nanpercentile": lambda x: ops.nanpercentile(x, 30, axis=1),
            "nanquantile": lambda x: ops.nanquantile(x, 0.3, axis=1),
            "psnr": lambda x, y: ops.psnr(x, y, 8),
            "scatter": lambda x, index: ops.scatter(pairs(index), x[0, :3], (2, 4)),
            "scatter_update: add": lambda x, y, index: ops.scatter_update(
                x, pairs(index), y[0, :3], "add"
            ),
            "segment_max": lambda x, index: ops.segment_max(x, index[:, 0] - 1, 6),
            "segment_min": lambda x, index: ops.segment_min(x, ops.sort(index[:, 0]), sorted=True),
            "segment_prod": lambda x, index: ops.segment_prod(x, index[:, 0]),
            "segment_sum": lambda x, index: ops.segment_sum(x, index[:, 0] - 1, 5),
            "vander": lambda x: ops.vander(x[0], 3),
        },
        mixes=True,
    ),
    Case("det", lambda matrix: [ops.det(matrix), ops.det(matrix[:, :2, :2])], None, True, FINITE),
    Case("histogram", lambda x: ops.histogram(ops.ravel(x), 4, (-2.0, 2.0)), feeds=FINITE),
]

NETWORKS = [
    Case(
        "dot_product_attention",
        lambda image: ops.dot_product_attention(image, image, image, is_causal=True),
        mixes=True,
        integer_feeds=(),
    ),
    *cases(
        {
            "adaptive_average_pool": lambda image: ops.adaptive_average_pool(image, (3, 4)),
            "average_pool": lambda image: ops.average_pool(image, 3, 2, "same"),
            "binary_crossentropy": lambda x, y: [
                ops.binary_crossentropy(positive(y), x, True),
                ops.binary_crossentropy(positive(y), positive(x)),
            ],
            "categorical_crossentropy": lambda x, y: [
                ops.categorical_crossentropy(positive(y), x, True),
                ops.categorical_crossentropy(positive(y), positive(x)),
            ],
            "conv": lambda image: ops.conv(image, weights(image, 3, 2, 3, 2), 2, "same"),
            "conv_transpose": lambda image: ops.conv_transpose(
                image, weights(image, 3, 2, 2, 3), 2
            ),
            "depthwise_conv": lambda image: ops.depthwise_conv(image, weights(image, 3, 3, 3, 2)),
            "fold": lambda matrix: ops.fold(matrix, (3, 3), 2),
            "separable_conv": lambda image: ops.separable_conv(
                image, weights(image, 3, 3, 3, 2), weights(image, 1, 1, 6, 2)
            ),
            "sparse_categorical_crossentropy": lambda x, index: ops.sparse_categorical_crossentropy(
                index[:, 0], x, True
            ),
            "unfold": lambda image: ops.unfold(ops.expand_dims(image[0], 0), 2, padding=1),
        },
        mixes=True,
    ),
    *cases(
        {
            "adaptive_max_pool": lambda image: ops.adaptive_max_pool(image, (3, 4)),
            "max_pool": lambda image: [ops.max_pool(image, 3, 2, "same"), image + image],
            "softmax": lambda x: [ops.softmax(x, axis) for axis in (-1, 0)],
            "softmax: masked": lambda x, index: ops.softmax(
                ops.where(ops.greater(ops.cumsum(index, 1), 9), -np.inf, x)
            ),
            "ctc_decode": lambda steps, index: ops.ctc_decode(steps, index[:, 0] + 6),
            "fft": lambda x, y, free: [ops.fft((x, y)), ops.fft((free, free))],
            "fft2": lambda steps: ops.fft2((steps, steps * 2)),
            "ifft2": lambda matrix: ops.ifft2((matrix, matrix * 2)),
            "polar": lambda x, index: ops.view_as_real(ops.polar(x, ops.cast(index, x.dtype))),
            "irfft": lambda x, y: [ops.irfft((x, y), n) for n in (None, 7, 16)],
            "istft": lambda matrix: ops.istft((matrix, matrix * 2), 6, 2, 6),
            "rfft": lambda sound: [ops.rfft(sound, n) for n in (None, 25, 100)],
            "stft": lambda sound, free: [ops.stft(sound, 12, 5, 16), ops.stft(free, 6, 2, 6)],
            "view_as_complex": lambda steps: ops.abs(ops.view_as_complex(steps[..., :2])),
            "view_as_real": lambda steps: ops.view_as_real(ops.view_as_complex(steps[..., :2])),
        },
        mixes=True,
        feeds=FINITE,
    ),
]


@ops.custom_gradient
def _doubled(x):
    return x + x, lambda upstream: upstream


CONTROL = cases(
    {
        "cond": lambda x, y, flag: ops.cond(flag[0, 0], lambda: y, lambda: x),
        "custom_gradient": lambda x: _doubled(x),
        "fori_loop": lambda x, index: ops.fori_loop(0, index[0, 0], lambda _, s: s + x, x),
        "map": lambda x: ops.map(lambda row: row + row, x),
        "vectorized_map": lambda x: ops.vectorized_map(lambda row: row + row[0], x),
        "while_loop": lambda x, index: ops.while_loop(
            lambda n, _: n < index[0, 0], lambda n, s: (n + 1, s + x), (0, x)
        ),
    },
    feeds=ORDINARY,
)

METHODS = ["nearest", "bilinear", "bicubic", "lanczos3", "lanczos5", "area"]
CORNERS = np.float32([[0, 0], [0, 7], [8, 0], [8, 7]])


def resizing(method):
    def case(image, free_image):
        return [
            ops.image.resize(images, size, method, antialias)
            for images, size in ((image, (5, 14)), (image, (16, 9)), (free_image, (10, 6)))
            for antialias in (False, True)
        ]

    return Case(f"image.resize: {method}", case, mixes=True, feeds=FINITE, integer_feeds=())


IMAGES = [
    *map(resizing, METHODS),
    # Keras casts these back to integers, so that the last bit counts.
    Case(
        "image.resize: to the bit",
        lambda free_image: [ops.image.resize(free_image, (10, 7), m) for m in METHODS[:2]],
    ),
    *cases(
        {
            "image.crop_images": lambda image: ops.image.crop_images(image, 1, 2, 3, 1),
            "image.elastic_transform": lambda image: ops.image.elastic_transform(image[0], seed=1),
            "image.extract_patches": lambda image: ops.image.extract_patches(image, 3, 2),
            "image.extract_patches_3d": lambda volume: ops.image.extract_patches_3d(volume, 2),
            "image.gaussian_blur": lambda image: ops.image.gaussian_blur(image),
            "image.map_coordinates": lambda x, y: [
                ops.image.map_coordinates(
                    ops.stack([x[0], y[0], x[-1]]), ops.stack([x[0], y[0]]), order, fill
                )
                for order, fill in ((0, "constant"), (1, "wrap"), (1, "reflect"))
            ],
            "image.pad_images": lambda image: ops.image.pad_images(image, 1, 2, 3, 1),
            "image.reconstruct_patches": lambda image: ops.image.reconstruct_patches(
                ops.image.extract_patches(image, (2, 3)), (2, 3)
            ),
            "image.resize: to the aspect ratio": lambda free_image: [
                ops.image.resize(free_image, (7, 7), crop_to_aspect_ratio=True),
                ops.image.resize(free_image, (7, 9), pad_to_aspect_ratio=True),
            ],
            "image.rgb_to_grayscale": lambda image: ops.image.rgb_to_grayscale(image),
            "image.scale_and_translate": lambda image: ops.image.scale_and_translate(
                image[0], (5, 12, 3), np.float32([0.7, 1.3]), np.float32([1, -1]), (0, 1), "cubic"
            ),
            "image.sobel_edges": lambda image: ops.image.sobel_edges(image),
            "image.ssim": lambda image: ops.image.ssim(image, image * image, 9, filter_size=3),
        },
        mixes=True,
        feeds=ORDINARY,
    ),
]

# The op that each is refused for.
REFUSED = [
    Case(name, function, mixes=True, feeds=ORDINARY, refused=op)
    for name, op, function in [
        (
            "ctc_loss",
            "Empty",
            lambda steps, index: ops.ctc_loss(
                index[:, :2] % 2 + 1, steps, index[:, 0] % 2 + 1, index[:, 1] + 6
            ),
        ),
        ("associative_scan", "GatherV2", lambda x: ops.associative_scan(ops.add, x, axis=1)),
        ("grad", "Gradient", lambda x: ops.grad(lambda z: ops.sum(z * z))(x)),
        ("jvp", "Gradient", lambda x, y: ops.jvp(lambda z: z * z, (x,), (y,))),
        ("scan", "TensorList", lambda x: ops.scan(lambda s, row: (s + row, s), x[0], x)),
        (
            "switch",
            "Case",
            lambda x, index: ops.switch(index[0, 0] % 3, [ops.abs, ops.square, ops.copy], x),
        ),
        ("image.hsv_to_rgb", "HSVToRGB", lambda image: ops.image.hsv_to_rgb(positive(image))),
        ("image.rgb_to_hsv", "RGBToHSV", lambda image: ops.image.rgb_to_hsv(ops.abs(image) / 4)),
        (
            "image.affine_transform",
            "ImageProjective",
            lambda image, x: ops.image.affine_transform(image, ops.pad(x, ((0, 0), (0, 2)))),
        ),
        ("cholesky", "Cholesky", lambda matrix: ops.cholesky(spread(matrix))),
        ("cholesky_inverse", "Solve", lambda matrix: ops.cholesky_inverse(spread(matrix))),
        ("eig", "Eig", lambda matrix: ops.real(ops.eig(spread(matrix))[0])),
        ("eigh", "SelfAdjointEig", lambda matrix: ops.eigh(spread(matrix))[0]),
        ("erfinv", "Erfinv", lambda x: ops.erfinv(positive(x))),
        ("gammainc", "Igamma", lambda x, y: ops.gammainc(positive(x), positive(y))),
        ("i0", "BesselI0", lambda x: ops.i0(x)),
        ("inv", "MatrixInverse", lambda matrix: ops.inv(spread(matrix))),
        ("lgamma", "Lgamma", lambda x: ops.lgamma(positive(x))),
        ("logdet", "LogMatrixDeterminant", lambda matrix: ops.logdet(spread(matrix))),
        ("lstsq", "Svd", lambda matrix: ops.lstsq(spread(matrix)[0], matrix[0])),
        ("lu_factor", "Lu", lambda matrix: ops.lu_factor(spread(matrix)[0])[0]),
        ("matrix_rank", "Svd", lambda matrix: ops.matrix_rank(spread(matrix))),
        ("nextafter", "NextAfter", lambda x, y: ops.nextafter(x, y)),
        ("pinv", "Svd", lambda matrix: ops.pinv(spread(matrix))),
        ("qr", "Qr", lambda matrix: ops.qr(spread(matrix))),
        ("slogdet", "LogMatrixDeterminant", lambda matrix: ops.slogdet(spread(matrix))),
        ("solve", "MatrixSolve", lambda matrix: ops.solve(spread(matrix), matrix)),
        ("solve_triangular", "Solve", lambda matrix: ops.solve_triangular(spread(matrix), matrix)),
        ("svd", "Svd", lambda matrix: ops.svd(matrix, compute_uv=False)),
        ("view: as another kind", "Bitcast", lambda x: ops.view(x, "int32")),
        (
            "image.perspective_transform",
            "MatrixSolve",
            lambda image, x: ops.image.perspective_transform(image[0], CORNERS, CORNERS + x[0, :2]),
        ),
    ]
]

INTEGERS_ONLY = {
    *("bitwise_and", "bitwise_invert", "bitwise_left_shift", "bitwise_not", "bitwise_or"),
    *("bitwise_right_shift", "bitwise_xor", "gcd", "lcm", "left_shift", "right_shift"),
}
# These answer in Python, and leave nothing in a graph.
NOT_OPS = {"convert_to_numpy", "dtype", "is_tensor"}
# Keras cannot put these in a TensorFlow graph.
NOT_IN_GRAPHS = {"bartlett", "isin", "vectorize"}
FUNCTIONS = [*ELEMENTWISE, *ARRANGING, *CREATING, *MIXING, *NETWORKS, *CONTROL, *IMAGES, *REFUSED]
