"""The traces that chapter 4 ships."""

import gzip
import json

import pytest

import stepwatch as sw
from stepwatch.teaching import traces


@pytest.mark.parametrize(
    ("path", "bottleneck", "kernels"),
    [(traces.BERT, "overhead", 60), (traces.UNKNOWN, "data", 1605)],
)
def test_a_shipped_trace_is_as_the_chapter_says_and_has_its_notice(path, bottleneck, kernels):
    trace = sw.read_trace(path)
    assert (trace.bottleneck, trace.kernel_count) == (bottleneck, kernels)
    assert path.name in path.with_name("NOTICE.txt").read_text()
    # A trace's metadata can hold the recording machine's environment, secrets included.
    assert "metadata" not in json.loads(gzip.decompress(path.read_bytes()))
