"""The page that holds a run's report, its figures and the user's costly lines."""

from importlib import resources

import jinja2

from stepwatch.profiler.record import Cost, Record
from stepwatch.profiler.render.text import costly_lines


def page_of(record: Record, phases: dict[str, float] | None, report: str) -> str:
    """Return the page. With no `phases` it has no figures, which are slow to draw during a run."""
    # For each file, and each line's number and code: the line's shares, each with its slowest cost.
    files: dict[str, dict[tuple[int, str], list[tuple[float, Cost]]]] = {}
    for line, costs in costly_lines(record):
        indented = "".join(record.sources.get(line.filename, [])[line.lineno - 1 : line.lineno])
        lines = files.setdefault(line.filename, {})
        shares = lines.setdefault((line.lineno, indented or line.code), [])
        shares.append((record.share(costs), costs[0]))
    picture = ""
    if phases and record.costs:
        from stepwatch.profiler.render.figures import picture_of

        picture = picture_of(record, phases)
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    page: jinja2.Template = jinja2.Template(template, autoescape=True)
    return page.render(script=record.script, report=report, picture=picture, files=files)
