"""What the chapters are made with: claims, exercise checks and working models."""

from typing import TYPE_CHECKING

from stepwatch.measuring import lazy

# Imported on first use, so that a sweep's launcher and supervisors do not each wait for torch.
if TYPE_CHECKING:
    from stepwatch.measuring import claims
    from stepwatch.teaching.chapter import start_chapter
    from stepwatch.teaching.exercises import check
else:
    _HOMES = {
        "check": "teaching.exercises",
        "claims": "measuring.claims",
        "start_chapter": "teaching.chapter",
    }
    __getattr__ = lazy.getter(globals(), _HOMES)

__all__ = ["check", "claims", "start_chapter"]
