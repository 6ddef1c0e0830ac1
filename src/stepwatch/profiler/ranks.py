"""What a launcher's variables say of this process's place in a job."""

import os


def number_in(variable: str, default: int) -> int:
    """A script may have set it to anything."""
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else default


def on_this_node() -> int:
    return max(number_in("LOCAL_WORLD_SIZE", 1), 1)
