"""A run's outputs as HTML that is safe to put in a page or on a slide."""

import base64
from collections.abc import Callable, Iterator
from html import escape
from typing import Any

import nh3

from book._tools.evidence.reader_run import plain_output
from book._tools.evidence.views import Shown
from stepwatch.teaching.claims import Claim

# What the helpers' results and pandas' tables are made of.
TAGS = {"b", "br", "code", "div", "i", "li", "ol", "p", "pre", "span", "ul"}
TAGS |= {"table", "tbody", "td", "th", "thead", "tr"}
STYLES = {"background", "border-radius", "color", "font-size", "font-weight", "margin-top"}
STYLES |= {"padding", "text-align", "white-space"}
CLEANER = nh3.Cleaner(
    tags=TAGS,
    attributes={"*": {"class", "style", "colspan", "rowspan"}},
    filter_style_properties=STYLES,
)
# Text with longer lines than the first is set smaller, and with longer than the second smallest.
FULL, WIDE = 80, 100
# The tag of a cell whose figure must keep its colours in dark mode.
PHOTOGRAPH = "photograph"
NO_ALT_TEXT = "A figure that this cell drew in an earlier version of the chapter."


def html_of(shown: Shown, cell: Any, url_of: Callable[[bytes], str]) -> Iterator[tuple[str, str]]:
    """Each output's kind, which is claim, figure, html or text, and its markup.

    `url_of` gives a PNG image its address.
    """
    for output in shown.outputs:
        if isinstance(output, Claim):
            yield "claim", output.html()
            continue
        if shown.run.origin.get("by") != "recorder":
            output = plain_output(output) or {}
        data = output.get("data", {})
        if "image/png" in data:
            alt = cell.metadata.get("mystnb", {}).get("image", {}).get("alt", NO_ALT_TEXT)
            url = url_of(base64.b64decode(data["image/png"]))
            kind = "sw-photograph" if PHOTOGRAPH in cell.metadata.get("tags", []) else "sw-plot"
            yield "figure", f'<img class="{kind} dark-light" alt="{escape(alt)}" src="{url}">'
        elif "text/html" in data:
            yield "html", CLEANER.clean(data["text/html"])
        elif text := output.get("text", data.get("text/plain", "")).rstrip():
            columns = max(map(len, text.splitlines()))
            size = " class=sw-wide" if columns > WIDE else " class=sw-full" * (columns > FULL)
            yield "text", f"<pre{size}>{escape(text)}</pre>"
