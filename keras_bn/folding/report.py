"""What became of each BN."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import keras

from ..text import printable, table


@dataclass(frozen=True)
class Block:
    """`layer` stops the BN in `direction`; `remedy` is the change that would free it."""

    direction: str
    reason: str
    layer: str
    remedy: str


@dataclass(frozen=True)
class Outcome:
    """One call of a BN: the layers it went `into`, or the `blocks` that keep it."""

    name: str
    folded: bool
    direction: str | None = None
    into: tuple[str, ...] = ()
    blocks: tuple[Block, ...] = ()

    def __str__(self) -> str:
        if self.folded:
            return f"folds {self.direction} into {', '.join(self.into)}"
        return "kept: " + "; ".join(f"{block.reason} at {block.layer}" for block in self.blocks)


@dataclass(frozen=True)
class FoldReport:
    """`shared_layers` could not be copied: the result uses the source's own weights there."""

    batch_norms: tuple[Outcome, ...]
    shared_layers: tuple[str, ...] = ()

    @property
    def folded(self) -> tuple[Outcome, ...]:
        return tuple(outcome for outcome in self.batch_norms if outcome.folded)

    @property
    def kept(self) -> tuple[Outcome, ...]:
        return tuple(outcome for outcome in self.batch_norms if not outcome.folded)

    @property
    def summary(self) -> str:
        return f"{len(self.folded)} of {len(self.batch_norms)} BNs folded"

    @property
    def remedies(self) -> list[str]:
        """One line for each reason that occurs."""
        found = {b.reason: b.remedy for outcome in self.kept for b in outcome.blocks}
        return [f"{reason}: {remedy}" for reason, remedy in found.items()]

    def to_dict(self) -> dict[str, Any]:
        return {"folded": len(self.folded), "kept": len(self.kept), **dataclasses.asdict(self)}

    def __str__(self) -> str:
        lines = [self.summary]
        if self.batch_norms:
            lines.append(table([("BN", "Result"), *((o.name, str(o)) for o in self.batch_norms)]))
        lines += self.remedies
        lines += [
            f"{printable(name)} cannot be copied and is shared with the source model"
            for name in self.shared_layers
        ]
        return "\n".join(lines)


@dataclass(frozen=True)
class FoldResult:
    model: keras.Model
    report: FoldReport
