"""When a GPU finished the last step, found without making the host wait during the run."""

from time import perf_counter

import torch

from stepwatch.measuring.devices import wait_for


class DeviceClock:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._step_ended = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        self._marked_at: float | None = None
        if not self.is_capturing():
            wait_for([device])  # The first step's work is start-up.

    def is_capturing(self) -> bool:
        return self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def mark_step(self) -> None:
        if self._device.type == "cpu" or self.is_capturing():
            return
        if self._step_ended is not None:
            self._step_ended.record(torch.cuda.current_stream(self._device))
        self._marked_at = perf_counter()

    def queued_seconds(self) -> float:
        """Wait for the device, and return how long after the host it reached the last mark."""
        marked_at, self._marked_at = self._marked_at, None
        if marked_at is None or self.is_capturing():
            return 0
        start = perf_counter()
        wait_for([self._device])
        if self._step_ended is None:  # It has no events, so only work that is left can be seen.
            return perf_counter() - start
        # The script may have gone on for long since, so the time is read off the GPU's own clock.
        now = torch.cuda.Event(enable_timing=True)
        now.record(torch.cuda.current_stream(self._device))
        now.synchronize()
        return max(perf_counter() - self._step_ended.elapsed_time(now) / 1e3 - marked_at, 0)
