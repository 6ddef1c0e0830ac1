"""The rule for the numbers in a saved result: times, counts and shares are finite and not negative.

It goes by the values and the fields' names, so a new field needs no annotation to be checked.
"""

import math
import reprlib
import sys
from dataclasses import fields, is_dataclass
from typing import Any

# A share that is what remains of others can come out this far below zero.
ROUNDING = 1e-12


def check_quantities(value: Any, place: str = "$") -> None:
    """Raise a ValueError that names the first impossible number in `value`, at any depth."""
    if is_dataclass(value):
        for field in fields(value):
            check_field(field.name, getattr(value, field.name), f"{place}.{field.name}")
    elif isinstance(value, dict):
        for key, each in value.items():
            check_quantities(each, f"{place}[{key!r}]")
    elif isinstance(value, list | tuple):
        for position, each in enumerate(value):
            check_quantities(each, f"{place}[{position}]")
    elif isinstance(value, int | float) and not -ROUNDING <= value <= sys.float_info.max:
        raise ValueError(
            f"`{place}` is {reprlib.repr(value)}, and must be a finite number that is not negative"
        )


def check_field(name: str, value: Any, place: str) -> None:
    """Check the numbers in one field. A loss or an interval is allowed more than the others."""
    if "loss" in name:
        return  # A loss can be negative, and a run that diverged has no finite one.
    if "interval" in name and isinstance(value, list | tuple) and math.inf in value[1:]:
        value = value[:1]  # With too few samples there is no upper end.
    check_quantities(value, place)
