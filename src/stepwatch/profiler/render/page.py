"""The page that holds a run's report, its figures and the user's costly lines."""

from importlib import resources

import jinja2

from stepwatch.profiler.record import WORTH_QUOTING, Cost, Record, by_line


def page_of(record: Record, phases: dict[str, float] | None, report: str) -> str:
    """With no `phases` it has no figures, whose drawing would disturb a run that still goes on."""
    files: dict[str, dict[tuple[int, str], list[tuple[float, Cost]]]] = {}
    for group in by_line(record.costs):
        if (line := group[0].line) and (share := record.share(group)) >= WORTH_QUOTING:
            code = "".join(record.sources.get(line.filename, [])[line.lineno - 1 : line.lineno])
            marks = files.setdefault(line.filename, {})
            marks.setdefault((line.lineno, code or line.code), []).append((share, group[0]))
    picture = ""
    if phases and record.costs:
        from stepwatch.profiler.render.figures import picture_of

        picture = picture_of(record, phases)
    template = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    page: jinja2.Template = jinja2.Template(template, autoescape=True)
    return page.render(script=record.script, report=report, picture=picture, files=files)
