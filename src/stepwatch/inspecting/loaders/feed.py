"""A loader as an endless supply of batches."""

import time
from collections.abc import Iterable, Iterator
from typing import Any

from stepwatch._torch.loaders import setting_of, stop_workers

_END = object()


class Feed(Iterator[Any]):
    """Starts a new epoch whenever one ends. It stops only if the loader has no second epoch."""

    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self._batches: Iterator[Any] | None = None
        self.workers: int = setting_of(loader, "num_workers")
        self.prefetched: int = self.workers * setting_of(loader, "prefetch_factor")

    def __next__(self) -> Any:
        if self._batches is None or (batch := next(self._batches, _END)) is _END:
            self._batches = iter(self.loader)
            batch = next(self._batches)
        return batch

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
        kept = setting_of(self.loader, "persistent_workers") and not persistent_too
        if self._batches is not self.loader and not kept:
            stop_workers(self.loader, self._batches)
        self._batches = None
