"""What every chapter does first: pick a device and a size, and say where its outputs come from."""

import datetime
import logging
import os
from dataclasses import dataclass
from html import escape
from typing import Any, TypeVar

import matplotlib.pyplot as plt
import torch

from stepwatch import plots
from stepwatch.measuring import claims, display
from stepwatch.measuring.machine import Machine, describe_machine

MIME_TYPE = "application/vnd.stepwatch.run+json"
FORMAT = 1
QUICK_VARIABLE = "STEPWATCH_QUICK"
QUICK_SHARE = 0.1

T = TypeVar("T")


@dataclass(frozen=True, repr=False)
class Chapter:
    """One run of a chapter."""

    device: torch.device
    quick: bool
    machine: Machine
    date: datetime.datetime

    @property
    def on_gpu(self) -> bool:
        return self.device.type == "cuda"

    def size(self, *, cpu: T, gpu: T) -> T:
        return gpu if self.on_gpu else cpu

    def seconds(self, full: float) -> float:
        """A time budget, shortened at the quick size."""
        return QUICK_SHARE * full if self.quick else full

    def repeats(self, full: int) -> int:
        """A number of repeats, reduced at the quick size."""
        return max(2, round(QUICK_SHARE * full)) if self.quick else full

    def __repr__(self) -> str:
        versions = self.machine.versions
        return (
            f"These outputs come from {'a GPU' if self.on_gpu else 'a CPU, with no GPU'}: "
            f"{self.machine.hardware}; torch {versions['torch']}, Python {versions['python']}; "
            f"{self.date:%Y-%m-%d}{'; quick size' if self.quick else ''}."
        )

    def _repr_mimebundle_(self, **_: object) -> dict[str, Any]:
        return {
            "text/plain": repr(self),
            "text/html": f'<div class="sw-output sw-source">{escape(repr(self))}</div>',
            MIME_TYPE: {
                "format": FORMAT,
                "hardware": self.machine.hardware,
                "gpu": self.on_gpu,
                "cpu": self.machine.cpu,
                "cores": self.machine.cores,
                "versions": self.machine.versions,
                "date": self.date.isoformat(timespec="seconds"),
                "quick": self.quick,
                "run": self.date.isoformat(),
            },
        }


def start_chapter() -> Chapter:
    """Set this notebook up for good: seed PyTorch, apply the figure style, and show the machine."""
    torch.manual_seed(0)
    plt.rcParams.update(plots.STYLE)
    # Some torch versions log each start and stop of the profiler, in red.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    # A CUDA build with no GPU says so, with a local path, when torch.utils.benchmark is imported.
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    # On a small card, the compiler remarks that it will not tune matrix products.
    logging.getLogger("torch._inductor.utils").addFilter(
        lambda log: "enough SMs" not in str(log.msg)
    )
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    quick = os.environ.get(QUICK_VARIABLE, "") not in ("", "0")
    chapter = Chapter(device, quick, describe_machine(device), datetime.datetime.now(datetime.UTC))
    claims.start_run(chapter.date.isoformat())
    display.show(chapter)
    return chapter
