"""Saving and restoring the global random generators."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

# These create a context on first use. ROCm builds answer to "cuda".
LAZY_BACKENDS = ("cuda", "xpu")


@contextlib.contextmanager
def preserved_randomness() -> Iterator[None]:
    """Undo every draw from the global generators of Python, NumPy and PyTorch.

    How often a timed function runs depends on the machine, so without this a seeded program
    would stop being repeatable as soon as it timed a model with dropout.
    """
    with contextlib.ExitStack() as undo:
        undo.callback(random.setstate, random.getstate())
        undo.callback(np.random.set_state, np.random.get_state())
        undo.callback(torch.set_rng_state, torch.get_rng_state())
        if torch.backends.mps.is_available():
            undo.callback(torch.mps.set_rng_state, torch.mps.get_rng_state())
        for name in LAZY_BACKENDS:
            backend = getattr(torch, name)
            if backend.is_initialized():
                undo.callback(backend.set_rng_state_all, backend.get_rng_state_all())
            else:
                undo.callback(_rewind_generators, backend)
        yield


def _rewind_generators(backend: Any) -> None:
    # Reading the state beforehand would have initialised the backend. Nothing had been drawn
    # then, so the seed alone describes it.
    if backend.is_initialized():
        for generator in backend.default_generators:
            generator.manual_seed(generator.initial_seed())


def identity_of(generator: torch.Generator) -> int:
    """A number that identifies a generator, which each operator call wraps in a new object."""
    return int(generator._cdata)  # type: ignore[attr-defined]
