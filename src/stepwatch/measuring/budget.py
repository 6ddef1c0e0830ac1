"""How long a measurement may take, and how many rounds it must have."""

import math
from dataclasses import dataclass

from stepwatch._core.arguments import check_count, check_positive
from stepwatch.measuring.statistics import MIN_SAMPLES

# The longest that a default budget stretches to, in seconds.
LONGEST_STRETCH = 60.0


@dataclass(frozen=True)
class Budget:
    """Run for `seconds`, and on until there are `rounds`, if they can be had within `limit`."""

    seconds: float
    rounds: int
    limit: float = math.inf

    @classmethod
    def of(cls, seconds: float | None, min_rounds: int | None, default: float) -> "Budget":
        if seconds is not None:
            check_positive(seconds, "seconds")
        if min_rounds is not None:
            return cls(seconds or default, check_count(min_rounds, "min_rounds"))
        return cls(seconds, 1) if seconds else cls(default, MIN_SAMPLES, LONGEST_STRETCH)
