"""Remembers what the probes have found out about each model, so that they run only once."""

import weakref
from collections.abc import Hashable
from dataclasses import dataclass, field

from stepwatch.techniques.per_example.job import Job, NotCovered
from stepwatch.techniques.per_example.probes import model as probes

# One size of batch can mislead a method, so it is ruled out only when it has failed on this many.
MAX_FAILURES = 4
SURVEY_SIZE = 13  # An odd number of examples, which a weight's shape is unlikely to share.


@dataclass
class Findings:
    """What is known of a model in one situation. It holds no tensor and no module."""

    narrowest_bytes: int  #: The size of the narrowest number in the forward pass.
    activation_ratio: float  #: The bytes of the largest activation, for each number in the inputs.
    writes_to_inputs: bool
    copies: int = 0  #: How many copies of one example make a batch that the model accepts.
    is_independent: bool = False
    vmap_agrees: bool = False
    # About the methods, by their names
    worked: set[str] = field(default_factory=set)
    failures: dict[tuple[str, Hashable], str] = field(default_factory=dict)  #: Also by sizes.
    ruled_out: dict[str, str] = field(default_factory=dict)
    warned_of: set[str] = field(default_factory=set)
    # About the hooks. `Recording` explains paths, keys and guessing, and `Layouts` the values.
    probed_paths: set[Hashable] = field(default_factory=set)
    layouts: dict[Hashable, list[bool | None]] = field(default_factory=dict)
    shapes_without_guess: set[Hashable] = field(default_factory=set)

    def probe_independence(self, job: Job) -> None:
        try:
            is_independent = probes.check_independence(job)
        except NotCovered as error:  # The other methods run each example alone.
            is_independent, self.ruled_out["hooks"] = True, str(error)
        self.copies = self.copies or probes.copies_needed(job)
        self.is_independent = is_independent

    def probe_vmap(self, job: Job) -> None:
        if not self.vmap_agrees:
            probes.check_vmap(job, self.copies)
            self.vmap_agrees = self.is_independent

    def remember_failure(self, method: str, sizes: Hashable, reason: str) -> None:
        self.failures[method, sizes] = reason
        failed_methods = [name for name, _ in self.failures]
        if method not in self.worked and failed_methods.count(method) >= MAX_FAILURES:
            self.ruled_out[method] = reason


# By the model's id, because a module may define __eq__. An entry goes when its model does.
_FINDINGS: dict[int, dict[Hashable, Findings]] = {}


def findings_for(job: Job) -> Findings:
    """Return the findings for this model, loss function, training flags, parameters and dtypes."""
    function = getattr(job.loss_fn, "func", job.loss_fn)
    # A lambda may be a new object at each call, but its code is not.
    situation: list[Hashable] = [getattr(function, "__code__", type(function).__name__)]
    for module in job.modules.values():
        situation += type(module).__name__, module.training
    for name, parameter in job.parameters.items():
        situation += name, parameter.dtype, parameter.device
    for tensor in job.inputs + job.targets:
        situation += tensor.ndim, tensor.dtype
    key = (*situation, job.in_autocast)

    if id(job.model) not in _FINDINGS:
        _FINDINGS[id(job.model)] = {}
        weakref.finalize(job.model, _FINDINGS.pop, id(job.model))
    known = _FINDINGS[id(job.model)]
    if (findings := known.get(key)) is None:
        findings = known[key] = Findings(*probes.survey(job.rows(slice(SURVEY_SIZE))))
    job.narrowest_bytes = findings.narrowest_bytes
    return findings
