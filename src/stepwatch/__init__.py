"""Trustworthy timing for PyTorch: the package behind the book Measure Twice."""

from stepwatch.inspecting.syncs import find_syncs
from stepwatch.measuring.switches import active_switches, set_debug
from stepwatch.measuring.timing import compare, measure
from stepwatch.techniques.graphs.step import graph_step
from stepwatch.techniques.mining.sampler import HardSampleSampler
from stepwatch.techniques.mining.wrapper import mine_hard_samples
from stepwatch.techniques.per_example.api import clipped_grad_sum, per_example_grads
from stepwatch.techniques.precision.switch import precision
from stepwatch.techniques.precision.trial import compare_precision

__version__ = "0.1.0"
__all__ = [
    "HardSampleSampler",
    "active_switches",
    "clipped_grad_sum",
    "compare",
    "compare_precision",
    "find_syncs",
    "graph_step",
    "measure",
    "mine_hard_samples",
    "per_example_grads",
    "precision",
    "set_debug",
]
