"""What quantising did to a model."""

from dataclasses import dataclass, field

from keras_bn.text import printable


@dataclass(frozen=True)
class Measure:
    """One thing that the gate measured on an output. It passes if `error <= limit`.

    Attributes:
        output: The output's name.
        name: What was measured, such as "overlap lost by class 3".
        error: The figure found, as a share.
        limit: The largest that passes.
    """

    output: str
    name: str
    error: float
    limit: float

    def share(self) -> float:
        """How much of its limit the error takes."""
        return self.error / max(self.limit, 1e-30)

    def __str__(self) -> str:
        return printable(f"{self.error:.2%} {self.name} of {self.output} (limit {self.limit:.2%})")


@dataclass(frozen=True)
class Accuracy:
    """How well an output fits the labels, before and after quantising.

    Attributes:
        output: The output's name.
        name: "accuracy" for classes, and "RMS error" for values.
        original: That figure for the original model.
        int8: That figure for the int8 file.
        recall: For each class, its recall in the original and in the int8 file.
    """

    output: str
    name: str
    original: float
    int8: float
    recall: dict[str, tuple[float, float]]

    def __str__(self) -> str:
        form = ".2%" if self.name == "accuracy" else ".4g"
        text = f"{self.name} of {self.output}: {self.original:{form}} -> {self.int8:{form}}"
        if self.recall:
            name, (before, after) = max(self.recall.items(), key=lambda c: c[1][0] - c[1][1])
            text += f"; recall fares worst in class {name}: {before:.1%} -> {after:.1%}"
        return printable(text)


@dataclass(frozen=True)
class Int8Report:
    """What the gate found for one int8 file.

    Attributes:
        agreement: The share of answers that stay the same, near-ties included. None unless the
            output that is worst as a whole is a classifier's.
        error: That output's share of clearly changed answers, or its relative error.
        tolerance: The limit of `error`.
        calibration_rows: How many rows set the ranges and the rounding.
        judged_rows: How many other rows judged the file.
        float32_layers: The layers that stay in float32.
        size_ratio: The size over that of the float32 file. None from `verify`.
        speedup: The speed over that of the float32 file, by batch size. Empty from `verify`.
        file: The file's name.
        given_tolerance: The tolerance that the user gave, if any.
        scanned_rows: How many rows of the data those were chosen from.
        measures: For each output, its change as a whole, and its worst class or channel.
        accuracy: For each output with labels, how well it fits them.
        notes: What could not be judged, and how the file differs from the model.
    """

    agreement: float | None
    error: float
    tolerance: float
    calibration_rows: int
    judged_rows: int
    float32_layers: tuple[str, ...] = ()
    size_ratio: float | None = None
    speedup: dict[str, float] = field(default_factory=dict)
    file: str = "model.int8.onnx"
    given_tolerance: float | None = None
    scanned_rows: int = 0
    measures: tuple[Measure, ...] = ()
    accuracy: tuple[Accuracy, ...] = ()
    notes: tuple[str, ...] = ()

    def __str__(self) -> str:
        quality = f"error {self.error:.2%}"
        if self.agreement is not None:
            quality = f"top-1 agreement {self.agreement:.2%}"
        lines = [str(accuracy) for accuracy in self.accuracy]
        if self.measures:
            lines.append(f"nearest to its limit: {max(self.measures, key=Measure.share)}")
        if self.size_ratio is not None:
            speed = ", ".join(f"{ratio:.2f}x at {batch}" for batch, ratio in self.speedup.items())
            slower = " (slower than float32)" if max(self.speedup.values()) < 1 else ""
            lines.append(f"{self.size_ratio:.0%} of the size; speed {speed}{slower}")
            kept = printable(", ".join(self.float32_layers)) or "no layer"
            lines.append(f"kept in float32: {kept}")
        head = f"{printable(self.file)}: {quality} on {self.judged_rows} held-out rows"
        return "\n  ".join([head, *lines, *self.notes])
