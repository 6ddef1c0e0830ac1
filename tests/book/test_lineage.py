"""Which outputs an edit makes out of date, and which it leaves alone."""

import ast
import re

import pytest

from book._tools.checkout import ROOT, find_chapters
from book._tools.evidence.lineage import earlier_code
from book._tools.evidence.notebook import Notebook
from stepwatch.teaching.chapter import arguments_for

LARGE, SMALL, CPU = (arguments_for(size, True) for size in ("large-gpu", "small-gpu", "cpu"))
CELLS = {
    "start": "import torch\nWIDTH = chapter.size(cpu=8, gpu=64)\nSECONDS = 1\nLR = 0.1",
    "model": "model = mlp(WIDTH)\noptimizer = Adam(model.parameters(), LR)\n"
    "def step():\n    return model(batch)",
    "batch": "batch = torch.ones(4)",
    "timing": "result = measure(step, seconds=SECONDS)\nresult",
    "figure": "def slowdown(x):\n    return x.median\n_, ax = plt.subplots()\n"
    "for name in 'ab':\n    result.plot(ax).set_title('Old')\nax.set(xlabel='old')",
    "claim": "claims.timed('a.b', 'It is so.', slowdown(result), above=2)",
    "train": "for _ in range(5):\n    optimizer.step()\n    torch.cuda.synchronize()",
    "accuracy": "model.score()",
    "other": "for name in 'xy':\n    print(name, torch.rand(1), LR, [name for name in 'z'])",
    "magic": "%timeit step()",
}


def marked(old, new, size=LARGE, cells=CELLS):
    assert sum(source.count(old) for source in cells.values()) == 1
    edited = {id: source.replace(old, new) for id, source in cells.items()}
    return " ".join(id for id in cells if id in earlier_code(cells, edited, size))


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("import torch", "import os\nfrom torch import nn"),
        ("    return x.median", "    import math\n    return x.median"),
        ("def step():", 'def step():\n    """A docstring."""'),
        ("torch.ones(4)", "torch.ones(\n    4,  # a comment\n)"),
        ("batch = ", "# @title A fold\nbatch = "),
        ("It is so.", "It is said in other words."),
        ("cpu=8", "quick=1, small_gpu=32, cpu=16"),
        ("SECONDS = 1", "SECONDS = 0.1 if chapter.quick else 1"),
        ("SECONDS = 1", "SECONDS = 1\nif chapter.quick and tired:\n    SECONDS = 0.1"),
    ],
)
def test_what_is_not_other_code(old, new):
    assert marked(old, new) == ""


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("xlabel='old'", "xlabel='new'", "figure"),
        ("'Old'", "'New'", "figure"),
        ("x.median", "x.mean", "figure claim"),
        ("above=2", "above=3", "claim"),
        ("'a.b'", "'a.c'", "claim"),
        ("SECONDS = 1", "SECONDS = 2", "start timing figure claim"),
        ("SECONDS = 1", "SECONDS = 2 if chapter.quick or x else 1", "start timing figure claim"),
        ("gpu=64", "gpu=128", "start model timing figure claim train accuracy magic"),
        ("torch.ones(4)", "torch.ones(5)", "batch timing figure claim magic"),
        ("range(5)", "range(6)", "train accuracy magic"),
        ("model.score()", "model.score(1)", "accuracy magic"),
        ("result = measure", "unused = 1\nresult = measure", "timing"),
        (
            "for _ in range(5)",
            "torch.manual_seed(1)\nfor _ in range(5)",
            "train accuracy other magic",
        ),
        (
            "model.score()",
            "torch.backends.cudnn.benchmark = True\nmodel.score()",
            "accuracy other magic",
        ),
    ],
)
def test_an_edit_marks_its_own_cell_and_those_that_use_it(old, new, expected):
    assert marked(old, new) == expected


def test_a_size_counts_for_the_runs_that_took_it():
    found = [
        "timing" in marked("cpu=8", new, size)
        for new in ("cpu=9", "small_gpu=32, cpu=8")
        for size in (CPU, SMALL, LARGE)
    ]
    assert found == [True, False, False, False, True, False]


@pytest.mark.parametrize(
    "change",
    [
        "runs['a'] = 1",
        "runs['a'].append(1)",
        "runs |= {'a': 1}",
        "fill(runs, 1)",
        "if x:\n    runs = 1",
        "with x:\n    runs.size = 1",
        "losses = train(runs, 1)",
        "history = runs.fit(1)\nplt.plot(history)",
        "holder = Holder(runs)\nholder.add(1)",
    ],
)
def test_a_change_in_place_is_followed(change):
    cells = {"make": "runs = dict(n=0)\ndef fill(*_): pass", "change": change, "show": "runs"}
    assert marked("1", "2", cells=cells) == "change show"
    assert "show" in marked("n=0", "n=2", cells=cells)


def test_a_loop_that_draws_and_computes_passes_on_only_what_it_computes():
    loop = "for ax in plt.subplots(2):\n    found.append(1)\n    ax.set(xlabel='a')"
    cells = {"make": "found = []", "figure": loop, "table": "found"}
    assert marked("'a'", "'b'", cells=cells) == "figure"
    assert marked("(1)", "(3)", cells=cells) == "figure table"


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        ("set_detect_anomaly(1)", "top timing table"),
        ("os.environ['X'] = 1", "top timing table"),
        ("pd.set_option('x', 1)", "top table"),
        ("warnings.filterwarnings(1)", "top"),
    ],
)
def test_a_global_setting_reaches_the_calls_that_follow(setting, expected):
    cells = {"top": setting, "timing": "measure(step)", "table": "pd.Series()", "number": "7"}
    assert marked("1", "0", cells=cells) == expected


def test_a_name_that_is_bound_again_leaves_its_past_behind():
    cells = {"first": "n = 1\nn", "second": "n = 5\nn"}
    assert marked("1", "2", cells=cells) == "first"


def test_a_definition_may_move_to_another_cell():
    moved = {"second": "b = 2\na = 1", "show": "a + b"}
    assert earlier_code({"first": "a = 1\nb = 2", "show": "a + b"}, moved, LARGE) == {}


def test_the_code_that_differed_is_given_as_it_was():
    edited = CELLS | {"start": CELLS["start"].replace("SECONDS = 1", "SECONDS = 2")}
    edited["claim"] = CELLS["claim"].replace("2", "3")
    found = earlier_code(CELLS, edited, LARGE)
    assert found["timing"] == "# In the cells above:\n\nSECONDS = 1"
    assert found["claim"] == f"{found['timing']}\n\n# In this cell:\n\n{CELLS['claim']}"
    assert found["start"] == CELLS["start"]
    seeded = CELLS | {"start": CELLS["start"] + "\ntorch.manual_seed(0)"}
    added = earlier_code(CELLS, seeded, LARGE)["timing"]
    assert added == "# The cells above did not have:\n\ntorch.manual_seed(0)"


@pytest.mark.parametrize("path", find_chapters(ROOT), ids=lambda path: path.stem)
def test_a_label_in_the_book_marks_its_own_figure_alone(path):
    cells, relabelled = Notebook.read(path).code, {}
    for id, source in cells.items():
        if "plt.show()" in source:
            labels = r"""((?:label|title)[=(]\s*f?")(?=[^"]* [^"]*")"""
            relabelled[id] = re.sub(labels, r"\1New ", source)
            ast.parse(relabelled[id])
    changed = {id for id in relabelled if relabelled[id] != cells[id]}
    assert changed
    assert earlier_code(cells, cells | relabelled, LARGE).keys() == changed
