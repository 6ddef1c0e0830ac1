"""The file through which a trial's processes and its supervisors tell each other of changes."""

import json
import os
from typing import Any

VARIABLE = "STEPWATCH_TRIAL"  # inside a protected trial, the folder that holds its journal


def append(folder: str, *event: str | None) -> None:
    with open(f"{folder}/journal", "ab", buffering=0) as file:
        file.write(f"{json.dumps(event)}\n".encode())


class Reader:
    """Follows the journal as it grows. Each line is one event: a JSON list, its kind first."""

    def __init__(self, folder: str) -> None:
        self.descriptor = os.open(f"{folder}/journal", os.O_RDONLY | os.O_CREAT, 0o600)
        self._unfinished = b""

    def new_events(self) -> list[Any]:
        while data := os.read(self.descriptor, 4096):
            self._unfinished += data
        *lines, self._unfinished = self._unfinished.split(b"\n")
        return [json.loads(line) for line in lines]

    def close(self) -> None:
        os.close(self.descriptor)
