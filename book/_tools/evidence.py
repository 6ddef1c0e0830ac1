"""The records as Markdown: the evidence page, and each chapter's section on other hardware."""

from collections.abc import Sequence
from html import escape

from book._tools.records import Record
from book._tools.stored import Notebook
from stepwatch.measuring.claims import Claim
from stepwatch.measuring.display import html_table

NOT_MEASURED = '<span class="sw-muted">not yet measured</span>'
OLDER_CODE = '<br><em class="sw-older">† taken with older code</em>'
# A column that shows the gap for as long as no GPU has a record.
NO_GPU: Record = {"hardware": "A CUDA GPU", "gpu": True, "chapters": {}}


def evidence_page(notebooks: Sequence[Notebook], records: Sequence[Record]) -> str:
    parts = []
    for notebook in notebooks:
        parts += [f"## {notebook.title}", claims_table(notebook, _with_gpu_column(records))]
    return "\n\n".join([*parts, "## The runs", _runs_table(records)])


def chapter_section(notebook: Notebook, records: Sequence[Record]) -> str:
    here = (notebook.run or {}).get("hardware")
    others = [
        record
        for record in records
        if record["hardware"] != here and notebook.name in record["chapters"]
    ]
    link = "[evidence page](../book/evidence.md)"
    if not others:
        body = (
            "This chapter has not yet been recorded on any other hardware. "
            f"The {link} says how to add yours."
        )
    else:
        body = f"What other runs found. The {link} has their dates and versions.\n\n"
        body += claims_table(notebook, others)
    return f"## On other hardware\n\n{body}"


def coverage(notebooks: Sequence[Notebook], records: Sequence[Record]) -> str:
    """A table of the hardware that has run each chapter."""
    rows = ["| Hardware | Has run chapters | With torch |", "| --- | --- | --- |"]
    codes = {notebook.name: notebook.code_hash for notebook in notebooks}
    for record in records:
        runs = {name: run for name, run in record["chapters"].items() if name in codes}
        numbers = (f"{int(name[:2])}{'†' * (runs[name]['code'] != codes[name])}" for name in runs)
        versions = sorted({run["versions"]["torch"].partition("+")[0] for run in runs.values()})
        hardware = escape(record["hardware"]) + ("" if record["gpu"] else ", no GPU")
        rows.append(f"| {hardware} | {', '.join(numbers)} | {', '.join(versions)} |")
    table = "\n".join(rows)
    remarks = ["A † marks a run from before the chapter's code last changed."] * ("†" in table)
    on_gpu = {name for record in records if record["gpu"] for name in record["chapters"]}
    if unrun := [f"*{each.title}*" for each in notebooks if each.name not in on_gpu]:
        remarks.append(f"**No GPU has been recorded** for {', '.join(unrun)}.")
    return f"{table}\n\n{' '.join(remarks)}"


def claims_table(notebook: Notebook, records: Sequence[Record]) -> str:
    code = notebook.code_hash
    rows = [["Claim", *(escape(record["hardware"]) for record in records)]]
    for claim in notebook.claims:
        link = f'<a href="../notebooks/{notebook.name}.html#{claim.id}">{escape(claim.text)}</a>'
        about = f' <span class="sw-muted">{claim.kind}, on {claim.hardware}</span>'
        rows.append([link + about, *(_cell(claim.id, notebook.name, code, r) for r in records)])
    columns = f'style="--columns:{len(records)}"'
    return f'<div class="sw-evidence sw-claims" {columns}>{html_table(rows)}</div>'


def _cell(id: str, chapter: str, code: str, record: Record) -> str:
    entry = record["chapters"].get(chapter, {"claims": []})
    claim = next((Claim(**data) for data in entry["claims"] if data["id"] == id), None)
    if claim is None:
        return NOT_MEASURED
    findings = (
        f'<br><span class="sw-muted">{escape(claim.findings)}</span>' if claim.findings else ""
    )
    return claim.badge() + findings + (OLDER_CODE if entry["code"] != code else "")


def _with_gpu_column(records: Sequence[Record]) -> list[Record]:
    return [*records] if any(record["gpu"] for record in records) else [*records, NO_GPU]


def _runs_table(records: Sequence[Record]) -> str:
    rows = [["Hardware", "Chapter", "Date", "Versions"]]
    for record in records:
        for name, entry in record["chapters"].items():
            host = f", with {entry['cpu']}, {entry['cores']} cores" if record["gpu"] else ""
            versions = ", ".join(f"{library} {v}" for library, v in entry["versions"].items())
            cells = (record["hardware"] + host, name, entry["date"][:10], versions)
            rows.append([escape(cell) for cell in cells])
    return f'<div class="sw-evidence">{html_table(rows)}</div>'
