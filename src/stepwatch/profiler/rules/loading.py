"""The rules about getting batches."""

from collections.abc import Iterator

from stepwatch.profiler.record import Record
from stepwatch.profiler.rules.finding import Finding, finding, time_in_words
from stepwatch.profiler.rules.waiting import MIN_WAITING_SHARE

MIN_DATA_SHARE = 0.25


def data(record: Record) -> Iterator[Finding]:
    """The loop waits for batches, or a GPU waits for their copies."""
    costs = record.work_of("data")
    share = record.exposed_share(costs)
    if share >= MIN_DATA_SHARE and not _waits_for_new_workers(record):
        slowest = max(costs, key=lambda cost: cost.seconds)
        if record.costs_of("workers"):
            name = "workers"
        elif slowest.activity == "fetching":
            name = "stacking" if slowest.function == "DataLoader" else "samples"
        else:
            name = "batches"
        yield finding(record, name, share, costs, time=time_in_words(record, costs))
    if record.gpu_step:
        share = min(record.gpu_step.transfer / record.step_seconds, record.idle_share)
        if share >= MIN_WAITING_SHARE:
            yield finding(record, "copies", share, record.costs_of("waiting"))


def start_up(record: Record) -> Iterator[Finding]:
    """The loop waits for batches because the loader's workers restart in each epoch."""
    costs = record.work_of("data")
    share = record.exposed_share(costs)
    if share >= MIN_DATA_SHARE and _waits_for_new_workers(record):
        yield finding(record, "start-up", share, costs, time=time_in_words(record, costs))


def _waits_for_new_workers(record: Record) -> bool:
    costs, restarts = record.work_of("data"), record.costs_of("restarting")
    if not restarts:
        return False
    # New workers take long over their first batch, which shows as a periodic wait.
    is_periodic = max(costs, key=lambda cost: cost.seconds).every is not None
    return is_periodic or record.share(restarts) > 0.3 * record.exposed_share(costs)
