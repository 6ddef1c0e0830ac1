"""The figures that the book's records hold for a claim, for chapters that compare hardware."""

import json
from pathlib import Path
from typing import Any

FORMAT = 1
RECORDS = Path("../book/records")  # from a notebook's folder


def figures_of(id: str, folder: Path = RECORDS) -> dict[str, dict[str, Any]]:
    """By hardware. It is empty outside a checkout, where there are no records."""
    found = {}
    for path in sorted(folder.glob("*.json")):
        record = json.loads(path.read_bytes())
        if record.get("format") != FORMAT:
            raise ValueError(f"{path.name} is not a record of format {FORMAT}. Upgrade stepwatch.")
        for chapter in record["chapters"].values():
            for claim in chapter["claims"]:
                if claim["id"] == id and claim["figures"]:
                    found[record["hardware"]] = claim["figures"]
    return found
