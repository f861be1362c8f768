"""Finds the baseline with few runs."""

import math
from collections.abc import Callable

MOST_RATES = 12


def best_setting(loss: Callable[[str, float], float], first_rate: float) -> tuple[str, float]:
    """The decay and the rate: a walk by factors of 2 under linear decay, then cosine decay at the rate it ends on.

    The walk ends when both neighbours of the best rate have been tried. A run that diverged has an infinite loss, and
    of equals the lowest rate is the best, so the walk leads down from there.
    """
    losses = {first_rate: loss("linear", first_rate)}
    while len(losses) <= MOST_RATES:
        best = min(sorted(losses), key=losses.__getitem__)
        untried = [rate for rate in (2 * best, best / 2) if rate not in losses]
        if not untried:
            return "cosine" if loss("cosine", best) < losses[best] else "linear", best
        losses[untried[0]] = loss("linear", untried[0])
    raise ArithmeticError(
        f"no rate from 2^{math.log2(min(losses)):g} to 2^{math.log2(max(losses)):g} beats its neighbours"
    )
