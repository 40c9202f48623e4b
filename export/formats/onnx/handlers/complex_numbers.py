"""Complex numbers, which ONNX lacks, as pairs of real tensors.

A complex value is a "Complex" node over its two parts, and whatever reads it takes the parts from
there. The node stays in use, and the model is refused, only if some other op reads it.
"""

from onnx import TensorProto

from ..refusals import NO_COMPLEX
from .functions import atan2
from .tensors import Builder, Call, Tensor, Unsupported, op

# Ops that treat both parts alike, and so are converted once for each.
LINEAR = frozenset(
    {
        *("AddV2", "ConcatV2", "ExpandDims", "GatherV2", "Identity", "Mean", "Neg", "Pack", "Pad"),
        *("Reshape", "ReverseV2", "Roll", "Slice", "Squeeze", "StridedSlice", "Sub", "Sum"),
        *("Tile", "Transpose"),
    }
)


def parts(z: Tensor) -> tuple[Tensor, Tensor]:
    """The real and the imaginary part."""
    if z.value is not None:
        real, imaginary = z.value.real, z.value.imag
        return z.constant(real, real.dtype), z.constant(imaginary, real.dtype)
    if pair := z.inputs_of("Complex"):
        return pair[0], pair[1]
    raise Unsupported(NO_COMPLEX)


def joined(real: Tensor, imaginary: Tensor) -> Tensor:
    code = TensorProto.COMPLEX128 if real.dtype == "float64" else TensorProto.COMPLEX64
    node = real.graph.make_node(
        "Complex", [real.name, imaginary.name], dtypes=[code], infer_shape_dtype=False
    )
    return Tensor(real.graph, node.output[0])


def _complex(_: Call, real: Tensor, imaginary: Tensor) -> Tensor:
    return joined(
        op("Expand", real, op("Shape", imaginary)), op("Expand", imaginary, op("Shape", real))
    )


def _cast(call: Call, x: Tensor) -> Tensor:
    dtype = call.output().dtype
    if dtype.kind != "c":
        return parts(x)[0].cast(dtype)
    half = f"float{4 * dtype.itemsize}"
    real, imaginary = parts(x) if x.dtype.kind == "c" else (x, x.constant(0))
    return _complex(call, real.cast(half), imaginary.cast(half))


def _magnitude(_: Call, z: Tensor) -> Tensor:
    """The squares are summed in float64, where they neither overflow nor vanish."""
    real, imaginary = parts(z)
    a, b = real.cast("float64"), imaginary.cast("float64")
    return op("Sqrt", a * a + b * b).cast(real.dtype)


def _product(call: Call, z: Tensor, w: Tensor) -> Tensor:
    (a, b), (c, d) = parts(z), parts(w)
    if call.kind == "Mul":
        return joined(a * c - b * d, a * d + b * c)
    norm = c * c + d * d
    return joined((a * c + b * d) / norm, (b * c - a * d) / norm)


def _exp(_: Call, z: Tensor) -> Tensor:
    real, angle = parts(z)
    length = op("Exp", real)
    return joined(length * op("Cos", angle), length * op("Sin", angle))


def _conjugate(_: Call, z: Tensor) -> Tensor:
    real, imaginary = parts(z)
    return joined(real, -imaginary)


BUILDERS: dict[str, Builder] = {
    "Angle": lambda _, z: atan2(*reversed(parts(z))),
    "Cast": _cast,
    "Complex": _complex,
    "ComplexAbs": _magnitude,
    "Conj": _conjugate,
    "Exp": _exp,
    "Imag": lambda _, z: parts(z)[1],
    "Mul": _product,
    "Real": lambda _, z: parts(z)[0],
    "RealDiv": _product,
    "Shape": lambda call, z: op("Shape", parts(z)[0]).cast(call.output().dtype),
}
