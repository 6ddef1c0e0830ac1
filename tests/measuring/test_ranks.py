"""Measuring under torch.distributed. One job of four ranks plays each scene, and tests read it."""

import datetime
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import stepwatch as sw
from stepwatch._torch import distributed
from stepwatch.measuring import clock

RANKS = 4
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs fork and Linux's loopback")


class Rank:
    """Each rank's clock runs at its own pace, so ranks that chose alone would choose apart."""

    def __init__(self, rank):
        self.rank, self.now, self.calls = rank, 0.0, []
        self.pair, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
        self.across, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])

    def work(self, name="", seconds=0.0005):
        self.calls.append(name)
        self.now += seconds * (1 + self.rank)

    def reduce(self, name="", seconds=0.0005, group=None):
        self.work(name, seconds)
        dist.all_reduce(torch.ones(1), group=group)

    def measure(self, fn, **options):
        found = sw.measure(fn, **{"seconds": 0.05} | options)
        kinds = [notice.kind for notice in found.notices]
        return {"median": found.median, "where": found.where, "notices": kinds}


def ddp_step(own):
    model = nn.parallel.DistributedDataParallel(nn.Linear(4, 4))

    def step():
        own.work()
        model(torch.ones(2, 4)).sum().backward()

    return own.measure(step, peak_memory=True)


def variants(own):
    found = sw.compare(
        {"talks": lambda: own.reduce("talks", 0.001), "silent": lambda: own.work("silent")},
        seconds=0.1,
    )
    return {"speedup": found["silent"].speedup}


def slowing(own):
    def step():
        has_slowed = own.rank == 1 and len(own.calls) > 100
        own.reduce(seconds=0.05 if has_slowed else 0.00005)

    return own.measure(step, seconds=0.2)


def accumulating(own, every=4, seconds=0.0005):
    def step():
        own.work(seconds=seconds)
        if len(own.calls) % every == 0:
            dist.all_reduce(torch.ones(1))

    return own.measure(step, seconds=0.2)


def accumulating_slowly(own):
    return accumulating(own, every=8, seconds=0.004)


def one_rank_alone(own):
    return own.measure(own.work) if own.rank == 0 else {}


def one_pair_alone(own):
    return own.measure(lambda: own.reduce(group=own.pair)) if own.rank > 1 else {}


def a_grid_of_groups(own):
    return own.measure(lambda: (own.reduce(group=own.pair), own.reduce(group=own.across)))


def messages_that_are_not_counted(own):
    def step():
        own.work()
        (dist.recv if own.rank % 2 else dist.send)(torch.ones(1), own.rank ^ 1)

    with mock.patch.object(distributed, "collectives_on", return_value=0):  # as under NCCL
        return own.measure(step)


def named_ranks(own):
    return own.measure(own.work, ranks=[0, 2]) if own.rank in (0, 2) else {}


def failing(own):
    def step():
        own.reduce()
        if own.rank == 2:
            raise KeyError("no such batch")

    return own.measure(step)


def other_budgets(own):
    return own.measure(own.reduce, seconds=1 + own.rank)


def nobody_answers(own):
    store = distributed.default_store()
    store.set_timeout(datetime.timedelta(seconds=0.05))
    try:
        return own.measure(own.work, ranks=[0, 3]) if own.rank == 0 else {}
    finally:
        store.set_timeout(datetime.timedelta(seconds=60))


def precision(own):
    torch.manual_seed(0)

    def loss_fn(outputs, targets):
        own.reduce(seconds=0.002)
        return outputs.float().sum() * 4**own.rank  # Alone, each would settle at its own scale.

    model, batch = nn.Linear(4, 4), torch.ones(2, 4)
    found = sw.compare_precision(model, loss_fn, batch, modes=["fp16"], seconds=0.1)
    return {"scale": found["fp16"].loss_scale}


SCENES = [
    ddp_step,
    variants,
    slowing,
    accumulating,
    accumulating_slowly,
    one_rank_alone,
    one_pair_alone,
    a_grid_of_groups,
    messages_that_are_not_counted,
    named_ranks,
    failing,
    other_budgets,
    nobody_answers,
    precision,
]


def play(rank, folder):
    store, timeout = (folder / "store").as_uri(), datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", store, timeout, RANKS, rank)
    own, outcomes = Rank(rank), {}
    clock.time = SimpleNamespace(perf_counter=lambda: own.now, get_clock_info=time.get_clock_info)
    for scene in SCENES:
        own.calls = []
        try:
            outcome = scene(own)
        except (KeyError, RuntimeError, ValueError) as error:
            outcome = {"error": str(error)}
        outcomes[scene.__name__] = outcome | {"calls": own.calls}
        dist.barrier()
    (folder / f"{rank}.json").write_text(json.dumps(outcomes))


@pytest.fixture(scope="module")
def played(tmp_path_factory):
    """Gives each rank's outcome of a scene."""
    folder = tmp_path_factory.mktemp("ranks")
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    env["CUDA_VISIBLE_DEVICES"] = ""
    subprocess.run([sys.executable, __file__, folder], env=env, check=True, timeout=600)
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(RANKS)]
    return lambda scene: [outcomes[scene.__name__] for outcomes in ranks]


def agreed(outcomes):
    assert all(outcome == outcomes[0] for outcome in outcomes)
    assert "error" not in outcomes[0]
    return outcomes[0]


@pytest.mark.parametrize(
    ("scene", "seconds"),
    [
        (ddp_step, 0.002),
        (accumulating, 0.002),
        (accumulating_slowly, 0.016),
        (a_grid_of_groups, 0.004),
        (messages_that_are_not_counted, 0.002),
    ],
)
def test_ranks_make_the_same_calls_and_get_the_slowest_ranks_time(played, scene, seconds):
    outcome = agreed(played(scene))
    assert outcome["median"] == pytest.approx(seconds)
    assert outcome["where"].endswith("on the slowest of 4 ranks")


def test_variants_run_in_the_same_order_on_every_rank(played):
    assert agreed(played(variants))["speedup"] == pytest.approx(2)


def test_all_begin_again_when_one_rank_turns_slow(played):
    outcome = agreed(played(slowing))
    assert outcome["median"] == pytest.approx(0.1)
    assert "drift" in outcome["notices"]


def test_one_rank_can_time_what_does_not_communicate(played):
    outcome = played(one_rank_alone)[0]
    assert outcome["median"] == pytest.approx(0.0005)
    assert "slowest" not in outcome["where"]


def test_only_the_ranks_that_take_part_have_to_measure(played):
    assert agreed(played(one_pair_alone)[2:])["median"] == pytest.approx(0.002)
    assert agreed(played(named_ranks)[::2])["median"] == pytest.approx(0.0015)


def test_an_error_on_one_rank_reaches_the_others(played):
    errors = [outcome["error"] for outcome in played(failing)]
    assert errors.pop(2) == "'no such batch'"
    assert all("Rank 2 raised KeyError: 'no such batch'" in error for error in errors)


def test_different_arguments_are_refused_on_every_rank(played):
    for outcome in played(other_budgets):
        assert "differ in their seconds: [1.0, 2.0, 3.0, 4.0]" in outcome["error"]


def test_a_rank_that_never_comes_is_named(played):
    assert "ranks [3] did not answer" in played(nobody_answers)[0]["error"]


def test_precision_modes_settle_at_one_loss_scale(played):
    # The last rank's gradients are 2 x 64 x the scale, and float16 ends just below 2**16.
    assert agreed(played(precision))["scale"] == 256


@pytest.mark.parametrize(
    ("ranks", "words"), [([0, 1], "rank 0 of 1"), ([], "rank 0 of 1"), (2, r"range\(world_size")]
)
def test_ranks_that_this_job_lacks_are_refused(ranks, words):
    with pytest.raises((TypeError, ValueError), match=words):
        sw.measure(print, ranks=ranks)


if __name__ == "__main__":
    # Imported before the fork, so that the ranks do not each spend seconds on it.
    _ = sw.measure, sw.compare_precision
    import torch._dynamo

    torch.multiprocessing.start_processes(play, [Path(sys.argv[1])], RANKS, start_method="fork")
