"""Reading a claim's figures from the book's records of other machines."""

import json
from pathlib import Path
from typing import Any

IN_CHECKOUT = Path("../book/records")  # as seen from the notebooks' folder
IN_WHEEL = Path(__file__).with_name("records")  # as they were when the package was built


def figures_of(claim_id: str, folder: Path | None = None) -> dict[str, dict[str, Any]]:
    """Return the claim's figures on each machine that recorded any, by the hardware's name."""
    folder = folder or (IN_CHECKOUT if IN_CHECKOUT.is_dir() else IN_WHEEL)
    figures = {}
    for path in sorted(folder.glob("*.json")):
        record = json.loads(path.read_bytes())
        if record.get("format") != 1:
            raise ValueError(f"{path.name} is not a record of format 1. Upgrade stepwatch.")
        for chapter in record["chapters"].values():
            for claim in chapter["claims"]:
                if claim["id"] == claim_id and claim["figures"]:
                    figures[record["hardware"]] = claim["figures"]
    return figures
