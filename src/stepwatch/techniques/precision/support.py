"""Which number formats a device has hardware for. PyTorch runs the others too, and says nothing."""

import contextlib
import re
from functools import cache
from pathlib import Path
from typing import Literal

import torch

Support = Literal["native", "emulated", "no effect here", "unknown"]

# The first compute capability whose tensor cores take each format.
TENSOR_CORES = {"fp16": (7, 0), "bf16": (8, 0), "tf32": (8, 0)}
# These have a T4's capability, on the smaller chips (TU116 and TU117) that have no tensor cores.
NO_TENSOR_CORES = re.compile(r"GTX 16|\bT\d{3,4}\b|\bMX ?[45]50\b|CMP 30HX")
# Linux's names for the instructions that multiply in each format, on x86 and on Arm.
CPU_FLAGS = {"fp16": {"amx_fp16", "asimdhp"}, "bf16": {"amx_bf16", "avx512_bf16", "bf16"}}


def support_of(mode: str, device: torch.device) -> Support:
    """Return how `device` runs a precision mode's matmuls. Float32 is native everywhere."""
    if mode not in TENSOR_CORES:
        return "native"
    if device.type == "cuda" and not torch.version.hip:
        # Not torch.cuda.is_bf16_supported(), which counts emulation.
        has_cores = not NO_TENSOR_CORES.search(torch.cuda.get_device_name(device))
        if has_cores and torch.cuda.get_device_capability(device) >= TENSOR_CORES[mode]:
            return "native"
        return "no effect here" if mode == "tf32" else "emulated"
    if mode == "tf32":
        return "unknown" if device.type == "cuda" else "no effect here"
    if device.type != "cpu" or not _cpu_flags():
        return "unknown"
    return "native" if CPU_FLAGS[mode] & _cpu_flags() else "emulated"


@cache
def _cpu_flags() -> frozenset[str]:
    with contextlib.suppress(OSError):
        if line := re.search(r"(?m)^(?:flags|Features)\s*:(.*)", Path("/proc/cpuinfo").read_text()):
            return frozenset(line[1].split())
    return frozenset()
