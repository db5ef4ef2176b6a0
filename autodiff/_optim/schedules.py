"""Learning rates that change with the step. A schedule is any function from step to rate."""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from orthoharm.backend.validation import check_count, check_range

Schedule: TypeAlias = Callable[[int], float]
"""Maps the number of completed steps, starting at 0, to a learning rate."""


@dataclass(frozen=True)
class CosineSchedule:
    """A learning rate with a linear warm-up, followed by a decay along half a cosine.

    Parameters
    ----------
    rate
        The maximum rate, which is reached at the end of the warm-up.
    steps
        The step at which the rate reaches `final`. It must exceed `warmup`.
    warmup
        The number of steps over which the rate rises to `rate`.
    final
        The rate from step `steps` on.
    """

    rate: float
    steps: int
    warmup: int = 0
    final: float = 0.0

    def __post_init__(self) -> None:
        check_range(self.rate, "rate", 0)
        check_range(self.final, "final", 0)
        check_count(self.steps, "steps", check_count(self.warmup, "warmup") + 1)

    def __call__(self, step: int) -> float:
        """Return the learning rate after `step` completed steps."""
        if step < self.warmup:
            return self.rate * (step + 1) / self.warmup
        progress = min(1.0, (step - self.warmup) / (self.steps - self.warmup))
        return self.final + (self.rate - self.final) * (1 + math.cos(math.pi * progress)) / 2


@dataclass(frozen=True)
class StepSchedule:
    """A piecewise constant learning rate.

    Parameters
    ----------
    rate
        The initial rate.
    milestones
        The steps at which the rate changes, in any order.
    factor
        Multiplies the rate at each of `milestones`.
    """

    rate: float
    milestones: Sequence[int]
    factor: float = 0.1

    def __post_init__(self) -> None:
        check_range(self.rate, "rate", 0)
        check_range(self.factor, "factor", 0)

    def __call__(self, step: int) -> float:
        """Return the learning rate after `step` completed steps."""
        return self.rate * self.factor ** bisect.bisect_right(sorted(self.milestones), step)
