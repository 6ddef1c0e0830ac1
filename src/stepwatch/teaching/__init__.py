"""What the chapters are made with: their set-up, claims and `check`."""

from typing import TYPE_CHECKING

from stepwatch._core import lazy

if TYPE_CHECKING:
    from stepwatch.teaching.chapter import start_chapter as start_chapter
    from stepwatch.teaching.exercises import check as check

# Imported on first use, so that a sweep's launcher and supervisors do not each wait for torch.
lazy.export(__name__)
