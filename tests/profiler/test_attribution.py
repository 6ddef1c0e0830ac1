"""From samples of known places to costs."""

import pytest

import stepwatch as sw
from stepwatch.profiler.collect.gpu_profile import gpu_step_of, waiting_shares
from stepwatch.profiler.collect.stacks import Place
from stepwatch.profiler.collect.tally import Tally
from stepwatch.profiler.record import GpuStep, Record
from stepwatch.profiler.rules.attribution import with_costs
from tests.inspecting import made_traces as made


def costs_of(tally, steps, interval, waits):
    """`waits` is None on a CPU, and else each profiled place's share of waiting for the GPU."""
    record = Record("train.py", steps, device="cpu" if waits is None else "cuda")
    record.sampled, record.sample_interval = tally.totals(steps, waits or {}), interval
    return with_costs(record).costs


def place(phase, lineno, function=""):
    return Place(phase, "", function, ("train.py", lineno), ("train.py", lineno))


def test_a_forward_pass_that_comes_in_rare_long_bursts_is_validation():
    tally = Tally()
    for step in range(1, 101):
        tally.add(place("forward", 1), 0.01, step)
        for _ in range(50 if step % 20 == 0 else 0):
            tally.add(place("forward", 7), 0.01, step)
    tally.add(place("other", 8), 60, 101)  # after the last step
    found = {
        cost.line.lineno: (cost.phase, cost.activity, cost.every)
        for cost in costs_of(tally, 101, 0.01, None)
    }
    assert found == {1: ("forward", "", None), 7: ("other", "validation", 101 / 5)}


def test_a_rare_forward_pass_with_a_backward_pass_of_its_own_is_training():
    tally = Tally()
    for step in range(1, 101):
        tally.add(place("backward", 2), 0.01, step)
        if step % 5 == 0:  # as a GAN's generator steps
            tally.add(place("forward", 7), 0.1, step)
            tally.add(place("backward", 2), 0.2, step)
    assert {(cost.phase, cost.activity) for cost in costs_of(tally, 101, 0.01, None)} == {
        ("forward", ""),
        ("backward", ""),
    }


def test_all_of_a_line_that_asks_for_a_collection_is_the_collectors(tmp_path):
    (script := tmp_path / "train.py").write_text("gc.collect()\nwork()\n")
    tally = Tally()
    for lineno in (1, 2):
        tally.add(Place("other", "", "", (str(script), lineno), None), 1, 1)
    assert [cost.activity for cost in costs_of(tally, 2, 1, None)] == ["gc", ""]


def test_a_model_that_is_no_module_is_not_taken_for_a_chore():
    tally = Tally()
    for step in range(1, 21):
        for where, seconds in (
            (place("other", 1), 1),
            (place("backward", 2), 2),
            (place("other", 3), 9),
        ):
            tally.add(where, seconds, step)
    assert {cost.line.lineno: cost.phase for cost in costs_of(tally, 21, 1, None)} == {
        1: "forward",
        2: "backward",
        3: "other",
    }


def test_a_profile_says_which_line_waited_and_how_busy_the_gpu_was(tmp_path):
    def step(run):
        run.launch(8000, cost=1000)
        run.sync()
        run.now += 1000

    (tmp_path / "t.json").write_text(made.Run().steps(step).text())
    trace = sw.read_trace(tmp_path / "t.json")
    assert gpu_step_of(trace, 4) == GpuStep(0.008, 0, 0, pytest.approx(0.0015), 1, "gemm")
    # Under a framework, all of these are at the one line that started the training.
    places = [place("forward", 9), place("other", 9), place("data", 9)]
    samples = [
        (places[index], 70.0005 + at / 1000) for at, index in enumerate([0, *[1] * 8, 2] * 4)
    ]
    waits = waiting_shares(trace, 3, 70.03, samples)
    assert [waits[each] for each in places] == [0, 1, 0]
    tally = Tally()
    for each in places:
        tally.add(each, 1, 1)
    assert [cost.activity for cost in costs_of(tally, 2, 1, waits)] == ["", "waiting", ""]


def test_with_no_profile_whatever_may_wait_for_the_gpu_is_not_blamed(tmp_path):
    (script := tmp_path / "train.py").write_text("return batch.to(device)\ntime.sleep(1)")
    places = [Place("data", "", "", (str(script), line), None, line == 1) for line in (1, 2)]
    places += [place("optimizer", 9), Place("other", "framework", "Trainer.train", None, None)]
    tally = Tally()
    for each in places:
        tally.add(each, 1, 1)
    assert [cost.activity for cost in costs_of(tally, 2, 1, {})] == [
        "waiting",
        "",
        "waiting",
        "waiting",
    ]
