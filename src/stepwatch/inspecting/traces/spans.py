"""Sets of time intervals, as (count, 2) arrays of whole nanoseconds."""

import numpy as np
from numpy.typing import NDArray

Spans = NDArray[np.int64]
NONE: Spans = np.empty((0, 2), dtype=np.int64)


def union(*parts: Spans) -> Spans:
    """The time that any part covers, sorted and disjoint, as `without` and `within` need it."""
    spans = np.concatenate([NONE, *parts])
    spans = spans[spans[:, 1] > spans[:, 0]]
    if not len(spans):
        return NONE
    spans = spans[np.argsort(spans[:, 0], kind="stable")]
    reach = np.maximum.accumulate(spans[:, 1])
    new = np.concatenate([[True], spans[1:, 0] > reach[:-1]])
    return np.stack([spans[new, 0], reach[np.roll(new, -1)]], axis=1)


def hull(*parts: Spans) -> Spans:
    """From the first start to the last end."""
    spans = np.concatenate([NONE, *parts])
    return np.array([[spans.min(), spans.max()]]) if len(spans) else NONE


def without(spans: Spans, *others: Spans) -> Spans:
    return _outside(union(_outside(spans), *others))


def within(spans: Spans, others: Spans) -> Spans:
    return _outside(union(_outside(spans), _outside(others)))


def total(spans: Spans) -> int:
    return int(lengths(spans).sum())


def lengths(spans: Spans) -> NDArray[np.int64]:
    return spans[:, 1] - spans[:, 0]


def stretches(*parts: Spans) -> Spans:
    """The intervals between one start or end and the next."""
    marks = np.sort(np.concatenate([NONE, *parts]), axis=None)
    between = np.stack([marks[:-1], marks[1:]], axis=1)
    return between[lengths(between) > 0]


def _outside(spans: Spans) -> Spans:
    forever = 2**62 - 1
    gaps = np.concatenate([[-forever], spans.ravel(), [forever]]).reshape(-1, 2)
    return gaps[lengths(gaps) > 0]
