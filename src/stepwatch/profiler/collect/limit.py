"""The step at which a run is to end, and the one at which its profile is to begin."""

import math
from collections.abc import Callable

from stepwatch.profiler.record import Record

# A profile gets at most so many seconds, and this share of the run, after some timed steps.
PROFILE_SECONDS, PROFILE_SHARE, MIN_TIMED_STEPS = 1.0, 0.25, 3


class Limit:
    def __init__(self, steps: int | None, seconds: float | None) -> None:
        self.last_step, self._seconds = steps, seconds

    def is_reached(self, record: Record) -> bool:
        return self.last_step is not None and record.steps >= self.last_step

    def choose_last_step(
        self, record: Record, will_profile: bool, agree: Callable[[int], int]
    ) -> None:
        """Turn a limit in seconds into one in steps, once only the profile's time is left."""
        if self._seconds is None:
            return
        reserved = min(PROFILE_SECONDS, PROFILE_SHARE * self._seconds) if will_profile else 0
        if record.seconds > self._seconds - reserved:
            steps_left = math.ceil(max(self._seconds - record.seconds, 0) / record.step_seconds)
            last_step = agree(record.steps + steps_left)
            self.last_step, self._seconds = min(last_step, self.last_step or last_step), None

    def is_time_to_profile(self, record: Record) -> bool:
        if self.last_step is None or record.timed_steps < MIN_TIMED_STEPS:
            return False
        steps_left = self.last_step - record.steps
        most_steps = min(PROFILE_SECONDS / record.step_seconds, PROFILE_SHARE * self.last_step)
        return 0 < steps_left <= max(most_steps, 1)
