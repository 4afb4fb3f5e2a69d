"""List the config's keys, as `--help` prints them and as docs/config.md holds them."""

import json
import textwrap
from itertools import groupby
from typing import Any

from orarl.config.groups import groups
from orarl.config.schema import KEYS
from orarl.options import Option

HELP_WIDTH = 100
HELP_INDENT = " " * 6
# A group's `name` is not listed, as it is set by choosing from the group.
LISTED_KEYS = [key for key in KEYS if not key.endswith(".name")]


def help_text(usage: str) -> str:
    """Return what `--help` prints: a command's usage, the groups, and every key."""
    lines = [usage.strip(), "", "Groups:"]
    for group, choices in groups().items():
        lines.append(f"  {group}={'|'.join(choices)}")
    lines += ["", "Keys, with their defaults:"]
    for key in LISTED_KEYS:
        default, option = KEYS[key]
        lines.append(f"  {key}={_as_typed(default)}")
        lines.append(textwrap.indent(textwrap.fill(_describe(option), HELP_WIDTH), HELP_INDENT))
    return "\n".join(lines)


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


def _as_typed(value: Any) -> str:
    """Write a value as one would type it on a command line."""
    if isinstance(value, str):
        return value
    return json.dumps(value, separators=(",", ":")).replace('"', "")


def _describe(option: Option) -> str:
    if option.choices is None:
        return option.help
    return f"{option.help} One of: {', '.join(option.choices)}."
