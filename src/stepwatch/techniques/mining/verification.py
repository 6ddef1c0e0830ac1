"""Verifying, once for each kind of call, that the second pass gives the first pass's outputs."""

from collections.abc import Sequence

import torch
from torch import Tensor

from stepwatch._torch import operators
from stepwatch._torch.autograd import graph_of, leaves_of
from stepwatch.techniques.mining.refusals import TWICE

# A second pass uses other kernels, and TF32 or half precision rounds them differently.
TOLERANCE = 0.05


class Agreement:
    """Compares the picked rows' outputs in the two passes, without making the host wait."""

    def __init__(self, first: Sequence[Tensor], second: Sequence[Tensor]) -> None:
        pairs = [(a.float(), b.detach().float()) for a, b in zip(first, second, strict=True)]
        differs = torch.stack([(a - b).norm() > TOLERANCE * a.norm() for a, b in pairs]).any()
        # Where every row has the same output, as behind a zeroed head, mixing would not show.
        rows_vary = torch.stack([(a != a[:1]).any() for a, _ in pairs]).any()
        flags = torch.stack([differs, rows_vary | (len(first[0]) == 1)])
        self._flags = flags if flags.is_meta else flags.to("cpu", non_blocking=flags.is_cuda)
        self._copied = None
        if flags.is_cuda:
            self._copied = torch.cuda.current_stream(flags.device).record_event()

    def is_ready(self) -> bool:
        return self._copied is None or self._copied.query()

    def check(self) -> bool:
        """Raise if the passes differ. Otherwise, return whether their agreement is conclusive."""
        # The flags are on the host, so this is no sync, and no part of a watched step.
        with operators.unwatched():
            if type(self._flags) is not Tensor or self._flags.is_meta:  # It has no values.
                return True
            differs, is_conclusive = self._flags.tolist()
        if differs:
            raise RuntimeError(
                f"{TWICE}, and those rows got other outputs than at first. So the model mixes its "
                "rows, or its first dimension is not the samples (batch_first=False?), or an input "
                "that all the rows share happens to have as many rows as the batch. Mine a part of "
                "the model that treats each row alone, and keep a shared input as a buffer."
            )
        return bool(is_conclusive)


class Notes:
    """The last picked rows, and which kinds of call are verified. A copy of it starts empty."""

    def __init__(self) -> None:
        self.picked: Tensor | None = None
        self._verified: set[object] = set()
        self._inconclusive: set[object] = set()
        self._pending: dict[object, Agreement] = {}

    def needs_verifying(self, kind: object) -> bool:
        if kind in self._verified or kind in self._pending:
            return False
        # A second try would add operators to a graph's warm-up, whose runs have to be alike.
        return not (kind in self._inconclusive and operators.is_watched())

    def verify(
        self, kind: object, first: list[Tensor], second: list[Tensor], sources: list[Tensor]
    ) -> None:
        """Check that the `second` outputs are the `first`, and depend only on the `sources`."""
        known = set(map(id, sources))
        for before, after in zip(first, second, strict=True):
            if before.shape != after.shape:
                raise ValueError(
                    f"On {len(before)} rows the model gave an output of shape {tuple(after.shape)},"
                    f" not {tuple(before.shape)}, so it mixes its rows. Mine a part that does not."
                )
            if any(id(leaf) not in known for leaf in leaves_of(graph_of(after))):
                raise ValueError(
                    "The model uses a tensor that needs a gradient and is neither an argument nor "
                    "one of its parameters, so mining would give it none. Make it one of the two."
                )
        self._pending[kind] = Agreement(first, second)
        self.collect_results()

    def collect_results(self) -> None:
        """Take in the comparisons that have come back from the device, and raise if one failed."""
        for kind, agreement in list(self._pending.items()):
            if agreement.is_ready():
                del self._pending[kind]  # first, so that a failure is reported only once
                outcome = self._verified if agreement.check() else self._inconclusive
                outcome.add(kind)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return Notes, ()
