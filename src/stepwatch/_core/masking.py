"""Hiding what may be a secret in the user's code and commands, since reports get passed around."""

import re
import shlex

MASK = "…"
MAX_LENGTH = 16  # characters. Names such as "attention_mask" fit, and keys and tokens do not.
MAX_MIXED_LENGTH = 8  # for text with letters and digits, as a password has
SECRET_NAME = re.compile(r"(?i)passw|pwd|secret|credential|auth|api.?key|[-_]key\b|token(?![a-z])")
COMMENT_OR_STRING = re.compile(
    r"""(?P<comment>[ \t]*\#[^\n]*)
      | (?P<block>\"{3}|'{3}) (?P<lines>(?:\\.|[^\\])*?) (?:(?P=block)|\Z)
      | (?P<quote>["']) (?P<text>(?:\\.|[^\\\n])*?) (?:(?P=quote)|$)""",
    re.VERBOSE | re.DOTALL | re.MULTILINE,
)
KEY_LIKE = re.compile(r"\b(?=[A-Za-z]*\d)[A-Za-z\d]{24,}\b")


def masked_code(code: str) -> str:
    """Python code with no comments, and with its long strings masked. Lines keep their numbers."""

    def replace(match: re.Match[str]) -> str:
        if match["comment"]:
            return ""
        quote, text = match["block"] or match["quote"], match["lines"] or match["text"] or ""
        before = code[code.rfind("\n", 0, match.start()) + 1 : match.start()]
        if "\n" in text or _may_be_secret(text, before):
            return quote + MASK + "\n" * text.count("\n") + quote
        return match[0]

    return KEY_LIKE.sub(MASK, COMMENT_OR_STRING.sub(replace, code))


def masked_command(command: str) -> str:
    """A shell command with its long values masked. Options' names and Python files stay."""
    shown, previous = [], ""
    for word in shlex.split(command):
        name, equals, value = word.partition("=")
        # A key in base 64 ends with "=".
        if not value.strip("=") or not re.fullmatch(r"[\w.+-]+", name):
            name, equals, value = "", "", word
        is_option = re.fullmatch(r"--?[a-z][a-z_.-]*", word)
        is_program = previous in ("cd", "-m") or re.search(r"(\.py|python[\d.]*|torchrun)$", word)
        option = previous if previous.startswith("-") and "=" not in previous else ""
        if not is_option and not is_program and _may_be_secret(value, name or option):
            value = MASK
        shown.append(name + equals + (shlex.quote(value) if " " in value else value))
        previous = word
    return " ".join(shown)


def masked_traceback(text: str) -> str:
    """A traceback with its lines of code masked. Python indents those by four spaces."""
    return re.sub(r"(?m)^    .*", lambda line: masked_code(line[0]), text)


def _may_be_secret(text: str, name: str) -> bool:
    """Judge the text by its length, and by `name`: its option, or the start of its line."""
    is_mixed = re.search(r"\d", text) and re.search(r"[A-Za-z]", text)
    longest = MAX_MIXED_LENGTH if is_mixed else MAX_LENGTH
    return len(text) > longest or bool(text and SECRET_NAME.search(name))
