"""Trustworthy timing for PyTorch: the package behind the book Measure Twice."""

from typing import TYPE_CHECKING

from stepwatch.measuring import lazy

if TYPE_CHECKING:
    from stepwatch.inspecting.diagnosis.diagnose import diagnose as diagnose
    from stepwatch.inspecting.loaders.sweep import sweep_workers as sweep_workers
    from stepwatch.inspecting.monitor import ResourceMonitor as ResourceMonitor
    from stepwatch.inspecting.syncs import find_syncs as find_syncs
    from stepwatch.inspecting.throughput import ThroughputMeter as ThroughputMeter
    from stepwatch.inspecting.traces.reader import read_trace as read_trace
    from stepwatch.measuring.switches import active_switches as active_switches
    from stepwatch.measuring.switches import set_debug as set_debug
    from stepwatch.measuring.timing import compare as compare
    from stepwatch.measuring.timing import measure as measure
    from stepwatch.techniques.graphs.step import graph_step as graph_step
    from stepwatch.techniques.mining.sampler import HardSampleSampler as HardSampleSampler
    from stepwatch.techniques.mining.wrapper import mine_hard_samples as mine_hard_samples
    from stepwatch.techniques.per_example.api import clipped_grad_sum as clipped_grad_sum
    from stepwatch.techniques.per_example.api import per_example_grads as per_example_grads
    from stepwatch.techniques.precision.switch import precision as precision
    from stepwatch.techniques.precision.trial import compare_precision as compare_precision

__version__ = "0.2.0"

# Each name is imported when it is first used, so that reading a trace does not wait for torch.
_HOMES = {
    "HardSampleSampler": "techniques.mining.sampler",
    "ResourceMonitor": "inspecting.monitor",
    "ThroughputMeter": "inspecting.throughput",
    "active_switches": "measuring.switches",
    "clipped_grad_sum": "techniques.per_example.api",
    "compare": "measuring.timing",
    "compare_precision": "techniques.precision.trial",
    "diagnose": "inspecting.diagnosis.diagnose",
    "find_syncs": "inspecting.syncs",
    "graph_step": "techniques.graphs.step",
    "measure": "measuring.timing",
    "mine_hard_samples": "techniques.mining.wrapper",
    "per_example_grads": "techniques.per_example.api",
    "precision": "techniques.precision.switch",
    "read_trace": "inspecting.traces.reader",
    "set_debug": "measuring.switches",
    "sweep_workers": "inspecting.loaders.sweep",
}
__all__ = list(_HOMES)

if not TYPE_CHECKING:  # A type checker would take every misspelt name for one of these.
    __getattr__ = lazy.getter(globals(), _HOMES)

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
