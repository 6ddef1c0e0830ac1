"""What a launcher's variables say of this process's place in a job."""

import os


def number_in(variable: str, default: int) -> int:
    """Return an environment variable as a whole number, or `default` if it is not one."""
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() else default


def on_this_node() -> int:
    """Return the number of ranks on this node."""
    return max(number_in("LOCAL_WORLD_SIZE", 1), 1)
