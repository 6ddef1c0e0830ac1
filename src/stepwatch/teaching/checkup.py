"""`stepwatch check`: what this machine has, what it lacks, and which experiments it can run.

It has to work where torch is missing or broken, so each function imports torch for itself.
"""

import importlib
import os
import platform
import shutil
import sys
from dataclasses import dataclass, field

from stepwatch import __version__
from stepwatch._core import display, packages
from stepwatch.teaching.contents import BASICS, CHAPTERS, DATA, Needs
from stepwatch.teaching.runtime import pip_line

MODULES = list(dict.fromkeys(module for needs in CHAPTERS.values() for module in needs.modules))
# With no GPU, a chapter's note on "cuda" makes its notes on these needless.
GPU_FEATURES = ("triton", "nvml", "tensor-cores", "tf32")
# An estimate of the most that a chapter takes.
GPU_BYTES = 12 * 10**9
VARIABLES = {
    "CUDA_LAUNCH_BLOCKING": "makes every launch wait, which spoils the GPU's timings",
    "STEPWATCH_QUICK": "shortens the experiments, and leaves most timed claims inconclusive",
    "STEPWATCH_SIZE": "overrides the size of experiment that suits this machine",
}


@dataclass
class Checkup:
    """What was found out about this machine.

    `unusable` modules are absent, too old or broken, and a notebook can add the `absent` ones.
    `scopes` names the hardware that is present, and `failure` says why no chapter can start.
    """

    facts: list[tuple[str, str]] = field(default_factory=list)
    advice: list[str] = field(default_factory=list)
    unusable: list[str] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)
    scopes: set[str] = field(default_factory=set)
    failure: str | None = None

    def outlook(self, needs: Needs) -> tuple[str, str]:
        """Return whether a chapter runs, and what it lacks or does differently."""
        lacking = [module for module in needs.modules if module in self.unusable]
        names = ", ".join(map(packages.install_name, lacking))
        if not set(lacking) <= set(self.absent):
            return "no", f"needs {names}"
        if old := packages.too_old(needs.newer, needs.newer):
            return "no", "needs " + ", ".join(packages.requirement(m, needs.newer) for m in old)
        if self.failure:
            return "no", self.failure
        if sys.platform == "win32" and not needs.windows:
            return "no", "needs Linux or macOS; use WSL or Colab"
        if lacking:
            return "not yet", f"its first cell adds {names}"
        skipped = self.scopes if "cuda" in self.scopes else {*self.scopes, *GPU_FEATURES}
        losses = [loss for scope, loss in needs.without.items() if scope not in skipped]
        return ("in part", "; ".join(losses)) if losses else ("in full", "")

    def count(self, *answers: str) -> int:
        """Return how many chapters have one of these outlooks."""
        return len([needs for needs in CHAPTERS.values() if self.outlook(needs)[0] in answers])

    @property
    def running(self) -> int:
        """The number of chapters that can run now."""
        return self.count("in full", "in part")

    def __str__(self) -> str:
        facts = [display.wrapped(f"{name:10}{fact}", " " * 10) for name, fact in self.facts]
        chapters = [("", "Chapter", "Runs", "")]
        for number, needs in enumerate(CHAPTERS.values(), 1):
            chapters.append((f"{number:2}", needs.title, *self.outlook(needs)))
        summary = f"This machine can run {self.running} of the {len(CHAPTERS)} chapters"
        if later := self.count("not yet"):
            summary += f" now, and {later} more with a network"
        advice = "\n".join(map(_bullet, self.advice))
        parts = ["\n".join(facts), display.text_table(chapters), advice, f"{summary}."]
        return "\n\n".join(part for part in parts if part)


def check_machine() -> Checkup:
    found = Checkup()
    python = f"{platform.python_version()} on {platform.system()}, with stepwatch {__version__}"
    found.facts.append(("Python", python))
    _check_packages(found)
    if not set(BASICS) & set(found.unusable):
        _check_hardware(found)
    for name, effect in VARIABLES.items():
        if os.environ.get(name, "") not in ("", "0"):
            found.advice.append(f"{name} is set, and {effect}. Unset it.")
    return found


def _bullet(advice: str) -> str:
    """Wrap the advice's first line. Any others are commands, and stay whole to be copied."""
    sentence, *commands = advice.split("\n")
    return "\n    ".join([display.wrapped(f"- {sentence}", "  "), *commands])


def _check_packages(found: Checkup) -> None:
    found.absent, old = packages.missing(MODULES), packages.too_old(MODULES)
    found.unusable = [module for module in MODULES if module in found.absent or module in old]
    present = [module for module in MODULES if module not in found.absent]
    versions = [f"{packages.install_name(m)} {packages.version_of(m) or ''}" for m in present]
    found.facts.append(("Packages", ", ".join(map(str.strip, versions)) or "none"))
    if found.unusable:
        command = pip_line(found.unusable)
        found.advice.append(f"Some packages are missing or too old. Run:\n{command}")
    for module in (*BASICS, *DATA, "msgspec"):  # Lightning would take as long as all of these.
        try:
            if module not in found.unusable:
                importlib.import_module(module)
        except Exception as error:  # A broken installation can raise anything.
            found.unusable.append(module)
            reason = _first_line(error)
            found.advice.append(f"Importing {module} failed: {reason}. Install it again.")
    if packages.missing(["ipykernel"]):
        found.advice.append("To open the notebooks here, run:\npip install jupyterlab")


def _check_hardware(found: Checkup) -> None:
    import torch

    from stepwatch.measuring import machine, memory
    from stepwatch.teaching import chapter, claims
    from stepwatch.techniques.precision import support

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    free = display.format_bytes(memory.free_memory(torch.device("cpu")))
    cores = f"cores: {machine.usable_cores()}, of which torch uses {torch.get_num_threads()}"
    found.facts.append(("CPU", f"{machine.cpu_name()}; {cores}; {free} free"))
    if device.type == "cuda":
        _check_gpu(found)
    else:
        found.facts.append(("GPU", "none that the chapters can use"))
        if reason := _why_no_gpu():
            found.advice.append(reason)
    if found.failure:
        return
    formats = (f"{name} {support.support_of(name, device)}" for name in ("tf32", "fp16", "bf16"))
    found.facts.append(("Formats", ", ".join(formats)))
    size = chapter.SIZES[chapter.size_suited_to(device)]
    found.facts.append(("Size", f"the chapters' {size} size suits this machine"))
    found.scopes = {scope for scope in claims.SCOPES if claims.has(scope)}


def _check_gpu(found: Checkup) -> None:
    import torch

    from stepwatch.teaching.compiler import why_no_triton

    try:
        # A build that is too new for the card finds it, and fails at its first kernel.
        torch.ones(2, device="cuda").sum().item()
        free, total = torch.cuda.mem_get_info()
    except RuntimeError as error:
        found.failure = "the GPU does not work"
        found.facts.append(("GPU", f"found, but it fails: {_first_line(error)}"))
        found.advice.append(
            "Install a build of torch that suits this card and its driver. To use the CPU "
            "meanwhile, set CUDA_VISIBLE_DEVICES=-1."
        )
        return
    room = f"{display.format_bytes(free)} of {display.format_bytes(total)} free"
    found.facts.append(("GPU", f"{torch.cuda.get_device_name()}; {room}"))
    if free < GPU_BYTES:
        found.advice.append(
            f"The largest experiments may need {GPU_BYTES // 10**9} GB of the GPU's memory. If one "
            "runs out, close other notebooks, or set CUDA_VISIBLE_DEVICES=-1 to use the CPU."
        )
    if reason := why_no_triton():
        found.advice.append(reason)
    if packages.missing(["pynvml"]):
        found.advice.append(f"To read an NVIDIA GPU's utilisation, run:\n{pip_line(['pynvml'])}")


def _why_no_gpu() -> str | None:
    import torch

    has_driver, cuda = shutil.which("nvidia-smi"), torch.version.cuda
    if "CUDA_VISIBLE_DEVICES" in os.environ:
        return "CUDA_VISIBLE_DEVICES is set, and may be hiding a GPU."
    if has_driver and cuda is None:
        return "NVIDIA's driver is here, but this torch is built for CPUs. Install a CUDA build."
    if has_driver:
        return f"torch cannot reach a GPU. Does nvidia-smi list one, for CUDA {cuda}?"
    if "COLAB_RELEASE_TAG" in os.environ:
        return "For a GPU, choose Runtime > Change runtime type."
    return None


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
