"""Records that are made up, so that each verdict and each price is known."""

import json
import re
import string
from dataclasses import replace

import pytest

import stepwatch as sw
from stepwatch._core.call_stack import Line
from stepwatch._core.masking import masked_code
from stepwatch.profiler.collect.stacks import Place
from stepwatch.profiler.collect.tally import Tally
from stepwatch.profiler.collect.window import waits_of, window_of
from stepwatch.profiler.record import Cost, Memory, Record, Window
from stepwatch.profiler.result import run_of
from stepwatch.profiler.rules.finding import WORDS
from stepwatch.teaching.contents import CHAPTERS
from tests.inspecting import made_traces as made

MIB = 2**20


def cost(seconds, phase="other", activity="", lineno=9, function="", code="work()", **more):
    line = Line("train.py", lineno, code=code)
    return Cost(phase, activity, function, line, seconds, **{"mean_step": 50, "every": None} | more)


def record(*costs, **facts):
    """A hundred steps, whose model takes a second in all."""
    model = [cost(0.3, "forward", lineno=1), cost(0.6, "backward", lineno=2)]
    costs = [*model, cost(0.1, "optimizer", lineno=3), *costs]
    seconds = sum(each.seconds for each in costs)
    usual = {"steps": 101, "samples": 500, "operators": 10, "step_times": [seconds / 100] * 100}
    return Record("train.py", seconds=seconds, costs=costs, **usual | facts)


def memory(part, amounts, crews=None):
    readings = [Memory(at, 500 * MIB, 0, 0, (crews or {}).get(at, 0)) for at in range(len(amounts))]
    return [replace(it, **{part: size * MIB}) for it, size in zip(readings, amounts, strict=True)]


def busy(seconds, sync=0.0, communication=0.0, transfer=0.0):
    return {"device": "cuda", "window": Window(seconds, communication, transfer, sync, 300, "gemm")}


RISING = range(500, 900, 50)
CASES = {
    "host": (record(cost(3)), "host", 4, 9, "less often"),
    "saving": (record(cost(1, activity="saving", every=20)), "host", 2, 9, "once in 20 steps"),
    "chores": (
        record(cost(0.4, activity="logging"), cost(0.35, lineno=8)),
        "host",
        1.296,
        9,
        "Log",
    ),
    "samples": (record(cost(1, "data", "fetching")), "data", 2, 9, "num_workers=..."),
    "stacking": (
        record(cost(1, "data", "fetching", 9, "DataLoader")),
        "data",
        2,
        9,
        "inputs[rows]",
    ),
    "workers": (record(cost(1, "data", "workers")), "data", 2, 9, "cannot keep up"),
    "restarts": (record(cost(1, "data", "restarting")), "start-up", 2, 9, "persistent_workers"),
    "unfused": (record(cost(1, "optimizer"), can_fuse=True), "optimizer", 2.222, 9, "fused=True"),
    "fused": (record(cost(1, "optimizer")), "optimizer", 2.222, 9, "accumulate"),
    "small": (record(operators=1000), "overhead", 10, 1, "batch size"),
    "framework": (record(cost(1, activity="framework")), "overhead", 2, None, "own loop"),
    "collect": (record(cost(1, activity="gc", code="gc.collect()")), "gc", 2, 9, "Take the call"),
    "gc": (record(cost(1, activity="gc")), "gc", 2, None, "gc.freeze()"),
    "threads": (record(threads=8, busy_threads=8, cores=2), "threads", 4, None, "threads(2)"),
    "fixed length": (record(padding=[(100, 30, 20)]), "padding", 3.571, None, "longest"),
    "mixed lengths": (record(padding=[(100, 100, 20)]), "padding", 3.571, None, "like length"),
    "shapes": (
        record(cost(4, "compile"), recompiles=(5, "f()", "tensor 'x' size mismatch")),
        *("recompile", 5, 9, "dynamic=True"),
    ),
    "gave up": (
        record(recompiles=(8, "f()", "n == 7"), gave_up=True),
        "recompile",
        1,
        None,
        "eager",
    ),
    "slower": (
        record(cost(4, mean_step=67), step_times=[0.01 + at * 0.0008 for at in range(100)]),
        *("slowdown", 3.647, 9, "running total"),
    ),
    "slower, on a machine that drifts": (
        record(cost(4, mean_step=67), step_times=[0.01] * 20 + [0.05] * 55 + [0.08] * 25),
        *("slowdown", 4.95, 9, "running total"),
    ),
    "leak": (record(memory=memory("process", RISING)), "memory-growth", None, None, "850 MiB"),
    "device": (record(memory=memory("device", RISING)), "memory-growth", None, None, "GPU's"),
    "copied": (record(memory=memory("workers", RISING)), "memory-growth", None, None, "forked"),
    "launches": (record(**busy(0.004)), "overhead", 2.5, 1, "300 kernels"),
    "hidden in part": (record(cost(3), **busy(0.028)), "host", 1.429, 9, "less often"),
    "sync": (
        record(cost(1, activity="waiting"), **busy(0.012, 0.008)),
        "sync",
        1.667,
        9,
        "not this",
    ),
    "copies": (record(**busy(0.005, transfer=0.005)), "data", 2, None, "pin memory"),
    "exposed": (record(**busy(0.005, communication=0.005)), "communication", 2, None, "no_sync"),
}
CEILINGS = {"host", "saving", "chores", "samples", "stacking", "unfused", "hidden in part"}


@pytest.mark.parametrize("name", CASES)
def test_the_cause_is_the_one_finding_with_its_price_line_and_advice(name):
    seen, kind, gain, lineno, words = CASES[name]
    run = run_of([seen])
    [found] = run.findings
    assert (run.bottleneck, found.kind, found.lineno) == (kind, kind, lineno)
    assert found.share == (gain and pytest.approx(1 - 1 / gain, abs=0.001))
    if name in CEILINGS:  # with room for a faster model, and for the error of 500 samples
        assert 1.3 * gain < found.max_speedup < 2.6 * gain
        assert f"about {gain:.1f}× if it were free" in repr(run)
    else:
        assert (found.max_speedup, "×" in repr(run)) == (None, False)
    assert words in found.evidence + found.advice
    assert sum(run.phases.values()) == pytest.approx(1)


HEALTHY = {
    "plain": record(cost(0.1), cost(0.1, "data")),
    "idle threads": record(threads=64, busy_threads=1, cores=8),
    "some padding": record(padding=[(100, 100, 60)]),
    "one recompile": record(cost(0.9, "compile"), recompiles=(1, "f()", "size mismatch")),
    "memory that levels off": record(memory=memory("process", [300, 500, 600, *[620] * 5])),
    "too few steps to tell a leak": record(memory=memory("process", RISING), steps=15),
    "one jump": record(memory=memory("process", [500] * 5 + [900] * 3)),
    "new workers": record(memory=memory("workers", [0, 50] * 4, dict(enumerate("aabbccdd")))),
    "a slow spell": record(step_times=[0.01] * 50 + [0.02] * 50),
    "a line that waits for a busy GPU": record(cost(9, activity="waiting"), **busy(0.098)),
    "ranks that open their windows apart": record(**busy(0.01, communication=0.05)),
    "logging behind a busy GPU": record(cost(3), **busy(0.039)),
}


@pytest.mark.parametrize("name", HEALTHY)
def test_no_false_alarm(name):
    run = run_of([HEALTHY[name]])
    assert [(it.kind, it.max_speedup) for it in run.findings] == [("compute", None)]
    assert ("waiting for the GPU" in repr(run)) == ("waits" in name)


@pytest.mark.parametrize(
    ("seen", "words"),
    [
        (record(cost(9), samples=5), "Let it train"),
        (record(cost(0.5), cost(0.5, "data"), cost(0.5, activity="framework")), "slowest line"),
        (Record("train.py"), "No optimizer step"),
    ],
)
def test_unclear_comes_with_the_next_thing_to_try(seen, words):
    assert (run := run_of([seen])).bottleneck == "unclear"
    assert words in " ".join(repr(run).split())


def test_a_switch_leads_and_is_placed_where_it_is_set():
    code = "# set_detect_anomaly(True)\nset_detect_anomaly(False)\nset_detect_anomaly(True)"
    source = masked_code(code).split("\n")
    run = run_of([record(cost(9), switches=["anomaly"], sources={"train.py": source})])
    assert [(it.kind, it.lineno) for it in run.findings] == [("switch", 3), ("host", 9)]


def test_a_leak_ranks_above_a_modest_cost_but_below_steps_that_get_slower():
    def kinds(*costs, **facts):
        run = run_of([record(*costs, memory=memory("process", RISING), **facts)])
        assert max(it.share or 0 for it in run.findings) < 0.5
        return [it.kind for it in run.findings]

    assert kinds(cost(0.6)) == ["memory-growth", "host"]
    times = [0.01 + at * 0.00012 for at in range(100)]
    assert kinds(cost(0.6, mean_step=67), step_times=times) == ["slowdown", "memory-growth"]


def test_the_rank_that_the_others_wait_for():
    early = [record(cost(2, "backward", lineno=2), rank=rank, ranks=3) for rank in (0, 2)]
    [found] = run_of([*early, record(cost(2), rank=1, ranks=3)]).findings
    assert (found.kind, found.lineno, found.share) == ("straggler", 9, pytest.approx(2 / 3))
    assert found.evidence.startswith("Rank 1 ")
    assert run_of(early).bottleneck == "compute"
    assert "2 of 3 ranks" in run_of(early).notices[0]


def test_many_findings_fit_one_screen():
    costs = cost(2, "data"), cost(2, lineno=8), cost(1, activity="gc")
    run = run_of([record(*costs, switches=["profiler"], memory=memory("process", RISING))])
    assert len(run.findings) == 5
    assert len(lines := repr(run).splitlines()) <= 24
    assert max(map(len, lines)) <= 100


def test_each_findings_words_are_whole_and_name_a_chapter():
    for words in WORDS.values():
        assert words["chapter"] in [needs.title for needs in CHAPTERS.values()]
        assert not re.search(r"\bsw\.|stepwatch", words["advice"])
        assert list(string.Formatter().parse(words["evidence"] + words["advice"]))
        re.compile(words.get("line", ""))


def test_a_saved_run_and_its_page_keep_the_users_text_as_text(tmp_path):
    text = "print('</td><script>{{ 6 * 7 }}\x1b[2J')"
    sources = {"train.py": [""] * 8 + [text]}
    run = run_of([record(cost(3, code=text), sources=sources, memory=memory("workers", [1, 1]))])
    run.save(tmp_path / "run.json")
    saved = json.loads((tmp_path / "run.json").read_text(), parse_constant=pytest.fail)
    assert (saved["format"], saved["steps"], saved["phases"]["other"]) == (1, 101, 0.75)
    again = sw.load(tmp_path / "run.json")
    assert repr(again) == repr(run)
    again.save_html(tmp_path / "run.html")
    page = (tmp_path / "run.html").read_text()
    assert page.count("&lt;script&gt;{{ 6 * 7 }}") == 3
    assert not re.search(r"<script|https?:|href=", page)


def place(phase, lineno, function=""):
    return Place(phase, "", function, ("train.py", lineno), ("train.py", lineno))


def test_a_forward_pass_that_comes_in_rare_long_bursts_is_validation():
    tally = Tally()
    for step in range(1, 101):
        tally.add(place("forward", 1), 0.01, step)
        for _ in range(50 * (step % 20 == 0)):
            tally.add(place("forward", 7), 0.01, step)
    tally.add(place("other", 8), 60, 101)  # after the last step
    found = {
        it.line.lineno: (it.phase, it.activity, it.every) for it in tally.costs(101, 0.01, None)
    }
    assert found == {1: ("forward", "", None), 7: ("other", "validation", 101 / 5)}


def test_a_rare_forward_pass_with_a_backward_pass_of_its_own_is_training():
    tally = Tally()
    for step in range(1, 101):
        tally.add(place("backward", 2), 0.01, step)
        if step % 5 == 0:  # as a GAN's generator steps
            tally.add(place("forward", 7), 0.1, step)
            tally.add(place("backward", 2), 0.2, step)
    assert {(it.phase, it.activity) for it in tally.costs(101, 0.01, None)} == {
        ("forward", ""),
        ("backward", ""),
    }


def test_all_of_a_line_that_asks_for_a_collection_is_the_collectors(tmp_path):
    (script := tmp_path / "train.py").write_text("gc.collect()\nwork()\n")
    tally = Tally()
    for lineno in (1, 2):
        tally.add(Place("other", "", "", (str(script), lineno), None), 1, 1)
    assert [it.activity for it in tally.costs(2, 1, None)] == ["gc", ""]


def test_a_model_that_is_no_module_is_not_taken_for_a_chore():
    tally = Tally()
    for step in range(1, 21):
        for where, seconds in (
            (place("other", 1), 1),
            (place("backward", 2), 2),
            (place("other", 3), 9),
        ):
            tally.add(where, seconds, step)
    assert [it.phase for it in tally.costs(21, 1, None)] == ["forward", "backward", "other"]


def test_a_profile_says_which_line_waited_and_how_busy_the_gpu_was(tmp_path):
    def step(run):
        run.launch(8000, cost=1000)
        run.sync()
        run.now += 1000

    (tmp_path / "t.json").write_text(made.Run().steps(step).text())
    trace = sw.read_trace(tmp_path / "t.json")
    assert window_of(trace, 4) == Window(0.008, 0, 0, pytest.approx(0.0015), 1, "gemm")
    # Under a framework, all of these are at the one line that started the training.
    places = [place("forward", 9), place("other", 9), place("data", 9)]
    samples = [(places[it], 70.0005 + at / 1000) for at, it in enumerate([0, *[1] * 8, 2] * 4)]
    waits = waits_of(trace, 70.03, 3, samples)
    assert [waits[each] for each in places] == [0, 1, 0]
    tally = Tally()
    for each in places:
        tally.add(each, 1, 1)
    assert [it.activity for it in tally.costs(2, 1, waits)] == ["", "waiting", ""]


def test_with_no_profile_whatever_may_wait_for_the_gpu_is_not_blamed(tmp_path):
    (script := tmp_path / "train.py").write_text("return batch.to(device)\ntime.sleep(1)")
    places = [Place("data", "", "", (str(script), line), None, line == 1) for line in (1, 2)]
    places += [place("optimizer", 9), Place("other", "framework", "Trainer.train", None, None)]
    tally = Tally()
    for each in places:
        tally.add(each, 1, 1)
    assert [it.activity for it in tally.costs(2, 1, {})] == ["waiting", "", "waiting", "waiting"]
