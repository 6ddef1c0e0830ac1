"""A chapter's notebook with its stored outputs: reading, checking and replacing them."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import nbformat

from book._tools import first_cell
from book._tools.checkout import BookError, check_format, write_atomically
from book._tools.fingerprint import code_hash, digest
from stepwatch.measuring import claims
from stepwatch.teaching import chapter

STAMP_FORMAT = 1
ABSOLUTE_PATH = re.compile(r"(?:(?<![\w./<~)\]-])|(?<=file://))/[\w.-]+/[\w.-]+|\b[A-Za-z]:\\+\w+")
PYTHON_WARNING = re.compile(r":\d+: \w*Warning: ")


class Notebook:
    """`source` names the file in errors. `code_cells` leaves out the cell that sets it up."""

    def __init__(self, content: bytes, source: Path) -> None:
        self.source = source
        try:
            self.node = nbformat.reads(content.decode("utf-8-sig"), as_version=4)
            self.code_cells = [cell for cell in self.body if cell.cell_type == "code"]
        except (ValueError, AttributeError, KeyError, nbformat.ValidationError) as error:
            raise BookError(f"{source} is not a valid notebook: {error}. Restore it.") from None

    @classmethod
    def read(cls, path: Path) -> "Notebook":
        try:
            return cls(path.read_bytes(), path)
        except OSError as error:
            raise BookError(f"Cannot read {path}: {error.strerror}. Check the path.") from None

    def write(self, path: Path) -> None:
        write_atomically(path, self.content)

    @property
    def content(self) -> bytes:
        return f"{nbformat.writes(self.node)}\n".encode()

    @property
    def body(self) -> list[Any]:
        """Every cell but the one that sets the notebook up."""
        return [cell for cell in self.node.cells if not first_cell.is_one(cell)]

    def open_with(self, cell: Any) -> None:
        self.node.cells = [cell, *self.body]

    @property
    def exercises(self) -> list[tuple[Any, Any]]:
        """Each exercise's cell, and the one after it with the hint and the solution."""
        pairs = itertools.pairwise(self.node.cells)
        return [pair for pair in pairs if "exercise" in pair[0].metadata.get("tags", [])]

    @property
    def prose(self) -> str:
        return "\n\n".join(cell.source for cell in self.node.cells if cell.cell_type == "markdown")

    @property
    def name(self) -> str:
        return self.source.stem

    @property
    def title(self) -> str:
        heading = re.search(r"^# (.+)", self.prose, re.MULTILINE)
        return heading[1] if heading else self.name

    @property
    def code_hash(self) -> str:
        try:
            return code_hash(cell.source for cell in self.code_cells)
        except SyntaxError as error:
            raise BookError(f"{self.source} has a cell that is not valid Python: {error}") from None

    @property
    def claims(self) -> list[claims.Claim]:
        carried = self._carried(claims.MIME_TYPE, claims.FORMAT)
        return [claims.Claim(**{key: it[key] for key in it if key != "run"}) for it in carried]

    @property
    def runs_of_claims(self) -> set[str | None]:
        return {data.get("run") for data in self._carried(claims.MIME_TYPE, claims.FORMAT)}

    @property
    def run(self) -> dict[str, Any] | None:
        """What `start_chapter` said of the machine that made the outputs."""
        return next(self._carried(chapter.MIME_TYPE, chapter.FORMAT), None)

    @property
    def is_current(self) -> bool:
        """Whether the recorder made these very outputs from the code that the cells now hold."""
        return not any(self._stamp_problems())

    def stamp(self) -> None:
        self.node.metadata["stepwatch"] = {
            "format": STAMP_FORMAT,
            "code": self.code_hash,
            "outputs": self._outputs_hash(),
        }

    def take_outputs(self, executed: "Notebook") -> None:
        """Copy in the outputs of a run of the same code, and keep this notebook's prose."""

        def with_code(notebook: Notebook) -> list[Any]:
            nothing = code_hash([])
            return [cell for cell in notebook.code_cells if code_hash([cell.source]) != nothing]

        for cell in self.code_cells:
            cell.outputs, cell.execution_count = [], None
        for cell, ran in zip(with_code(self), with_code(executed), strict=True):
            cell.outputs, cell.execution_count = ran.outputs, ran.execution_count
        self.stamp()

    def problems(self) -> Iterator[str]:
        """Each reason why these outputs are not fit to publish."""
        yield from self._stamp_problems()
        if not self.claims:
            yield "it has no claim"
        if self.run is None:
            yield "it does not say where its outputs came from; call start_chapter() at the top"
        elif self.run["quick"]:
            yield "its outputs were made at the quick size; record it"
        for claim in self.claims:
            if claim.contradicted:
                yield f"its outputs contradict {claim.id}; mend the text or the claim's scope"
        for number, cell in enumerate(self.code_cells, 1):
            for output in cell.outputs:
                text = _text_of(output)
                if output.output_type == "error":
                    yield f"code cell {number} holds an error: {output.ename}"
                elif output.get("name") == "stderr" or PYTHON_WARNING.search(text):
                    yield f"code cell {number} holds a warning: {text.strip()[:200]}"
                if path := ABSOLUTE_PATH.search(text):
                    yield f"code cell {number} holds an absolute path: {path[0]}"

    def _stamp_problems(self) -> Iterator[str]:
        stamp = self.node.metadata.get("stepwatch")
        if stamp is None:
            yield "it has never been recorded; record it"
            return
        check_format(stamp.get("format"), STAMP_FORMAT, self.source)
        if stamp.get("code") != self.code_hash:
            yield "its outputs were made by other code than the cells now hold; record it"
        elif stamp.get("outputs") != self._outputs_hash():
            yield "its outputs have changed since it was recorded; restore them, or record it"

    def _outputs_hash(self) -> str:
        return digest([_text_of(output) for cell in self.code_cells for output in cell.outputs])

    def _carried(self, mime_type: str, supported: int) -> Iterator[dict[str, Any]]:
        for cell in self.code_cells:
            for output in cell.outputs:
                if data := dict(output.get("data", {}).get(mime_type, {})):
                    check_format(data.pop("format", None), supported, self.source)
                    yield data


def duplicate_ids(notebooks: Sequence[Notebook]) -> list[str]:
    counts = Counter(claim.id for notebook in notebooks for claim in notebook.claims)
    return sorted(id for id, count in counts.items() if count > 1)


def adopt_outputs(path: Path, executed: Notebook) -> str:
    """Store a run's outputs in the chapter at `path` where that is right, and say what was done."""
    # Read afresh: the prose may have been edited while the run went on.
    current = Notebook.read(path)
    if current.code_hash != executed.code_hash:
        return "outputs not stored, since the code has changed since the run"
    old, new = current.run, executed.run
    if current.is_current and old and new:
        if old["gpu"] and not new["gpu"]:
            return f"kept the outputs from {old['hardware']}, since the code has not changed"
        if old["gpu"] == new["gpu"] and old["date"] > new["date"]:
            return "kept the stored outputs, which are newer"
    current.take_outputs(executed)
    current.write(path)
    return "outputs stored"


def _text_of(output: Any) -> str:
    data = output.get("data", {})
    pieces = [data[kind] for kind in sorted(data) if kind.startswith("text/")]
    return "\n".join([output.get("text", ""), *output.get("traceback", []), *pieces])
