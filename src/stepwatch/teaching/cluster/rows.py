"""From a task's saved result to its row of the table, with every field checked on the way.

The checks are written out since a sweep also runs where msgspec is not installed.
"""

import reprlib
from types import NoneType
from typing import Any

from stepwatch._core.quantities import check_field

TEXT, COUNT, NUMBER = (str,), (int,), (float, int)
WORDS: dict[type, str] = {str: "text", int: "a whole number", float: "a number"}
LARGEST_COUNT = 2**63 - 1  # that a column can hold

# The types that each field may have. One that may be null may also be missing.
FIELDS: dict[str, tuple[type, ...]] = {
    "experiment": TEXT,
    "task": COUNT,
    "tasks": COUNT,
    "gres": (*TEXT, *COUNT, NoneType),
    "status": TEXT,
    "reason": (*TEXT, NoneType),
    "launcher": (*TEXT, NoneType),
    "started": (*NUMBER, NoneType),
    "ended": (*NUMBER, NoneType),
}
SETTINGS: dict[str, tuple[type, ...]] = {
    "algorithm": (*TEXT, NoneType),
    "data": (*TEXT, NoneType),
    "batch_size": (*COUNT, NoneType),
    "workers": (*COUNT, NoneType),
    "cores": (*COUNT, NoneType),
    "device": (*TEXT, NoneType),
}


def row_of(saved: dict[str, Any]) -> dict[str, Any]:
    """Raises a ValueError that names the first field which is missing or wrong."""
    row = {name: _field(saved, name, types) for name, types in FIELDS.items()}
    row["reason"] = row["reason"] or ""
    finished = row["status"] == "ok"
    row |= _settings(_section(saved, "settings"), finished)
    row["hardware"] = _field(_section(saved, "machine"), "hardware", (*TEXT, NoneType))

    metrics = _section(saved, "metrics")
    if finished:
        _field(metrics, "samples_per_second", NUMBER)
    for name in metrics:
        if name in row or name == "job":
            raise ValueError(f"the metric `{name}` has the name of another column")
        value = _field(metrics, name, (*NUMBER, NoneType))
        row[name] = float("nan") if value is None else value
    return row


def _settings(saved: dict[str, Any], finished: bool) -> dict[str, Any]:
    settings = {}
    for name, types in SETTINGS.items():
        try:
            settings[name] = _field(saved, name, types)
        except ValueError:
            if finished:
                raise
            # A job that was started with batch_size=many fails, and its own reason says why.
            value = saved[name]
            settings[name] = value if isinstance(value, str) else reprlib.repr(value)
    return settings


def _section(saved: dict[str, Any], name: str) -> dict[str, Any]:
    section = saved.get(name, {})
    if not isinstance(section, dict):
        raise ValueError(f"`{name}` is {reprlib.repr(section)}, and must be an object")
    return section


def _field(saved: dict[str, Any], name: str, types: tuple[type, ...]) -> Any:
    value = saved.get(name)
    if isinstance(value, float) and value.is_integer() and types[0] is int:
        value = int(value)  # Some tools write every number with a point.
    if type(value) not in types:  # and not isinstance, for which True is a whole number
        found = reprlib.repr(value) if name in saved else "missing"
        raise ValueError(f"`{name}` is {found}, and must be {WORDS[types[0]]}")
    if isinstance(value, int) and abs(value) > LARGEST_COUNT:
        raise ValueError(f"`{name}` is {reprlib.repr(value)}, which is too large")
    check_field(name, value, name)
    return value
