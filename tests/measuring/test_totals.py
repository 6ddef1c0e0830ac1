"""A verdict never contradicts the total times, and a block never outruns the budget."""

import itertools
import time
from types import SimpleNamespace
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import stepwatch as sw
from tests.simulated import SimulatedDevice


def periodic(fake, usual, period, extra):
    calls = itertools.count(1)
    return lambda: fake.spend(usual + extra * (next(calls) % period == 0))


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    st.lists(
        st.tuples(st.floats(0.002, 0.02), st.integers(2, 40), st.floats(0, 0.1)),
        min_size=2,
        max_size=2,
    )
)
def test_no_winner_has_the_larger_total(costs):
    fake = SimulatedDevice()
    clock = SimpleNamespace(perf_counter=fake.clock, get_clock_info=time.get_clock_info)
    with mock.patch("stepwatch.measuring.clock.time", clock):
        old, new = sw.compare(
            {"old": periodic(fake, *costs[0]), "new": periodic(fake, *costs[1])}
        ).values()
    assert new.verdict != ("faster" if new.mean >= old.mean else "slower")


@pytest.mark.parametrize(
    ("usual", "first"), [(0.009, "steady"), (0.009, "spiky"), (0.01, "steady")]
)
def test_a_verdict_that_the_totals_contradict_is_withheld_with_the_reason(fake, usual, first):
    variants = {"steady": lambda: fake.spend(0.01), "spiky": periodic(fake, usual, 20, 0.036)}
    result = sw.compare({first: variants.pop(first), **variants}, seconds=8)
    assert [each.verdict for each in result.values()] == ["same", "inconclusive"]
    assert "totals" in [notice.kind for notice in result.notices]
    assert result.plot().texts[0].get_text() == "inconclusive"


def test_one_interruption_does_not_take_away_a_verdict_of_the_same(fake):
    result = sw.compare({"a": lambda: fake.spend(0.01), "b": periodic(fake, 0.01, 60, 0.1)})
    assert (result["b"].verdict, result["b"].mean > 0.0105) == ("same", True)


@pytest.mark.parametrize("free_for", [0.02, 0.15, 0.4])
def test_a_function_that_turns_slow_keeps_to_the_budget(fake, free_for):
    result = sw.measure(lambda: fake.spend(1e-6 if fake.now < free_for else 0.005), seconds=1)
    assert (fake.now < 1.2, result.median) == (True, pytest.approx(0.005))
    assert "jumped" in result.notices[0].message


def test_one_long_pause_does_not_restart_the_measurement(fake):
    result = sw.measure(periodic(fake, 1e-5, 30_000, 0.2), seconds=1)
    assert result.median == pytest.approx(1e-5)
    assert [notice.kind for notice in result.notices] == ["spikes"]
