"""The difference between two versions of a cell, as HTML."""

import difflib
from html import escape

CONTEXT_LINES = 2


def diff_html(old: str, new: str) -> str:
    """A unified diff. Each line keeps its sign, so that colour is not the only cue."""
    diff = difflib.unified_diff(old.splitlines(), new.splitlines(), n=CONTEXT_LINES, lineterm="")
    rows = []
    for line in list(diff)[3:]:  # The first three name the two files, and the first line's number.
        if line.startswith("@@"):
            rows.append("<span>⋯</span>")
        else:
            tag = {"-": "del", "+": "ins", " ": "span"}[line[0]]
            rows.append(f"<{tag}>{line[0]} {escape(line[1:])}</{tag}>")
    return f'<pre class="sw-diff">{"".join(rows)}</pre>'
