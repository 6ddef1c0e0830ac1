"""What a compared script is seen to train on."""

import shlex
from pathlib import Path

from stepwatch.trials.commands import Command
from stepwatch.trials.trial import Unprotected
from tests.commands import TRAIN, make


def counted(script):
    [rank] = Command(shlex.quote(str(script))).run([], Unprotected(), count_work=True).ranks
    return rank


def test_each_style_of_step():
    rank = counted(Path(__file__).with_name("counted.py"))
    assert [work.samples for work in rank.work] == [6, 7, 5, 8, 9, 2, 3, 3, 0, 0]
    assert [work.tokens for work in rank.work[5:8]] == [0, 8, 10]
    assert (rank.work[8].loaded_samples, rank.work[8].graph_values) == (10, 11)
    assert rank.losses[-1] == 7
    assert (rank.weights_moved, rank.trained_weights, rank.reached_limit) == (True, 52, False)


def test_an_optimizer_that_steps_with_no_backward_pass_trains_nothing(tmp_path):
    source = "step()\nfor _ in range(9):\n    optimizer.step()"
    make(tmp_path, {"train.py": TRAIN + source})
    assert counted(tmp_path / "train.py").trained_weights == 0
