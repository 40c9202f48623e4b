"""What became of each BN."""

import dataclasses
from dataclasses import dataclass
from typing import Any

import keras

from ..text import printable, table


@dataclass(frozen=True)
class Block:
    """What keeps a BN from folding.

    Attributes:
        direction: "backward", "forward" or "both".
        reason: A stable code, such as "activation". The page on folding lists them.
        layer: The path of the layer that is in the way.
        remedy: The change to the model that would free the BN.
    """

    direction: str
    reason: str
    layer: str
    remedy: str


@dataclass(frozen=True)
class Outcome:
    """What became of one call of a BN.

    Attributes:
        name: The BN's path: the names of the models and layers around it, then its own.
        folded: Whether it is gone.
        direction: "backward" or "forward" if it is gone, else None.
        into: The paths of the layers that absorbed it.
        blocks: What keeps it, if it stays.
    """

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
    """What `fold` did. Print it for a table.

    Attributes:
        batch_norms: The outcome of each call of a BN.
        shared_layers: The paths of layers that could not be copied. The result uses the
            source's own weights there.
        folded: The outcomes of the BNs that are gone.
        kept: The outcomes of the BNs that stay.
        summary: One line, such as "2 of 3 BNs folded".
        remedies: One line for each reason that keeps a BN.
    """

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
        """The report as JSON data."""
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
    """What `fold` returns.

    Attributes:
        model: The new model, uncompiled and meant for inference.
        report: What became of each BN.
    """

    model: keras.Model
    report: FoldReport
