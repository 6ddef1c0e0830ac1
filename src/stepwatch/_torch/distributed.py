"""Seeing which process groups a function uses, and the store through which ranks can talk."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any
from unittest.mock import patch

import torch.distributed as dist


def groups_of_several() -> list[Any]:
    """This rank's process groups that hold another rank too. A "fake" one has nobody behind it."""
    if not dist.is_available() or not dist.is_initialized():
        return []
    groups = dist.distributed_c10d._world.pg_map
    return [group for group in groups if group.size() > 1 and dist.get_backend(group) != "fake"]


def default_store() -> Any:
    """The job's key-value store, which is on the host whatever the backend."""
    return dist.distributed_c10d._get_default_store()


def collectives_on(group: Any) -> int:
    """A number that rises whenever this rank starts a collective, from Python or from C++.

    The group's own counter is that of its default backend alone, and "cpu:gloo,cuda:nccl" has two.
    """
    count = 0
    for device in group._device_types:
        with contextlib.suppress(RuntimeError):  # Some backends, such as MPI, do not count.
            count += group._get_backend(device)._get_sequence_number_for_group()
    return count


@contextlib.contextmanager
def noting_messages(used: set[Any]) -> Iterator[None]:
    """Add to `used` each group that sends or receives, which NCCL leaves out of its count."""

    def noting(method: Callable[..., Any]) -> Callable[..., Any]:
        def noted(group: Any, *args: Any, **kwargs: Any) -> Any:
            used.add(group)
            return method(group, *args, **kwargs)

        return noted

    with contextlib.ExitStack() as undo:
        for name in ("send", "recv", "recv_anysource"):
            method = getattr(dist.ProcessGroup, name)
            undo.enter_context(patch.object(dist.ProcessGroup, name, noting(method)))
        yield
