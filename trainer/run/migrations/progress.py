"""Read format 1 of `OUT.progress`, the file of an unfinished prediction. It had only greedy responses."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orarl.redaction import hide
from orarl.runtime.digests import digest

DIGESTED_KEYS = (
    "model.dtype",
    "model.quantize",
    "rollout.stop",
    "env.factory",
    "tools.functions",
    "tools.max_turns",
    "tools.max_turn_tokens",
    "tools.max_output_tokens",
)


def pinned_settings(progress_file: Path) -> dict[str, Any]:
    """Return the settings that keep a prediction's prompts as they were when it began."""
    if not progress_file.is_file():
        return {}
    with progress_file.open("rb") as file:
        is_format_1 = file.readline().startswith(b'{"format": 1,')
    return {"data.instruction_position": "after", "data.legacy_reading": True} if is_format_1 else {}


def format_1_job_digest(weights: object, prompts: object, settings: Mapping[str, Any]) -> str:
    """Return the digest in the file's first line. `weights` must come from `sampled_weights_fingerprint`."""
    texts = {}
    for key in DIGESTED_KEYS:
        text = json.dumps(hide(settings[key]), sort_keys=True, ensure_ascii=False)
        texts[key] = re.sub(r'"[^"]*/([^"/]*\.py:)', r'"\1', text)  # "/home/me/tools.py:add" becomes "tools.py:add"
    return digest([weights, digest(prompts), texts])


def upgrade_progress_line(line: Any) -> list[list[Any]]:
    """Return a record's responses as pairs of text and truncation. Format 1 kept only one text."""
    return [[line, None]] if isinstance(line, str) else line
