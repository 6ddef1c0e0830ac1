"""A loader as an endless supply of batches."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from typing import Any

from stepwatch._torch.loaders import stop_workers


class Feed(Iterator[Any]):
    """Starts a new epoch whenever one ends. It stops only if the loader has no second epoch."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self._batches: Iterator[Any] | None = None

    def __next__(self) -> Any:
        if self._batches is not None:
            with contextlib.suppress(StopIteration):
                return next(self._batches)
        self._batches = iter(self.loader)
        return next(self._batches)

    def first(self) -> tuple[Any, float]:
        """The first batch, and the seconds that it took to come."""
        start = time.perf_counter()
        try:
            return next(self), time.perf_counter() - start
        except StopIteration:
            raise ValueError(
                "The loader is empty: it gave no batch. Check that the dataset has samples, that "
                "drop_last=True does not drop its only batch, and that an iterator is not used up."
            ) from None

    def close(self, persistent_too: bool = False) -> None:
        """Stop the workers that we started, unless the loader is meant to keep them."""
        kept = getattr(self.loader, "persistent_workers", False) and not persistent_too
        if self._batches is not self.loader and not kept:
            stop_workers(self.loader, self._batches)
        self._batches = None
