"""What quantising did to a model."""

from dataclasses import dataclass

from keras_bn.text import printable


@dataclass(frozen=True)
class Int8Report:
    """`agreement` is None unless every output is a classifier's; `speedup` is over float32."""

    agreement: float | None
    error: float
    tolerance: float
    calibration_rows: int
    judged_rows: int
    float32_layers: tuple[str, ...]
    size_ratio: float
    speedup: dict[str, float]

    def __str__(self) -> str:
        quality = f"error {self.error:.2%}"
        if self.agreement is not None:
            quality = f"top-1 agreement {self.agreement:.2%}"
        speed = ", ".join(f"{ratio:.2f}x at {batch}" for batch, ratio in self.speedup.items())
        slower = " (slower than float32)" * (max(self.speedup.values()) < 1)
        return (
            f"int8: {quality} on {self.judged_rows} held-out rows, {self.size_ratio:.0%} of the "
            f"size\nint8 speed: {speed}{slower}\n"
            f"kept in float32: {printable(', '.join(self.float32_layers)) or 'no layer'}"
        )
