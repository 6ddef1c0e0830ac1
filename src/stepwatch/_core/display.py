"""Numbers and tables as text and as HTML, with only the digits that were measured."""

import contextlib
import math
import sys
import textwrap
import warnings
from collections.abc import Callable, Iterator, Sequence
from html import escape
from typing import Any

DIGITS = 3
Formatter = Callable[[float, int], str]

# Background colours for white text: readable on light and dark pages alike.
BADGE_COLOURS = {"good": "#00704f", "bad": "#b34700", "open": "#5f6670", "even": "#00629b"}


def notebook_shell() -> Any:
    """The running notebook's IPython shell, or None in a script or terminal."""
    ipython = sys.modules.get("IPython")
    shell = ipython.get_ipython() if ipython else None
    return shell if hasattr(shell, "kernel") else None


def show(thing: object) -> None:
    """Display an object richly in a notebook, and print it elsewhere."""
    if notebook_shell():
        from IPython.display import display

        display(thing)
    else:
        print(thing)


def counted(number: int, noun: str) -> str:
    """A number with its noun, such as "1 step" or "1,200 steps"."""
    return f"{number:,} {noun}" if number == 1 else f"{number:,} {noun}s"


def significant(value: float, digits: int = DIGITS) -> str:
    """The value to that many significant digits, with no exponent."""
    if not math.isfinite(value) or value == 0:
        return f"{value:g}"
    rounded = float(f"{value:.{digits}g}")
    decimals = digits - 1 - math.floor(math.log10(abs(rounded)))
    return f"{rounded:,.{max(0, decimals)}f}"


def time_unit(seconds: float) -> tuple[float, str]:
    """The size and name of the unit that suits this duration."""
    for size, name in ((1.0, "s"), (1e-3, "ms"), (1e-6, "µs")):
        if seconds >= 0.9995 * size:
            return size, name
    return 1e-9, "ns"


def format_seconds(seconds: float, digits: int = DIGITS) -> str:
    size, name = time_unit(seconds)
    return f"{significant(seconds / size, digits)} {name}"


def format_ratio(ratio: float, digits: int = DIGITS) -> str:
    if 0.9995 <= ratio < 1.1:  # The leading 1 says nothing, and 1.002 should be as fine as 0.998.
        digits += 1
    return f"{significant(ratio, digits)}×"


def format_share(share: float, digits: int = DIGITS) -> str:
    return f"{share:.{digits - DIGITS}%}"


def format_bytes(count: int) -> str:
    for size, name in ((2**30, "GiB"), (2**20, "MiB"), (2**10, "KiB")):
        if count >= size:
            return f"{significant(count / size)} {name}"
    return f"{count} B"


def format_interval(interval: tuple[float, float], number: Formatter) -> str:
    low, high = interval
    if not math.isfinite(high):
        return "too few samples"
    digits = _digits_for(interval, number)
    return f"{number(low, digits)} to {number(high, digits)}"


def format_value(value: float, interval: tuple[float, float], number: Formatter) -> str:
    return number(value, _digits_for(interval, number))


def format_estimate(value: float, interval: tuple[float, float], number: Formatter) -> str:
    ends = format_interval(interval, number)
    return f"{format_value(value, interval, number)} (95% interval: {ends})"


def _digits_for(interval: tuple[float, float], number: Formatter) -> int:
    """One digit more where the usual ones would hide the interval."""
    low, high = interval
    return DIGITS + 1 if low < high and number(low, DIGITS) == number(high, DIGITS) else DIGITS


def badge(text: str, tone: str) -> str:
    return (
        f'<span class="sw-badge" style="background:{BADGE_COLOURS[tone]};color:#fff;'
        "padding:1px 7px;border-radius:4px;font-size:85%;font-weight:600;"
        f'white-space:nowrap">{escape(text)}</span>'
    )


def text_table(rows: Sequence[Sequence[str]]) -> str:
    """Aligned columns, with control characters spelt out before the cells are measured."""
    rows = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def html_table(rows: Sequence[Sequence[str]]) -> str:
    """A table whose first row is its header. The cells are HTML already."""

    def line(row: Sequence[str], tag: str) -> str:
        cells = (f'<{tag} style="text-align:left;padding:2px 10px">{cell}</{tag}>' for cell in row)
        return f"<tr>{''.join(cells)}</tr>"

    body = "".join(line(row, "td") for row in rows[1:])
    head = line(rows[0], "th")
    return f'<table class="sw-table"><thead>{head}</thead><tbody>{body}</tbody></table>'


def printable(text: str, keep: str = "") -> str:
    """The text with its control characters spelt out, so that a terminal does not obey them."""
    return "".join(c if c.isprintable() or c in keep else ascii(c)[1:-1] for c in text)


def wrapped(text: str, indent: str = "") -> str:
    text = printable(text, keep="\n")
    return textwrap.fill(
        text, 100, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )


@contextlib.contextmanager
def without_warning(start: str) -> Iterator[None]:
    """Hide the warnings that begin with `start`, which the user could do nothing about."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", start)
        yield
