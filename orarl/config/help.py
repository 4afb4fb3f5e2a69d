"""List the config's keys, as `orarl keys` prints them and as docs/config.md holds them."""

import json
import re
import textwrap
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from orarl.config.groups import groups
from orarl.config.schema import KEYS
from orarl.options import Option

HELP_WIDTH = 100
HELP_INDENT = " " * 4
# A group's `name` is not listed, as it is set by choosing from the group.
LISTED_KEYS = [key for key in KEYS if not key.endswith(".name")]


def find_keys(words: Sequence[str]) -> list[str]:
    """Return the keys whose name or description has all of these words."""
    return [key for key in LISTED_KEYS if _has_all(f"{key} {_describe(KEYS[key][1])}", words)]


def describe_groups(words: Sequence[str]) -> list[str]:
    """Return a line for each group, such as `algorithm`, whose name or choices have all of these words."""
    lines = [f"{group}={'|'.join(choices)}" for group, choices in groups().items()]
    return [line for line in lines if _has_all(line, words)]


def describe_keys(keys: Sequence[str]) -> list[str]:
    """Return each key with its default, and its description under it."""
    lines = []
    for key in keys:
        default, option = KEYS[key]
        lines.append(f"{key}={_as_typed(default)}")
        lines.append(textwrap.indent(textwrap.fill(_describe(option), HELP_WIDTH), HELP_INDENT))
    return lines


def markdown_tables() -> str:
    """Return a table of keys for each section. A dagger marks the keys that may change when a run is resumed."""
    lines = []
    for section, keys in groupby(LISTED_KEYS, key=lambda key: key.partition(".")[0]):
        lines += [f"## {section}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for key in keys:
            default, option = KEYS[key]
            dagger = " †" if option.free else ""
            lines.append(f"| `{key}`{dagger} | `{_as_typed(default)}` | {_describe(option)} |")
        lines.append("")
    return "\n".join(lines)


def _has_all(text: str, words: Sequence[str]) -> bool:
    """Compare without regard to case, hyphens and underscores, so that `micro batch` finds `micro_batch_tokens`."""
    return all(_folded(word) in _folded(text) for word in words)


def _folded(text: str) -> str:
    return re.sub("[-_ ]", "", text.casefold())


def _as_typed(value: Any) -> str:
    """Write a value as one would type it on a command line."""
    if isinstance(value, str):
        return value.replace("\n", "\\n")
    return json.dumps(value, separators=(",", ":")).replace('"', "")


def _describe(option: Option) -> str:
    if option.choices is None:
        return option.help
    return f"{option.help} One of: {', '.join(option.choices)}."
