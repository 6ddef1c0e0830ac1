"""What clipping adds to a step on the host, counted as the benchmark counts it."""

import pytest
import torch

from clipping import overhead_of, steps_for


@pytest.mark.skipif(torch.__version__ < "2.13", reason="Many of the calls are PyTorch's own.")
@pytest.mark.parametrize(("workload", "most"), [("MLP", 106), ("CNN", 147), ("transformer", 283)])
def test_clipping_adds_few_python_calls(workload, most):
    steps = steps_for(workload, 32, ["plain step", "stepwatch"])
    plain, clipped = (overhead_of(step)["Python calls"] for step in steps.values())
    assert 0 < clipped - plain <= most
