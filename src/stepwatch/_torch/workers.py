"""Inside a `DataLoader` worker: finding out whether a dataset asks which worker it is in."""

from typing import Any

from torch.utils.data._utils import worker


class WatchedInfo:
    """What `get_worker_info()` returns after `watch_worker_info`."""

    def __init__(self, real: Any) -> None:
        self.real = real
        self.was_asked = False

    def __getattr__(self, name: str) -> Any:
        # A worker_init_fn is given its id, and takes the dataset from here to set its share.
        if name in ("id", "dataset"):
            self.was_asked = True
        return getattr(self.real, name)


def watch_worker_info() -> None:
    """Call it in a worker, where it lasts for the life of that process."""
    worker._worker_info = WatchedInfo(worker._worker_info)  # type: ignore[assignment]
