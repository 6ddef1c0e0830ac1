"""Rewriting a chapter's links, for its text in a download or on a slide."""

import posixpath
import re
from collections.abc import Callable

# A Linker takes a path in the checkout, and returns a link's URL, or None to leave only its text.
Linker = Callable[[str], str | None]
RELATIVE_LINK = re.compile(
    r"\[([^\]]+)\]\(((?:\.\./[\w/-]+|\w+)\.(?:md|ipynb|json\.gz)(?:#[\w-]+)?)\)"
)
# Colab and JupyterLab name a heading's anchor differently from the site, and from each other.
SECTION_LINK = re.compile(r"\[([^\]]+)\]\(#[\w-]+\)")


def relinked(markdown: str, link: Linker) -> str:
    """A chapter's text, with its links to the rest of the book passed through `link`."""

    def replace(match: re.Match[str]) -> str:
        url = link(posixpath.normpath(f"notebooks/{match[2]}"))
        if url and url.endswith(".json.gz") and "://" not in url:
            return f"{match[1]} (it is at `{url}`)"  # JupyterLab would try to open a link as text.
        return f"[{match[1]}]({url})" if url else match[1]

    return RELATIVE_LINK.sub(replace, SECTION_LINK.sub(r"\1", markdown))
