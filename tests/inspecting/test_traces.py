import gzip
import json
import os
import re
from decimal import Decimal
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from torch.profiler import ProfilerActivity, profile, schedule

import stepwatch as sw
from book._tools.checkout import ROOT
from stepwatch.inspecting.traces import spans
from stepwatch.teaching import traces
from tests.inspecting import made_traces as made
from tests.inspecting.made_traces import Run

REAL = Path(os.environ.get("STEPWATCH_TRACES", ROOT.parent / "shared" / "traces"))
EXPECTED = json.loads((REAL / "expected.json").read_text()) if REAL.exists() else [None]


@pytest.fixture
def read(tmp_path):
    def read(run):
        (tmp_path / "trace.json").write_text(run.text())
        return sw.read_trace(tmp_path / "trace.json")

    yield read
    plt.close("all")


@pytest.mark.skipif(not REAL.exists(), reason="STEPWATCH_TRACES names no folder of real traces")
@pytest.mark.parametrize("case", EXPECTED, ids=lambda case: case and case["file"])
def test_real_traces(case):
    trace = sw.read_trace(REAL / case["file"])
    found = {
        "kernel_count": trace.kernel_count,
        "busy_us": round(1e6 * trace.busy_seconds, 3),
        "span_us": trace.span_seconds and round(1e6 * trace.span_seconds, 3),
        "step_count": trace.step_count,
        "dataloader_us": round(1e6 * trace.loader_seconds, 3),
        "bottleneck": trace.bottleneck,
    }
    assert {name: found[name] for name in case["expected"]} == case["expected"]
    for device in trace.devices.values():
        assert device.busy_seconds + sum(device.idle.values()) == pytest.approx(trace.span_seconds)


@pytest.mark.parametrize("path", [traces.BERT, traces.UNKNOWN], ids=lambda path: path.name)
def test_the_books_real_traces_agree_with_a_count_in_exact_decimals(path):
    events = json.loads(gzip.decompress(path.read_bytes()), parse_float=Decimal)["traceEvents"]
    work = [
        event
        for event in events
        if event.get("cat", "").lower()
        in ("kernel", "gpu_memcpy", "gpu_memset", "memcpy", "memset")
    ]
    busy = reach = 0
    for event in sorted(work, key=lambda event: event["ts"]):
        start, end = max(event["ts"], reach), max(event["ts"] + event["dur"], reach)
        busy, reach = busy + end - start, end
    trace = sw.read_trace(path)
    span = reach - min(event["ts"] for event in work)
    assert (1e6 * trace.busy_seconds, 1e6 * trace.span_seconds) == pytest.approx(
        (float(busy), float(span)), abs=0.1
    )
    assert not [notice for notice in trace.notices if "category" in notice]


def test_a_large_loss_leads_the_verdict_although_arithmetic_is_larger(read):
    def step(run):
        run.load(3500)
        made.launches(run, 50, 2, cost=20)
        run.launch(5400)
        run.now = run.free

    trace = read(Run().steps(step))
    assert trace.shares["compute"] == pytest.approx(0.55, abs=0.01)
    assert trace.bottleneck == "data"


def renamed(run, **categories):
    run.events = [
        event | {"cat": categories.get(event["cat"], event["cat"])} for event in run.events
    ]
    return run


def test_another_makers_launches_are_found(read):
    expected = read(Run().steps(made.overhead))
    assert (
        read(renamed(Run().steps(made.overhead), cuda_runtime="xpu_runtime")).shares
        == expected.shares
    )


def test_an_unknown_device_is_not_taken_for_a_cpu(read):
    trace = read(renamed(Run().steps(made.compute), kernel="mtia_ccp_events", cuda_runtime="x"))
    assert (trace.bottleneck, trace.shares) == ("unclear", {})
    assert "40 of 'mtia_ccp_events'" in trace.notices[0]


def test_time_before_the_first_gpu_work_is_named(read):
    def step(run):
        run.now += 218_000
        made.launches(run, 16, 10_000)

    trace = read(Run().steps(step, count=1))
    assert "covers 378 ms, of which 218 ms came before the first GPU work" in trace.evidence
    assert re.search(r"busy +160 ms +42\.3%", repr(trace))


@pytest.mark.filterwarnings("ignore:.*[Pp]rofiler")
@pytest.mark.parametrize(("steps", "repeat"), [(8, 0), (9, 0), (8, 1)])
def test_cycles_that_a_schedule_dropped_are_mentioned(steps, repeat):
    schedule = torch.profiler.schedule(wait=0, warmup=1, active=2, repeat=repeat)
    with torch.profiler.profile(schedule=schedule, acc_events=True) as profiler:
        for _ in range(steps):
            torch.ones(2, 2) @ torch.ones(2, 2)
            profiler.step()
    try:
        said = repr(sw.read_trace(profiler))
    except ValueError as error:
        said = str(error)
    assert ("repeat=1" in said) == (not repeat)


@pytest.mark.parametrize("seed", range(20))
def test_interval_sets_agree_with_sets_of_integers(seed):
    def members(intervals):
        return {n for start, end in intervals for n in range(start, end)}

    random = np.random.default_rng(seed)
    a, b = (random.integers(0, (40, 6), (seed % 8, 2)).cumsum(1) for _ in "ab")
    one, other = spans.union(a), spans.union(b)
    assert spans.total(spans.union(a, b)) == len(members(a) | members(b))
    assert members(spans.within(one, other)) == members(a) & members(b)
    assert members(spans.without(one, other)) == members(a) - members(b)


@pytest.mark.parametrize(
    "cause", ["compute", "overhead", "data", "sync", "communication", "unclear"]
)
def test_a_planted_bottleneck_is_named(read, cause):
    trace = read(Run().steps(getattr(made, cause)))
    assert (trace.bottleneck, trace.step_count) == (cause, 4)
    assert sum(trace.shares.values()) == pytest.approx(1)
    [device] = trace.devices.values()
    assert sum(device.idle.values()) == pytest.approx(device.idle_seconds)
    assert device.busy_seconds + device.idle_seconds == pytest.approx(trace.span_seconds)


def test_reading_a_scalar_is_waiting_and_not_work(read):
    run = Run()
    run.launch(90_000, name="first")
    run.launch(10_000, name="second")
    run.sync()
    trace = read(run)
    assert [(each.name, each.seconds) for each in trace.top_kernels] == [
        ("first", 0.09),
        ("second", 0.01),
    ]
    assert trace.sync_seconds == pytest.approx(0.1, abs=1e-4)
    assert trace.bottleneck == "compute"


def test_a_sync_that_waits_for_nothing_is_not_to_blame(read):
    trace = read(Run().steps(lambda run: (made.overhead(run), run.sync())))
    assert trace.bottleneck == "overhead"
    assert trace.shares["sync"] < 0.01


def test_a_wait_for_data_that_the_gpu_works_through_costs_nothing(read):
    trace = read(Run().steps(lambda run: (made.compute(run), run.load(8000))))
    assert (trace.bottleneck, trace.loader_seconds) == ("compute", 0.032)
    assert trace.shares["data"] == 0


def test_the_wait_before_the_only_step_counts(read):
    trace = read(Run().steps(made.data, count=1))
    assert (trace.bottleneck, trace.busy_seconds) == ("data", trace.span_seconds)


@pytest.mark.parametrize("ends_in_the_trace", [False, True])
def test_a_backlog_from_before_the_recording_is_not_idle_time(read, ends_in_the_trace):
    run = Run()
    run.free += 90_000
    if ends_in_the_trace:
        run.add("kernel", "gemm", run.free - 500, 500, pid=0)
    run.steps(made.compute).sync()
    trace = read(run)
    assert trace.bottleneck == "compute"
    assert trace.shares["compute"] > 0.99


def test_a_prefetching_threads_wait_is_not_the_loops(read):
    run = Run().steps(made.overhead)
    run.now -= 4000
    run.load(4000, tid=2)
    assert read(run).bottleneck == "overhead"


def test_copies_from_the_host_are_a_data_problem(read):
    def step(run):
        run.launch(9000, cat="gpu_memcpy", name="Memcpy HtoD (Pinned -> Device)")
        run.launch(1000)

    trace = read(Run().steps(step))
    assert (trace.bottleneck, trace.kernel_count) == ("data", 4)


def test_overlaps_count_once_and_each_device_has_its_own_time(read):
    run = Run(0)
    for name, start, length, device in [("a", 0, 100, 0), ("nccl", 50, 100, 0), ("a", 140, 60, 1)]:
        run.add("kernel", name, start, length, args={"device": device})
    run.add("gpu_user_annotation", "ProfilerStep#1", 0, 900)
    run.add("cuda_sync", "Stream Sync", 0, 900)
    trace = read(run)
    first, second = trace.devices.values()
    assert (trace.busy_seconds, trace.span_seconds, trace.step_count) == (200e-6, 200e-6, 0)
    assert (first.busy_seconds, second.busy_seconds, second.idle_seconds) == (150e-6, 60e-6, 140e-6)
    assert (first.communication_seconds, first.exposed_communication_seconds) == (100e-6, 50e-6)


@pytest.mark.parametrize(
    ("missing", "words"),
    [({"kernel"}, "none was recorded"), ({"kernel", "cuda_runtime"}, "only the CPU")],
)
def test_a_gpu_that_was_not_recorded_is_not_called_idle(tmp_path, missing, words):
    events = [each for each in Run().steps(made.compute).events if each["cat"] not in missing]
    document = {"deviceProperties": [{"id": 0, "name": "T4"}], "traceEvents": events}
    (tmp_path / "t.json").write_text(json.dumps(document))
    trace = sw.read_trace(tmp_path / "t.json")
    assert (trace.bottleneck, trace.shares, trace.span_seconds) == ("unclear", {}, None)
    assert words in trace.evidence


@pytest.mark.parametrize(
    ("length", "wait", "cause"), [(5, 0, "overhead"), (900, 0, "compute"), (900, 90_000, "data")]
)
def test_a_cpu_run_has_a_verdict_too(read, length, wait, cause):
    def step(run):
        run.load(wait)
        for _ in range(30):
            run.add("cpu_op", "aten::linear", run.now - 1, length + 2)
            run.host("cpu_op", "aten::addmm", length)
            run.now += 6

    trace = read(Run().steps(step))
    assert (trace.bottleneck, trace.kernel_count, trace.devices) == (cause, 0, {})
    assert [(each.name, each.count) for each in trace.top_kernels] == [("aten::linear", 120)]


def test_a_missing_timestamp_does_not_stretch_the_trace(read):
    run = Run().steps(made.compute)
    run.add("kernel", "gemm", 0, 0)
    trace = read(run)
    assert (trace.bottleneck, trace.span_seconds) == ("compute", 0.04)
    assert "no usable time" in trace.notices[0]


def test_labels_and_empty_steps_are_no_evidence(read):
    def step(run):
        run.host("user_annotation", "my::Compiled loader", 50_000)
        run.host("cpu_op", "aten::mm", 500)

    assert read(Run().steps(step)).bottleneck == "unclear"
    assert "repeat=1" in read(Run().steps(lambda run: run.load(5), count=1)).evidence


def test_names_stay_text(read, tmp_path):
    run = Run()
    name = "<script>$\\frac{$\x1b[2J"
    run.launch(5, name=name, device=name)
    run.launch(5)
    trace = read(run)
    assert "<script>" not in trace._repr_html_()
    assert "&lt;script&gt;" in trace._repr_html_()
    assert "\x1b" not in repr(trace)
    trace.plot().figure.savefig(tmp_path / "plot.png")


def test_the_timeline_has_its_rows_and_can_show_one_step(read):
    trace = read(Run().steps(made.data))
    ax = trace.plot(step=1)
    assert [each.get_text() for each in ax.get_yticklabels()] == ["host", "GPU busy", "gaps"]
    assert ax.get_xlim() == pytest.approx((0, 30.1))
    assert "waiting for data" in ax.get_legend_handles_labels()[1]
    with pytest.raises(ValueError, match="no step 4"):
        trace.plot(step=4)


@pytest.mark.filterwarnings("ignore:.*Profiler clears events")
@pytest.mark.parametrize("stacks", [False, True])
def test_a_profiler_reads_as_its_file_does_and_can_still_be_exported(tmp_path, device, stacks):
    model = torch.nn.Linear(8, 8, device=device)
    optimizer = torch.optim.SGD(model.parameters())
    activities = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * (device.type == "cuda")
    plan = schedule(wait=1, warmup=1, active=3, repeat=1)
    with profile(activities=activities, schedule=plan, with_stack=stacks) as profiler:
        for batch in torch.utils.data.DataLoader(torch.ones(24, 8), 4):
            with torch.profiler.record_function('a "quoted" C:\\label'):
                loss = model(batch.to(device)).sum()
            loss.backward()
            optimizer.step()
            loss.item()
            profiler.step()
    live = sw.read_trace(profiler)
    profiler.export_chrome_trace(str(tmp_path / "t.json.gz"))
    stored = sw.read_trace(tmp_path / "t.json.gz")
    assert live.step_count == stored.step_count == 3
    assert (live.kernel_count > 0) == (live.sync_seconds > 0) == (device.type == "cuda")
    for name in ("kernel_count", "busy_seconds", "span_seconds", "loader_seconds", "sync_seconds"):
        assert getattr(live, name) == pytest.approx(getattr(stored, name), abs=1e-7)
    assert live.loader_seconds > 0
    assert live.shares == pytest.approx(stored.shares, abs=0.01)
    assert sw.read_trace(profiler).step_count == 3


def test_a_profiler_with_no_recording_and_other_things_are_explained():
    with pytest.raises(ValueError, match="no finished recording"):
        sw.read_trace(profile())
    with pytest.raises(TypeError, match="not a dict"):
        sw.read_trace({"traceEvents": []})
