r"""Read `\n` and `\t` in the text settings of a command line, where a real newline or tab is hard to type."""

import re
from typing import Any

ESCAPED_KEYS = ("data.oracle_template", "data.instruction", "data.system_prompt", "teacher.hint", "rollout.stop")

# LaTeX commands that begin with a backslash and an n, without those two: \ne, \neq, \neg, \nu and so on.
_LATEX_AFTER_N = "e|eq|eg|u|i|ot|otin|abla|mid|leq|geq|exists|ewline|onumber|parallel|subseteq"
_ESCAPE = re.compile(
    rf"""
    \\\\[nt]                                 # a doubled backslash, which stands for a single one
    | \\n(?!(?:{_LATEX_AFTER_N})(?![a-zA-Z]))  # a newline, unless it begins one of those commands
    | \\t(?![a-z])                           # a tab, unless it begins a command such as \text
    """,
    re.VERBOSE,
)
_MEANINGS = {r"\n": "\n", r"\t": "\t", r"\\n": r"\n", r"\\t": r"\t"}


def read_escapes(value: Any) -> Any:
    r"""Replace `\n` and `\t` in a text, or in a list of texts. LaTeX's `\neq` and `\text` stay; `\\n` gives `\n`."""
    if isinstance(value, list):
        return [read_escapes(item) for item in value]
    if isinstance(value, str):
        return _ESCAPE.sub(lambda match: _MEANINGS[match[0]], value)
    return value
