"""One thing that costs time, and how it is worded."""

import math
import tomllib
from dataclasses import astuple, dataclass, replace
from html import escape
from importlib import resources

from stepwatch._core import display, reports
from stepwatch._core.call_stack import Line
from stepwatch.profiler.record import Cost, Record, by_line

LARGEST_GAIN = 20  # Beyond this, the figure would be all noise.
# A fix can beat Amdahl's law, since a step that nothing interrupts keeps its caches warm and its
# threads awake. So a ceiling takes the cost to be this much larger, and the rest this much faster.
HIDDEN_COST, UNDISTURBED = 1.1, 1.3
WORDS = tomllib.loads(resources.files(__package__).joinpath("findings.toml").read_text("utf-8"))


@dataclass(frozen=True)
class Finding:
    """One thing that costs time."""

    kind: str  #: One of :ref:`the kinds <kinds-of-finding>`, such as ``"data"`` or ``"host"``.
    evidence: str  #: What was measured.
    #: A ceiling: how much faster a step can get if this costs nothing. None for the kinds whose
    #: cost is spread over other lines, where no ceiling would hold. In a diagnosis, a cost that it
    #: has timed by experiment has that figure, with no margin.
    max_speedup: float | None
    advice: str  #: The next thing to try.
    chapter: str  #: The title of the chapter that explains it.
    filename: str | None = None  #: The innermost file on the stack that is yours, or None.
    lineno: int | None = None  #: The line in it, or None.
    code: str = ""  #: That line's text.
    function: str = ""  #: The library function that it had called, if any.
    #: Its estimated share of the time, by which findings are ranked. None if that is not known.
    share: float | None = None


def finding(
    name: str, share: float | None, blame: list[Cost] | Line | Record | None, **figures: object
) -> Finding:
    """The one that findings.toml words under this name, for a cost of this share of the time.

    It is placed at the slowest of some costs, at a line, or at its pattern in a record's source.
    """
    words, function = WORDS[name], ""
    if isinstance(blame, Record):
        blame = blame.line_with(words["line"]) if "line" in words else None
    elif isinstance(blame, list):
        slowest = by_line(blame)[0][0] if blame else None
        blame, function = (slowest.line, slowest.function) if slowest else (None, "")
    evidence, advice = (words[it].format(share=share, **figures) for it in ("evidence", "advice"))
    has_ceiling = share is not None and words.get("ceiling", False)
    gain = gain_of(share or 0) if has_ceiling else None
    filename, lineno, code = astuple(blame)[:3] if blame else (None, None, "")
    kind, chapter = words.get("kind", name), words["chapter"]
    return Finding(kind, evidence, gain, advice, chapter, filename, lineno, code, function, share)


def gain_of(share: float) -> float:
    """Amdahl's law. No share is measured to better than a thousandth."""
    return 1 / max(1 - share, 0.001)


def with_safe_ceiling(found: Finding, samples: int) -> Finding:
    """From the top of the share's 95% interval (Wilson's), with room for the rest to speed up."""
    if found.max_speedup is None or found.share is None:
        return found
    share, spread = min(found.share, 1), 4 / samples
    margin = math.sqrt(spread * share * (1 - share) + spread**2 / 4)
    highest_share = (share + spread / 2 + margin) / (1 + spread)
    return replace(found, max_speedup=UNDISTURBED * gain_of(HIDDEN_COST * highest_share))


def listed(findings: list[Finding]) -> reports.Marked:
    lines, items = [], ""
    for number, each in enumerate(findings, 1):
        head, code = f"{each.kind}{_gain(each)}", each.code
        place = Line(each.filename, each.lineno or 0, code=code).place if each.filename else ""
        where = ", in ".join(filter(None, [place, each.function]))
        where = where and f": {where}"
        advice = f'{each.advice} See the chapter "{each.chapter}".'
        lines += [f"{number}. {head}{where}", *[f"       {code[:90]}"] * bool(code)]
        lines.append(display.wrapped(f"   {each.evidence} {advice}", indent="   "))
        items += f"<li><b>{escape(head)}</b>{escape(where)}"
        items += f'<pre style="white-space:pre-wrap">{escape(code)}</pre>' if code else "<br>"
        items += f"{escape(each.evidence)} {escape(advice)}</li>"
    return reports.Marked("\n".join(lines), f"<ol>{items}</ol>")


def _gain(found: Finding) -> str:
    """By Amdahl's law, for a cost that stands apart from the rest of the step."""
    if found.max_speedup is None:
        return ""
    gain = found.max_speedup if found.share is None else gain_of(found.share)
    if gain < 1.05:
        return ", little to gain"
    if gain > LARGEST_GAIN:
        return ", nearly all of the time"
    return f", about {gain:.1f}× if it were free"
