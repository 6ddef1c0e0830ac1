"""The site on a phone's screen."""

import pytest
from playwright.sync_api import expect

from book._tools.checkout import ROOT, find_chapters

PHONE = 375
OFF_THE_SCREEN = f"""(cells) => cells
  .filter((it) => it.checkVisibility() && it.getBoundingClientRect().right > {PHONE})
  .map((it) => it.innerText)"""


@pytest.fixture
def tap_into(visit):
    return lambda name: visit(f"{name}.html", width=PHONE, has_touch=True)


def test_the_menu_works(tap_into):
    page = tap_into("book/index")
    entry = page.locator("nav.bd-links a", has_text="Data loading")
    expect(entry).not_to_be_in_viewport()
    page.locator(".primary-toggle:visible").tap()
    entry.tap()
    expect(page.locator("article h1:visible")).to_contain_text("Data loading")
    page.wait_for_load_state()


def test_the_contents_close_on_the_section_that_was_chosen(tap_into):
    page = tap_into("notebooks/01_async_timing")
    page.locator(".secondary-toggle:visible").tap()
    drawer = page.locator("#pst-secondary-sidebar-modal")
    drawer.get_by_role("link", name="Events and streams").tap()
    expect(drawer).to_be_hidden()
    expect(page.locator("#events-and-streams > h2")).to_be_in_viewport()


def test_a_figure_opens_at_twice_the_size_by_tap_or_by_key(tap_into):
    page = tap_into("notebooks/01_async_timing")
    figure, opened = page.locator(".cell_output img:visible").first, page.locator(".sw-viewer img")
    for press in (figure.tap, lambda: figure.press("Enter")):
        press()
        assert opened.evaluate("it => it.src") == figure.evaluate("it => it.src")
        assert opened.bounding_box()["width"] > 2 * figure.bounding_box()["width"]
        page.get_by_role("button", name="Close").tap()
        expect(opened).to_be_hidden()


def test_a_comparison_shows_its_result_first(tap_into):
    page = tap_into("notebooks/02_fair_comparisons")
    row = page.locator("[data-cell=compare-helper] tr:visible", has_text="40% more work")
    boxes = {
        cell.get_attribute("data-label"): cell.bounding_box() for cell in row.locator("td").all()
    }
    order = sorted(boxes, key=lambda label: (round(boxes[label]["y"]), boxes[label]["x"]))
    assert order == ["variant", "speed-up", "verdict", "per call", "95% interval"]


@pytest.mark.parametrize(
    "name",
    [
        *(f"notebooks/{path.stem}" for path in find_chapters(ROOT)),
        *(f"book/{page}" for page in ("symptoms", "evidence", "benchmarks", "teaching")),
    ],
)
def test_no_table_hides_a_column_for_any_machine(tap_into, name):
    page = tap_into(name)
    cells = page.locator("article.bd-article td")
    assert cells.evaluate_all(OFF_THE_SCREEN) == []
    for option in page.locator("#sw-machine option").all():
        page.select_option("#sw-machine", option.get_attribute("value"))
        assert cells.evaluate_all(OFF_THE_SCREEN) == []
