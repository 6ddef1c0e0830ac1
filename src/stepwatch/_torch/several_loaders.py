"""Recognising what joins several loaders: a `zip` of them, and Lightning's `CombinedLoader`."""

import itertools
from typing import Any

from torch.utils.data.dataloader import _BaseDataLoaderIter


def loaders_in_zip(joined: object) -> dict[int, Any]:
    """The loaders' iterators by their places, or nothing if this is no `zip` of a `DataLoader`.

    A `cycle` hides what it repeats, and beside a loader it is taken to repeat another.
    """
    if not isinstance(joined, zip):
        return {}
    iterators = joined.__reduce__()[1]
    if not any(isinstance(each, _BaseDataLoaderIter) for each in iterators):
        return {}
    kinds = _BaseDataLoaderIter, itertools.cycle
    return {place: each for place, each in enumerate(iterators) if isinstance(each, kinds)}


def mode_of_combined(loader: Any) -> str | None:
    """None if this is no `CombinedLoader`. It goes by name, since Lightning has two packages."""
    if any(kind.__name__ == "CombinedLoader" for kind in type(loader).__mro__):
        return getattr(loader, "_mode", None)
    return None
