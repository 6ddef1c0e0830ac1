"""Checks of the numbers that several helpers take."""

import math
import operator
from numbers import Real
from typing import Any


def check_duration(value: object, name: str) -> None:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number of seconds, such as 2.0, not {value!r}.")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, such as 2.0, not {value!r}.")


def check_count(value: Any, name: str, least: int = 1) -> int:
    try:
        if not isinstance(value, bool) and (count := operator.index(value)) >= least:
            return count
    except TypeError:
        pass
    raise ValueError(f"{name} must be a whole number, {least} or more, not {value!r}.")
