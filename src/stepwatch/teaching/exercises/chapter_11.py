"""The judge for the exercise of chapter 11, on sweeps and clusters."""

from functools import partial

from stepwatch.teaching.exercises.cases import Case, first_miss

DISTURBED_JOBS = [  # Arguments: each job's machine, start and end
    Case(([("a", 0, 5)],), 0, "A job does not disturb itself."),
    Case(([("a", 0, 5), ("a", 3, 8)],), 2, "When two jobs overlap, both are disturbed."),
    Case(([("a", 0, 5), ("b", 3, 8)],), 0, "Jobs on different machines share nothing."),
    Case(([("a", 0, 5), ("a", 5, 8)],), 0, "One job may start as another ends."),
    Case(([("a", 1, 2), ("a", 0, 9), ("a", 7, 8)],), 3, "Count each job once, in any order."),
]
JUDGES = {"disturbed-jobs": partial(first_miss, cases=DISTURBED_JOBS)}
