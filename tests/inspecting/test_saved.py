"""A saved result comes back printing and plotting as it did."""

import io
import itertools
import json
from unittest import mock

import matplotlib.pyplot as plt
import pytest
import torch

import stepwatch as sw
from stepwatch.profiler.collect import loop, watcher

VALUES = torch.randn(1000)


def diagnosis():
    def step(batch):
        return (batch @ batch).sum().item()

    # One tick at each reading, so that a slow machine still has time for the profile.
    ticks = itertools.count(step=0.01)
    with (
        mock.patch.object(loop, "perf_counter", ticks.__next__),
        mock.patch.object(watcher, "perf_counter", return_value=0),
    ):
        return sw.diagnose(step, [torch.ones(8, 8)], seconds=2)


MAKERS = {
    "measurement": lambda: sw.measure(VALUES.sum, seconds=0.05, peak_memory=True),
    "no interval": lambda: sw.measure(VALUES.sum, seconds=1e-6),
    "comparison": lambda: sw.compare({"<sum>": VALUES.sum, "sört": VALUES.sort}, seconds=0.05),
    "diagnosis": diagnosis,
}


def pixels(result):
    figure = result.plot().figure
    figure.savefig(image := io.BytesIO(), format="raw")
    plt.close(figure)
    return image.getvalue()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "result.json"


@pytest.mark.parametrize("name", MAKERS)
def test_it_prints_and_plots_the_same(name, path):
    result = MAKERS[name]()
    result.save(path)
    saved = json.loads(path.read_text(), parse_constant=pytest.fail)  # No NaN, and no Infinity
    assert (saved["format"], saved["machine"]["versions"]["torch"]) == (1, torch.__version__)
    again = sw.load(str(path))
    assert (type(again), repr(again)) == (type(result), repr(result))
    assert (again._repr_html_(), pixels(again)) == (result._repr_html_(), pixels(result))
    assert again.to_frame().equals(result.to_frame())
    if name == "diagnosis":
        assert (again.batches, again.syncs, repr(again.syncs)) == (
            result.batches,
            result.syncs,
            repr(result.syncs),
        )
        assert (repr(again.trace), pixels(again.trace)) == (
            repr(result.trace),
            pixels(result.trace),
        )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_an_editor_saved_again(path, encoding):
    (result := MAKERS["comparison"]()).save(path)
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert sw.load(path) == result


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda text: text[:-9], "cut short"),
        (lambda text: "[]", "holds none of"),
        (lambda text: text.replace('"format": 1', '"format": 2'), "format 2.*Upgrade"),
        (lambda text: text.replace('"samples"', '"simples"'), "damaged.*samples"),
    ],
)
def test_a_bad_file_is_named_with_its_cause(path, spoil, message):
    MAKERS["measurement"]().save(path)
    path.write_text(spoil(path.read_text()))
    with pytest.raises(ValueError, match=f"result.json.*{message}"):
        sw.load(path)


def test_a_missing_folder_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no folder .*absent"):
        MAKERS["measurement"]().save(tmp_path / "absent/result.json")
