"""The diff in the fold of an output whose cell has changed."""

from bs4 import BeautifulSoup

from book._tools.site.code_diff import diff_html


def rows(old, new):
    diff = BeautifulSoup(diff_html(old, new), "html.parser").pre
    return [(row.name, row.get_text()) for row in diff.children]


def test_distant_changes_keep_their_context_and_skip_what_lies_between():
    old = list("abcdefghi")
    new = ["A", *old[1:], "j"]
    assert rows("\n".join(old), "\n".join(new)) == [
        ("del", "- a"),
        ("ins", "+ A"),
        ("span", "  b"),
        ("span", "  c"),
        ("span", "⋯"),
        ("span", "  h"),
        ("span", "  i"),
        ("ins", "+ j"),
    ]


def test_code_that_looks_like_markup_or_like_a_diff_stays_text():
    assert rows("@@ <b>", "-- x < 1") == [("del", "- @@ <b>"), ("ins", "+ -- x < 1")]
