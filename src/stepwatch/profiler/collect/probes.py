"""What a stack cannot show: switches, threads, padding, recompiles, memory and the GPU.

`look` runs now and then between two steps. `peek` and `read_memory` run on the sampling thread,
which never touches a GPU.
"""

import contextlib
import math
import multiprocessing
from collections import Counter
from time import perf_counter
from types import FrameType

import psutil
import torch
import torch.distributed as dist

from stepwatch._core.call_stack import is_users
from stepwatch._core.masking import masked_code
from stepwatch._torch import steps
from stepwatch.inspecting.monitor import WORKERS_GAP, own_memory_of
from stepwatch.measuring.machine import cpu_quota, usable_cores
from stepwatch.measuring.switches import active_switches
from stepwatch.profiler import ranks
from stepwatch.profiler.collect import holders, masks
from stepwatch.profiler.collect.device_clock import DeviceClock
from stepwatch.profiler.collect.stacks import Place
from stepwatch.profiler.collect.window import Profile
from stepwatch.profiler.record import Memory, Record

# Between two looks or readings: at least so many seconds, and this share of the run so far.
SHORTEST_GAP, GAP_SHARE = 0.1, 0.02
MOST_MASKS = 32
BUSY = 0.05  # of the busiest thread's CPU time


class Probes:
    def __init__(self, record: Record, device: torch.device, profile: bool) -> None:
        self._record, self._process = record, psutil.Process()
        self.due = self._memory_due = 0.0
        self._workers: list[int] = []
        self._device_memory = 0
        self._masks: list[tuple[str, torch.Tensor]] = []
        self._mask: tuple[str, torch.Tensor] | None = None
        self._wants_mask = False
        self._switches: Counter[str] = Counter()
        self._holders = holders.Search(record)
        self._guards, self._operators = steps.failed_guards(), steps.recorded_operators()
        self._thread_times = self._cpu_by_thread()
        self.device = device
        record.device = self.device.type
        if dist.is_available() and dist.is_initialized():
            record.rank, record.ranks = dist.get_rank(), dist.get_world_size()
        self.profile = Profile(record, self.device, wanted=profile)
        self.clock = DeviceClock(device)

    def look(self, users: list[FrameType]) -> None:
        record, switches = self._record, active_switches()
        if self._mask and not self.clock.is_capturing():
            name, mask = self._mask
            if mask.is_cpu:
                record.padding.append(masks.counts_of(name, mask))
            else:  # Reading it now would be a host sync.
                self._masks.append((name, mask.detach().clone()))
        self._mask = None
        self._wants_mask = len(self._masks) + len(record.padding) < MOST_MASKS
        self._switches.update(["looks", *(name for name, on in vars(switches).items() if on)])
        record.threads = torch.get_num_threads()
        operators = max(
            steps.recorded_operators() - self._operators, 0
        )  # Each thread counts apart.
        record.operators = operators / max(record.steps - 1, 1)
        self._workers = [child.pid for child in multiprocessing.active_children() if child.pid]
        if self.device.type == "cuda":
            self._device_memory = torch.cuda.memory_allocated(self.device)
        self._holders.look(users)
        self._count_recompiles()
        self.due = perf_counter() + self._gap()

    def peek(self, frames: list[FrameType], place: Place, now: float) -> None:
        self.profile.note(place, now)
        if place.phase in ("forward", "backward"):
            self._switches.update(peeks=1, anomalous=torch.is_anomaly_enabled())
        if self._wants_mask and place.phase == "forward":
            self._mask, self._wants_mask = masks.mask_in(frames), False

    def read_memory(self) -> None:
        """The time that this takes grows with the workers' memory, and so does the gap after it."""
        if (start := perf_counter()) < self._memory_due:
            return
        workers, record = self._workers, self._record
        amounts = self._process.memory_info().rss, own_memory_of(workers), self._device_memory
        if not record.memory or record.seconds > record.memory[-1].seconds:
            crew = max(workers) if amounts[1] else 0
            record.memory.append(Memory(record.seconds, *amounts, crew))
        taken = perf_counter() - start
        self._memory_due = start + max(self._gap(), min(WORKERS_GAP, 5 + record.seconds) * taken)

    def agreed_last_step(self, proposal: int) -> int:
        """The step to end on. Ranks have to agree on it, or the rest would wait for ever."""
        record = self._record
        if record.ranks == 1 or not dist.is_initialized():
            return proposal
        margin = 2 + int(0.5 / (record.step_seconds or 1))
        return steps.agreed("stepwatch/last", max(proposal, record.steps + margin))

    def summarise(self) -> None:
        """Bring the record's switches and threads up to date."""
        record, seen = self._record, self._switches.copy()
        if 2 * seen["anomalous"] > seen["peeks"]:  # It may be on only around the passes.
            seen["anomaly"] = seen["looks"]
        names = ("anomaly", "profiler", "launch_blocking", "sync_debug")
        record.switches = [name for name in names if 2 * seen[name] > seen["looks"]]
        used = [now - self._thread_times.get(id, 0) for id, now in self._cpu_by_thread().items()]
        least = max(BUSY * max(used, default=0), 0.025)
        record.busy_threads = sum(seconds > least for seconds in used)
        record.cores = math.ceil(min(usable_cores(), cpu_quota()) / ranks.on_this_node())

    def finish(self) -> dict[Place, float] | None:
        """Fills the record in, and returns each place's share of time spent waiting for a GPU."""
        self.summarise()
        self._count_recompiles()
        with contextlib.suppress(RuntimeError):  # The GPU may be what failed.
            self._record.padding += [masks.counts_of(*mask) for mask in self._masks]
        return self.profile.finish()

    def _count_recompiles(self) -> None:
        record = self._record
        for code, guards in steps.failed_guards().items():
            count = len(guards) - len(self._guards.get(code, ()))
            if count > (record.recompiles or (0,))[0]:
                guard = [*guards.values()][-1].partition("\n")[0]
                name = f"{code.co_name}()" if is_users(code.co_filename) else "The model"
                record.recompiles = count, name, masked_code(guard).strip()
                record.gave_up = len(guards) >= steps.recompile_limit()

    def _gap(self) -> float:
        return max(SHORTEST_GAP, GAP_SHARE * self._record.seconds)

    def _cpu_by_thread(self) -> dict[int, float]:
        with contextlib.suppress(psutil.AccessDenied):
            return {it.id: it.user_time + it.system_time for it in self._process.threads()}
        return {}
