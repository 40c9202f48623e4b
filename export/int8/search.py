"""Find the layers to keep in float32: those that do most damage for the time that int8 saves."""

from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np

from ..formats.artifact import Runner
from ..progress import Progress
from .gate import Verdict

_MAX_GROUPS = 24
# Each try aims to leave this share of the damage that the one before it aimed for.
_STEP, _TRIES = 0.6, 16
# With more of the time and more of the layers in float32, a file is hardly an int8 one.
_MOST_TIME, _MOST_LAYERS = 0.75, 0.5

Group = tuple[str, ...]


def search(
    times: Mapping[str, float],
    build: Callable[[Collection[str]], Runner],
    judge: Callable[[Runner], Verdict],
    damage: Callable[[Runner], float],
    progress: Progress,
) -> tuple[list[str], Verdict]:
    """Build files with more and more in float32, until one passes.

    Args:
        times: The time of each layer, in the model's order.
        build: Writes and opens the file in which the given layers are int8.
        judge: The gate.
        damage: A smooth measure of a file's error.
        progress: Is told of each file.

    Returns:
        The layers in float32 in the last file built, and its verdict.
    """
    progress("Judging int8")
    kept: list[str] = []
    verdict = judge(build(times))
    if verdict.passed or len(times) == 1:
        return kept, verdict
    groups = [tuple(g.tolist()) for g in np.array_split(list(times), min(len(times), _MAX_GROUPS))]
    damages = {}
    for number, group in enumerate(groups, 1):
        progress(f"int8 misses its limit; trying part {number} of {len(groups)} alone")
        damages[group] = damage(build(group))
    for kept in _candidates(damages, times):
        progress(f"Judging int8 with {len(kept)} of {len(times)} layers in float32")
        verdict = judge(build(times.keys() - kept))
        if verdict.passed:
            break
    return kept, verdict


def _candidates(damages: Mapping[Group, float], times: Mapping[str, float]) -> Iterator[list[str]]:
    """For less and less damage left, cheap layers whose float32 takes away the rest."""
    costs = {group: sum(times[layer] for layer in group) for group in damages}
    tried: list[list[str]] = [[]]
    for attempt in range(1, _TRIES):
        groups = cheapest(damages, costs, sum(damages.values()) * (1 - _STEP**attempt))
        kept = [layer for group in damages if group in groups for layer in group]
        little_time = sum(costs[group] for group in groups) <= _MOST_TIME * sum(costs.values())
        if kept not in tried and (little_time or len(kept) <= _MOST_LAYERS * len(times)):
            tried.append(kept)
            yield kept


def cheapest(
    damages: Mapping[Group, float], costs: Mapping[Group, float], needed: float
) -> list[Group]:
    """Groups whose damage sums to `needed`: the best for their cost, less those not needed then."""
    chosen, spare = [], -needed
    for group in sorted(damages, key=lambda group: -damages[group] / costs[group]):
        if spare < 0:
            chosen.append(group)
            spare += damages[group]
    for group in sorted(chosen, key=lambda group: -costs[group]):
        if damages[group] <= spare:
            chosen.remove(group)
            spare -= damages[group]
    return chosen
