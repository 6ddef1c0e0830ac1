"""A deck's Markdown file, cut into its slides."""

import re
from dataclasses import dataclass
from pathlib import Path

from book._tools.checkout import DECKS, BookError


@dataclass(frozen=True)
class Slide:
    """`body` and `notes` are Markdown. `place` names the slide in errors."""

    title: str
    body: str
    notes: str
    place: str

    @property
    def is_prediction(self) -> bool:
        return "@predict" in self.body.splitlines()


def read_deck(root: Path, chapter: str) -> list[Slide]:
    """Each heading begins a slide, and a line `Notes:` begins what the speaker alone sees."""
    path = DECKS / f"{chapter}.md"
    if not (root / path).is_file():
        raise BookError(f"The chapter {chapter} has no slides. Write them in {path}.")
    # The first slide, which has the chapter's title, is the only one under a single #.
    _, *sections = re.split(r"(?:\A#|^##) ", (root / path).read_text("utf-8-sig"), flags=re.M)
    slides = []
    for number, section in enumerate(sections, 1):
        shown, _, notes = section.partition("\nNotes:")
        title, _, body = shown.partition("\n")
        place = f"{path.as_posix()}, slide {number}"
        if not notes.strip():
            raise BookError(f"{place} has no notes. Add them after a line that begins 'Notes:'.")
        slides.append(Slide(title.strip(), body.strip(), notes.strip(), place))
    if not any(slide.is_prediction for slide in slides):
        raise BookError(f"{path} does not ask the chapter's prediction. Add a slide with @predict.")
    return slides
