"""Hiding what may be a secret in the user's code and commands, since reports get passed around."""

import re
import shlex

MASK = "…"
LONGEST_PLAIN = 16  # characters. Names such as "attention_mask" fit, and keys and tokens do not.
LONGEST_MIXED = 8  # for text with letters and digits, as a password has
SECRET_NAME = re.compile(
    r"(?i)passw|pwd|secret|credential|auth|api.?key|access.?key|token(?![a-z])"
)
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
        # The name that the string is given to: password="...", or headers["token"] = "...".
        given_to = re.search(r"([\w-]+)[\"'\]]*\s*[=:(]\s*[a-z]{0,2}$", before[-80:])
        if "\n" in text or _may_be_secret(text, given_to[1] if given_to else ""):
            return quote + MASK + "\n" * text.count("\n") + quote
        return match[0]

    return KEY_LIKE.sub(MASK, COMMENT_OR_STRING.sub(replace, code))


def masked_command(command: str) -> str:
    """A shell command with its long values masked. Options' names and Python files stay."""
    shown, previous = [], ""
    for word in shlex.split(command):
        name, equals, value = word.partition("=")
        if not equals or not re.fullmatch(r"[\w.+-]+", name):
            name, equals, value = "", "", word
        is_option = re.fullmatch(r"--?[a-z][a-z_.-]*", word)
        is_program = previous in ("cd", "-m") or re.search(r"(\.py|python[\d.]*|torchrun)$", word)
        option = previous if previous.startswith("-") and "=" not in previous else ""
        if not is_option and not is_program and _may_be_secret(value, name or option):
            value = MASK
        shown.append(name + equals + (shlex.quote(value) if " " in value else value))
        previous = word
    return " ".join(shown)


def _may_be_secret(text: str, name: str) -> bool:
    is_mixed = re.search(r"\d", text) and re.search(r"[A-Za-z]", text)
    longest = LONGEST_MIXED if is_mixed else LONGEST_PLAIN
    return len(text) > longest or bool(text and SECRET_NAME.search(name))
