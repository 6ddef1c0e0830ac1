"""measure and compare, on a simulated clock."""

import contextlib
import gc
import itertools
import math
import weakref
from functools import partial

import numpy as np
import pytest
import torch

import stepwatch as sw

pytestmark = pytest.mark.usefixtures("seeded_order")


def costing(fake, **seconds):
    return {name: partial(fake.spend, cost) for name, cost in seconds.items()}


def test_counts_queued_work_and_not_older_work(fake):
    fake.launch(0.100)
    result = sw.measure(lambda: fake.launch(0.050, cost=0.001), synchronize=fake.synchronize)
    assert result.samples == pytest.approx([0.050] * len(result.samples))
    assert result.first_call == pytest.approx(0.050)
    assert result.interval == pytest.approx((0.050, 0.050))
    assert result.notices == ()


def test_one_variants_queued_work_is_not_charged_to_another(fake):
    variants = {"heavy": lambda: fake.launch(0.02, 1e-5), "light": lambda: fake.launch(0.005, 1e-5)}
    result = sw.compare(variants, synchronize=fake.synchronize)
    assert result["light"].interval == pytest.approx((4, 4))


def test_work_queued_by_a_context_is_not_timed(fake):
    @contextlib.contextmanager
    def costly():
        fake.launch(0.03, cost=0.01)
        yield
        fake.spend(0.01)

    result = sw.compare(
        costing(fake, a=0.002, b=0.002), contexts={"b": costly}, synchronize=fake.synchronize
    )
    assert result["b"].verdict == "same"


def test_a_context_applies_to_its_own_variant_alone(fake):
    seen = set()

    def note(name):
        fake.spend(0.01)
        seen.add((name, torch.is_grad_enabled()))

    result = sw.compare({n: partial(note, n) for n in "ab"}, contexts={"b": torch.no_grad})
    assert seen == {("a", True), ("b", False)}
    assert result.notices == ()


def test_blocks_are_long_beside_a_costly_wait(fake):
    result = sw.measure(lambda: fake.spend(1e-5), synchronize=lambda: fake.spend(1e-4))
    assert result.median == pytest.approx(1e-5, rel=0.01)


@pytest.mark.parametrize("slow_calls", [1, 2])
def test_slow_first_calls_spoil_neither_samples_nor_budget(fake, slow_calls):
    costs = itertools.chain([30.0] * slow_calls, itertools.repeat(0.001))
    result = sw.measure(lambda: fake.spend(next(costs)))
    assert result.first_call == 30
    assert max(result.samples) == pytest.approx(0.001)
    assert len(result.samples) > 100


@pytest.mark.parametrize("cost", [1e-5, 1e-3, 0.04])
def test_uses_its_budget_and_no_more(fake, cost):
    sw.compare(costing(fake, a=cost, b=2 * cost), seconds=2)
    assert 1.8 < fake.now - 3 * cost <= 2 + 1e-9


def test_a_long_budget_buys_longer_blocks(fake):
    assert len(sw.measure(lambda: fake.spend(0.002), seconds=100).samples) <= 2000


def test_variants_of_similar_speed_share_a_block_size(fake):
    result = sw.compare(costing(fake, a=0.00101, b=0.00099, quick=0.00001))
    assert result["a"].calls_per_block == result["b"].calls_per_block == 3
    assert result["quick"].calls_per_block == 200


def test_every_round_has_each_variant_once_in_a_fresh_order(fake):
    calls = []

    def call(name):
        fake.spend(0.003)
        calls.append(name)

    result = sw.compare({name: partial(call, name) for name in "abc"})
    timed = calls[-3 * len(result["a"].samples) :]
    orders = {tuple(timed[i : i + 3]) for i in range(0, len(timed), 3)}
    assert orders == set(itertools.permutations("abc"))


@pytest.mark.parametrize(
    ("ratio", "verdict"), [(1.4, "slower"), (0.5, "faster"), (1.0, "same"), (1.01, "same")]
)
def test_verdicts(fake, ratio, verdict):
    result = sw.compare(costing(fake, old=0.005, new=0.005 * ratio))
    assert result["new"].verdict == verdict
    assert result["new"].speedup == pytest.approx(1 / ratio)
    assert (result["old"].speedup, result["old"].interval) == (1, (1, 1))


def test_the_margin_decides_what_is_the_same(fake):
    assert sw.compare(costing(fake, a=0.0055, b=0.005), margin=0.2)["b"].verdict == "same"


def test_too_few_samples_never_give_a_winner_and_the_remedy_works(fake):
    variants = costing(fake, old=1.0, new=0.1)
    result = sw.compare(variants, seconds=3)
    assert (result["new"].verdict, result["new"].interval) == ("inconclusive", (0, math.inf))
    [notice] = result.notices
    assert notice.remedy == "Pass seconds=14 or more."
    assert sw.compare(variants, seconds=14)["new"].verdict == "faster"


@pytest.mark.parametrize("cost", [0.4, 1.0, 4.0])
def test_the_default_budget_stretches_to_the_rounds_that_a_verdict_needs(fake, cost):
    result = sw.compare(costing(fake, old=cost, new=cost / 2))
    assert (len(result["new"].samples), result["new"].verdict) == (6, "faster")
    assert result.notices == ()
    assert sw.measure(partial(fake.spend, cost)).interval == pytest.approx((cost, cost))


def test_the_default_budget_of_a_quick_function_does_not_stretch(fake):
    sw.measure(partial(fake.spend, 0.01))
    assert fake.now == pytest.approx(1.01, abs=0.011)


@pytest.mark.parametrize(("cost", "rounds"), [(8.5, 6), (9, 1), (100, 1)])
def test_a_stretch_ends_within_a_minute_or_is_not_begun(fake, cost, rounds):
    result = sw.measure(partial(fake.spend, cost))
    assert len(result.samples) == rounds
    assert fake.now == pytest.approx((2 + rounds) * cost)  # with the first call and the warm-up


def test_a_function_that_slows_down_does_not_stretch_past_the_minute(fake):
    costs = (2.0**power for power in itertools.count())
    result = sw.measure(lambda: fake.spend(next(costs)))
    assert fake.now - result.first_call <= 60
    assert [notice.kind for notice in result.notices] == ["few-samples"]


def test_the_remedy_for_a_function_too_slow_to_stretch_for_works(fake):
    slow = partial(fake.spend, 20)
    [notice] = sw.measure(slow).notices
    assert "Pass min_rounds=6, and the rounds will take about 120 s." in notice.remedy
    assert sw.measure(slow, min_rounds=6).interval == pytest.approx((20, 20))


@pytest.mark.parametrize("seconds", [None, 0.1, 3])
@pytest.mark.parametrize("rounds", [2, 9, 100])
def test_min_rounds_outlasts_any_budget(fake, seconds, rounds):
    result = sw.compare(costing(fake, old=2.0, new=1.0), seconds=seconds, min_rounds=rounds)
    assert [len(each.samples) for each in result.values()] == [rounds, rounds]


def test_min_rounds_does_not_shorten_a_budget(fake):
    assert len(sw.measure(partial(fake.spend, 0.01), seconds=1, min_rounds=6).samples) > 80


def test_a_stretch_shows_its_progress_and_a_new_estimate(fake, monkeypatch, capsys):
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    sw.measure(partial(fake.spend, 3))
    assert "round 4 of at least 6, 15 s of about 21 s" in capsys.readouterr().err


def test_error_rates_on_a_drifting_bursty_machine(fake):
    rng = np.random.default_rng(0)

    def work(cost):
        mood = 1 + 0.3 * math.sin(3 * fake.now) + 2 * (fake.now % 0.37 < 0.1)
        fake.spend(cost * mood * rng.lognormal(0, 0.03))

    def trials(ratio):
        variants = {"a": partial(work, 0.003 * ratio), "b": partial(work, 0.003)}
        return [sw.compare(variants)["b"] for _ in range(100)]

    same, different = trials(1), trials(1.05)
    assert sum(result.verdict in ("faster", "slower") for result in same) <= 5
    assert sum(result.interval[0] <= 1 <= result.interval[1] for result in same) >= 90
    assert sum(result.verdict == "faster" for result in different) >= 90
    assert sum(result.interval[0] <= 1.05 <= result.interval[1] for result in different) >= 90


def test_long_blocks_count_periodic_work(fake):
    calls = itertools.count(1)
    result = sw.measure(
        lambda: fake.spend(1e-4 if next(calls) % 100 else 0.0301), block_seconds=0.2, seconds=5
    )
    assert result.median == pytest.approx(4e-4, rel=0.1)
    assert result.median * result.calls_per_block < 0.45


def test_what_a_function_holds_is_freed_without_the_collector(fake):
    # A loader's persistent workers would otherwise be stopped in some later measurement.
    work = partial(fake.spend, 0.1)
    alive = weakref.ref(work)
    gc.disable()
    try:
        sw.compare({"a": work, "b": work})
        del work
        assert alive() is None
    finally:
        gc.enable()


def test_a_frozen_clock_is_an_error_and_not_a_hang(fake):
    with pytest.raises(RuntimeError, match="not advancing"):
        sw.measure(int)


@pytest.mark.parametrize("kind", [ValueError, torch.OutOfMemoryError, StopIteration])
@pytest.mark.parametrize("good_calls", [0, 500])
def test_an_exception_keeps_its_type_and_names_the_variant(fake, kind, good_calls):
    calls = itertools.count()

    def broken():
        fake.spend(0.001)
        if next(calls) == good_calls:
            raise kind("boom")

    with pytest.raises(kind) as caught:
        sw.compare(costing(fake, fine=0.001) | {"broken": broken})
    assert str(caught.value) == "boom (raised by the variant 'broken')"


def test_an_exception_that_carries_data_keeps_it(fake):
    with pytest.raises(KeyError, match="variant 'b'") as caught:
        sw.compare({"a": int, "b": lambda: {}["key"]})
    assert caught.value.args == ("key",)


def generator():
    yield


PAIR = {"a": int, "b": int}


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: sw.measure(torch.ones(2)), TypeError, "not a Tensor.*lambda"),
        (lambda: sw.measure(generator), TypeError, "generator"),
        (lambda: sw.measure(torch.nn.ReLU()), TypeError, "missing.*input.*lambda"),
        (lambda: sw.measure(int, synchronize=True), TypeError, "synchronize must be a callable"),
        (lambda: sw.measure(int, seconds=0), ValueError, "seconds must be positive"),
        (lambda: sw.measure(int, seconds=math.nan), ValueError, "seconds must be positive"),
        (lambda: sw.measure(int, seconds=math.inf), ValueError, "finite"),
        (lambda: sw.measure(int, seconds="1"), TypeError, "number of seconds"),
        (lambda: sw.measure(int, min_rounds=0), ValueError, "min_rounds must be a whole number"),
        (lambda: sw.measure(int, min_rounds=True), ValueError, "min_rounds"),
        (lambda: sw.compare(PAIR, min_rounds=2.5), ValueError, "min_rounds"),
        (lambda: sw.measure(int, block_seconds=-1), ValueError, "block_seconds"),
        (lambda: sw.measure(int, device="cuda:99"), ValueError, "'cuda:99' is not available"),
        (lambda: sw.measure(int, device="gpu"), ValueError, "'gpu' is not a device"),
        (lambda: sw.measure(int, device="meta"), ValueError, "pass synchronize="),
        (lambda: sw.measure(int, device="cpu", device_time=True), ValueError, "CUDA events"),
        (lambda: sw.compare({}), ValueError, "at least two"),
        (lambda: sw.compare({"a": int}), ValueError, "use measure"),
        (lambda: sw.compare([int, int]), TypeError, "must be a dict"),
        (lambda: sw.compare({"a": int, "b": torch.ones(2)}), TypeError, "variant 'b'.*Tensor"),
        (lambda: sw.compare({1: int, 2: int}), TypeError, "must be a string"),
        (lambda: sw.compare(PAIR, seconds=-1), ValueError, "seconds must be positive"),
        (lambda: sw.compare(PAIR, margin=-0.1), ValueError, "margin"),
        (lambda: sw.compare(PAIR, contexts={"c": torch.no_grad}), ValueError, "'c'"),
        (lambda: sw.compare(PAIR, contexts={"b": torch.no_grad()}), TypeError, "lambda:"),
    ],
)
def test_bad_input_names_the_cause_and_the_way_out(call, kind, message):
    with pytest.raises(kind, match=message):
        call()
