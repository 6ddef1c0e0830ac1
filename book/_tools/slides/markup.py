"""Markdown and code as a slide's HTML."""

from html import escape
from typing import Any

from markdown_it import MarkdownIt
from mdit_py_plugins.dollarmath import dollarmath_plugin
from pygments import highlight
from pygments.formatters import HtmlFormatter
from pygments.lexers import get_lexer_by_name


def highlighted(source: str, language: str = "python", _attributes: str = "") -> str:
    marked = highlight(source, get_lexer_by_name(language or "text"), HtmlFormatter(nowrap=True))
    return f'<pre class="code">{marked}</pre>'


def _maths(source: str, options: dict[str, Any]) -> str:
    return (r"\[{}\]" if options["display_mode"] else r"\({}\)").format(escape(source))


MARKDOWN = MarkdownIt("commonmark", {"highlight": highlighted}).enable("table")
MARKDOWN.use(dollarmath_plugin, renderer=_maths)
