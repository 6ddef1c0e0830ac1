"""Naming a bottleneck from shares of the time, by one rule for traces and for live loops."""

from collections.abc import Mapping
from typing import Literal, cast

Bottleneck = Literal["data", "overhead", "sync", "compute", "communication", "unclear"]

WORDS = {
    "compute": "arithmetic",
    "data": "waiting for data",
    "overhead": "overhead",
    "sync": "after host syncs",
    "communication": "communication",
    "other": "unexplained",
}
# A loss is time not spent on arithmetic. It is the bottleneck with this share and this lead
# over the next. A sync can cost no more than the work that it waited for, so at most a half.
LOSS_SHARES = {"data": 0.4, "overhead": 0.4, "communication": 0.4, "sync": 0.25}
LOSS_LEAD = 1.5
COMPUTE_SHARE, COMPUTE_LEAD = 0.55, 2.0
MIN_LOSS_SHARE = 0.25  # enough where arithmetic does not lead either


def bottleneck_of(shares: Mapping[str, float]) -> Bottleneck:
    losses = [(share, name) for name, share in shares.items() if name != "compute"]
    *_, (second, _), (largest, name) = sorted([(0.0, "other"), (0.0, "other"), *losses])
    loss_leads = name in LOSS_SHARES and largest >= max(MIN_LOSS_SHARE, LOSS_LEAD * second)
    compute_leads = shares.get("compute", 0) >= max(COMPUTE_SHARE, COMPUTE_LEAD * largest)
    # Arithmetic can only be reduced, so a large loss that can be removed wins although it is less.
    if loss_leads and (largest >= LOSS_SHARES[name] or not compute_leads):
        return cast(Bottleneck, name)
    return "compute" if compute_leads else "unclear"


def in_words(shares: Mapping[str, float]) -> str:
    ranked = sorted(shares.items(), key=lambda item: -item[1])
    return ", ".join(f"{share:.0%} {WORDS[name]}" for name, share in ranked if share >= 0.005)
