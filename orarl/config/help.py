"""The list of keys, as `--help` prints it and as docs/config.md holds it."""

import json
import textwrap
from itertools import groupby
from pathlib import Path
from typing import Any

from orarl.config.schema import Config
from orarl.options import walk


def groups() -> dict[str, list[str]]:
    folders = (Path(__file__).parent / name for name in ("algorithm", "rollout", "workers", "sampler"))
    return {folder.name: sorted(path.stem for path in folder.glob("*.yaml")) for folder in folders}


def _shown(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":")).replace('"', "")


def _meaning(limits: Any) -> str:
    return limits["meaning"] + (f" One of: {', '.join(limits['choices'])}." if "choices" in limits else "")


def help_text(usage: str) -> str:
    lines = [usage.strip(), "", "Groups:", *(f"  {name}={'|'.join(options)}" for name, options in groups().items())]
    lines += ["", "Keys, with their defaults:"]
    for key, value, limits in walk(Config()):
        if not key.endswith(".name"):
            lines += [f"  {key}={_shown(value)}", textwrap.indent(textwrap.fill(_meaning(limits), 100), " " * 6)]
    return "\n".join(lines)


def markdown_tables() -> str:
    lines = []
    for section, keys in groupby(walk(Config()), key=lambda item: item[0].partition(".")[0]):
        lines += [f"## {section}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for key, value, limits in keys:
            if not key.endswith(".name"):
                lines.append(f"| `{key}`{' †' * limits['free']} | `{_shown(value)}` | {_meaning(limits)} |")
        lines.append("")
    return "\n".join(lines)
