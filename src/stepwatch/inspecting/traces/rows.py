"""Events of one kind as columns, so that no question about them needs a loop in Python."""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from stepwatch.inspecting.traces.spans import Spans

NO_LINK = -1


def numbered(values: Sequence[Hashable], numbers: dict[str, int]) -> NDArray[np.int64]:
    """Each value's number in `numbers`, to which any new text is added."""
    table = {each: numbers.setdefault(str(each), len(numbers)) for each in dict.fromkeys(values)}
    return np.fromiter(map(table.__getitem__, values), np.int64, len(values))


@dataclass(frozen=True)
class Rows:
    """Some events, with one array for each field."""

    texts: list[str]  # which `names` and `places` index
    names: NDArray[np.int64]
    places: NDArray[np.int64]  # a thread on the host, or else a device
    links: NDArray[np.int64]  # the number that a launch shares with the work that it launched
    spans: Spans

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, rows: NDArray[Any]) -> "Rows":
        return Rows(self.texts, *(column[rows] for column in self._columns()))

    def __add__(self, other: "Rows") -> "Rows":
        pairs = zip(self._columns(), other._columns(), strict=True)
        return Rows(self.texts, *map(np.concatenate, pairs))

    def match(self, pattern: str) -> NDArray[np.bool_]:
        """Whether each event's name has the pattern. Each distinct name is searched once."""
        search, matches = re.compile(pattern).search, np.zeros(len(self.texts), bool)
        for number in np.flatnonzero(np.bincount(self.names)).tolist():
            matches[number] = search(self.texts[number]) is not None
        return matches[self.names]

    def named(self, pattern: str) -> "Rows":
        return self[self.match(pattern)]

    def linked_to(self, others: "Rows") -> NDArray[np.bool_]:
        return _among(self.links, others.links[others.links != NO_LINK])

    def same_place_as(self, others: "Rows") -> "Rows":
        """The events on a thread or a device that one of the others is on."""
        return self[_among(self.places, others.places)]

    def _columns(self) -> tuple[NDArray[np.int64], ...]:
        return self.names, self.places, self.links, self.spans


def _among(values: NDArray[np.int64], others: NDArray[np.int64]) -> NDArray[np.bool_]:
    """`np.isin`, but several times as fast for scattered numbers."""
    others = np.sort(others)
    return np.searchsorted(others, values, "right") > np.searchsorted(others, values, "left")
