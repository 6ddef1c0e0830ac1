"""Finding Markdown and TeX that reached the screen as it was typed."""

import re

PROSE = """(root) => {
  const copy = root.cloneNode(true);
  copy.querySelectorAll("code, pre, dt, script, style, .notes").forEach((it) => it.remove());
  return copy.textContent;
}"""


def unrendered_in(element):
    marks = r"\$|\\\(|\*\*(?!options)|\]\(|<!--|``"  # One helper takes **options.
    return re.findall(rf".{{0,30}}(?:{marks}).{{0,30}}", element.evaluate(PROSE))
