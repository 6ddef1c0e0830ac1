"""Finding Markdown and TeX that reached the screen as it was typed."""

import re

PROSE = """(root) => {
  const copy = root.cloneNode(true);
  copy.querySelectorAll("code, pre, dt, script, style, .notes").forEach((it) => it.remove());
  return copy.textContent;
}"""


def unrendered_in(element):
    return re.findall(r".{0,30}(?:\$|\\\(|\*\*|\]\(|<!--|``).{0,30}", element.evaluate(PROSE))
