"""The figures that the book's records hold for a claim, for chapters that compare hardware."""

import json
from pathlib import Path
from typing import Any

FORMAT = 1
IN_CHECKOUT = Path("../book/records")  # from a notebook's folder
IN_WHEEL = Path(__file__).with_name("records")


def figures_of(id: str, folder: Path | None = None) -> dict[str, dict[str, Any]]:
    """By hardware. Outside a checkout, they are those from when the package was built."""
    folder = folder or (IN_CHECKOUT if IN_CHECKOUT.is_dir() else IN_WHEEL)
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
