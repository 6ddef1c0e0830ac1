"""Saving and restoring the global settings that running a user's code may change."""

import gc
import sys
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import backends

from stepwatch._torch import tf32

Setting = tuple[Callable[[], Any], Callable[[Any], Any]]  # its getter and its setter
MATMUL = backends.cuda.matmul
REDUCTIONS = [f"allow_{kind}_reduced_precision_reduction" for kind in ("fp16", "bf16")]


def _matmul_flag(flag: str) -> Any:
    """A flag's value, with its split-K flag in the versions whose setter writes both."""
    value, split_k = getattr(MATMUL, flag), getattr(MATMUL, f"{flag}_split_k", None)
    return value if split_k is None else (value, split_k)


def _flushes_denormals() -> bool:
    """Read the processor's flag through Python's arithmetic, since PyTorch has no getter."""
    return sys.float_info.min / 2 == 0


def _default_device() -> torch.device:
    """The default device. A default of None leaves a mark that breaks torch 2.6's getter."""
    if vars(torch._GLOBAL_DEVICE_CONTEXT).get("device_context", False) is None:
        del torch._GLOBAL_DEVICE_CONTEXT.device_context
    return torch.get_default_device()


def _set_default_device(device: torch.device) -> None:
    torch.set_default_device(None if device.type == "cpu" else device)  # Naming the CPU is slower.
    _default_device()


SETTINGS: dict[str, Setting] = {
    "the thread count": (torch.get_num_threads, lambda count: torch.set_num_threads(count)),
    "gradient mode": (torch.is_grad_enabled, torch.set_grad_enabled),
    "the default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "the default device": (_default_device, _set_default_device),
    "anomaly mode": (
        lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        lambda flags: torch.set_anomaly_enabled(*flags),
    ),
    "deterministic mode": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    "the flushing of denormals": (_flushes_denormals, torch.set_flush_denormal),
    "the garbage collector": (gc.isenabled, lambda on: gc.enable() if on else gc.disable()),
    "float32 precision": (tf32.read_flags, tf32.write_flags),
    **{
        f"{name}.{flag}": (partial(getattr, owner, flag), partial(setattr, owner, flag))
        for name, owner in (("cudnn", backends.cudnn), ("mkldnn", backends.mkldnn))
        for flag in ("enabled", "deterministic", "benchmark")
        if hasattr(owner, flag)
    },
    **{
        f"matmul.{flag}": (partial(_matmul_flag, flag), partial(setattr, MATMUL, flag))
        for flag in (*REDUCTIONS, "allow_fp16_accumulation")
        if hasattr(MATMUL, flag)
    },
    **{
        f"the {name} attention backend": (
            getattr(backends.cuda, f"{name}_sdp_enabled"),
            getattr(backends.cuda, f"enable_{name}_sdp"),
        )
        for name in ("flash", "mem_efficient", "math", "cudnn")
    },
}


class SavedSettings(AbstractContextManager["SavedSettings"]):
    """PyTorch's global settings as they are now. A `with` block ends by restoring them."""

    def __init__(self) -> None:
        with warnings.catch_warnings(action="ignore"):  # torch 2.9.0 warns, once, on older getters
            self._values = {name: get() for name, (get, _) in SETTINGS.items()}

    def restore(self) -> list[str]:
        """Put back the settings that have changed, touch no other, and name them."""
        changed = [name for name, (get, _) in SETTINGS.items() if get() != self._values[name]]
        for name in changed:
            SETTINGS[name][1](self._values[name])
        return changed

    def __exit__(self, *exception: object) -> None:
        self.restore()
