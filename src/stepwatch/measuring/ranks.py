"""Keeping the ranks of a distributed job in step while they measure together."""

import contextlib
import hashlib
import json
import time
from collections.abc import Iterable
from typing import Any, Self

import torch.distributed as dist

from stepwatch._core.arguments import check_count
from stepwatch._torch import distributed

# A waiting rank sleeps for this share of its wait so far, so it wakes soon after the last arrives.
SLEEP_SHARE = 0.02
MAX_SLEEP_SECONDS = 0.01


def checked_ranks(ranks: Iterable[int]) -> tuple[int, ...]:
    """The ranks in order, or an error if this process could not measure with them."""
    if not isinstance(ranks, Iterable):
        raise TypeError(
            f"ranks must list the ranks that measure together, such as range(world_size), and is "
            f"{ranks!r}. For a process group, pass dist.get_process_group_ranks(group)."
        )
    listed = sorted({check_count(rank, "Each of ranks", 0) for rank in ranks})
    own, size = 0, 1
    if dist.is_available() and dist.is_initialized():
        own, size = dist.get_rank(), dist.get_world_size()
    if own not in listed or listed[-1] >= size:
        raise ValueError(
            f"ranks is {listed}, and this process is rank {own} of {size}. List only ranks of "
            "this job, with this one among them, and call init_process_group first."
        )
    return tuple(listed)


class RankGroup:
    """The ranks that must make the same calls, because those calls communicate.

    Unless its ranks are given, the group is this process alone until it is seen to communicate. So
    one rank can still time something while the others get on with their work.

    The ranks talk through the job's store. A collective of ours would need a device under NCCL,
    and could pair up with one of the user's on a rank that had fallen out of step.
    """

    def __init__(self, ranks: Iterable[int] | None = None) -> None:
        self.ranks: tuple[int, ...] = ()  # empty while this process is alone
        self.is_detecting = False
        self._given_ranks = None if ranks is None else checked_ranks(ranks)
        self._detection = contextlib.ExitStack()
        self._collectives_before: dict[Any, int] = {}
        self._messaged_groups: set[Any] = set()
        self._exchanges = 0

    def __enter__(self) -> Self:
        if self._given_ranks is not None:
            if len(self._given_ranks) > 1:
                self._join(self._given_ranks)
        elif groups := distributed.groups_of_several():
            for group in groups:
                self._collectives_before[group] = distributed.collectives_on(group)
            self._detection.enter_context(distributed.noting_messages(self._messaged_groups))
            self.is_detecting = True
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        self._detection.close()
        if error is not None:
            # The store may be what failed, and the first error is the one to show.
            with contextlib.suppress(RuntimeError):
                self.join_if_communicated()
                if self.ranks:
                    failure = f"Rank {self._rank} raised {type(error).__name__}: {error}"
                    self._store.compare_set("failure", "", failure)
        elif self.ranks:
            self._store.set(f"left/{self._rank}", "yes")
            if self._rank == 0:  # It may host the store, which would go when its script ends.
                self._wait_for("left")

    def join_if_communicated(self) -> bool:
        """Join the ranks that this one has communicated with. True if that has just happened."""
        if not self.is_detecting:
            return False
        memberships, partners = [], set[int]()
        for group in distributed.groups_of_several():
            members = dist.get_process_group_ranks(group)
            memberships.append(members)
            before = self._collectives_before.get(group, 0)
            if distributed.collectives_on(group) != before or group in self._messaged_groups:
                partners.update(members)
        if not partners:
            return False
        # A rank in two groups ties together the ranks of both, and their other partners too.
        smallest = min((members for members in memberships if partners <= set(members)), key=len)
        self._detection.close()
        self.is_detecting = False
        self._join(tuple(sorted(smallest)))
        return True

    def all_gather(self, value: Any) -> list[Any]:
        """Each rank's value, in the order of the ranks. It must be one that JSON can hold."""
        if not self.ranks:
            return [value]
        self._exchanges += 1
        if self._exchanges > 2:  # Every rank has read that value, since it has written the next.
            self._store.delete_key(f"{self._exchanges - 2}/{self._rank}")
        self._store.set(f"{self._exchanges}/{self._rank}", json.dumps(value))
        keys = self._wait_for(str(self._exchanges))
        return [json.loads(text) for text in self._store.multi_get(keys)]

    def all_max(self, *values: float) -> list[float]:
        """For each of the values, the largest that any rank has."""
        return [max(column) for column in zip(*self.all_gather(values), strict=True)]

    def check_same(self, argument: str, value: Any) -> None:
        """Raise on every rank unless all were given the same value for this argument."""
        values = self.all_gather(value)
        if any(other != values[0] for other in values):
            raise ValueError(
                f"Ranks {list(self.ranks)} measure together, and differ in their {argument}: "
                f"{values}. Pass the same arguments on each."
            )

    def _join(self, ranks: tuple[int, ...]) -> None:
        store, self._rank = distributed.default_store(), dist.get_rank()
        name = f"stepwatch/ranks/{hashlib.sha256(repr(ranks).encode()).hexdigest()[:16]}"
        # Each rank counts the times that this group has formed, so each time has its own keys.
        number = store.add(f"{name}/formed/{self._rank}", 1)
        self._store = dist.PrefixStore(f"{name}/{number}", store)
        self._timeout = store.timeout.total_seconds()
        self.ranks = ranks

    def _wait_for(self, topic: str) -> list[str]:
        """Return once every rank has written its key on this topic, and give those keys.

        The store's own wait could not hear of a failure, and a file store's wakes up to 10 ms
        late, which the other ranks would then time as part of their next collective.
        """
        keys, start = [f"{topic}/{rank}" for rank in self.ranks], time.monotonic()
        while not self._store.check(keys):
            if self._store.check(["failure"]) and not self._store.check(keys):
                raise RuntimeError(
                    "Another rank stopped measuring, so this one cannot go on. "
                    f"{self._store.get('failure').decode()}"
                )
            waited = time.monotonic() - start
            if waited > self._timeout:
                absent = [rank for rank in self.ranks if not self._store.check([f"{topic}/{rank}"])]
                raise RuntimeError(
                    f"Ranks {list(self.ranks)} have to make the same calls, and ranks {absent} did "
                    f"not answer within the job's timeout of {self._timeout:g} s. Measure on all "
                    "of them, or pass ranks= with those that take part."
                )
            time.sleep(min(SLEEP_SHARE * waited, MAX_SLEEP_SECONDS))
        return keys
