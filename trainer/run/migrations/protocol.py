"""Bring an export's `orarl.json` of an earlier format up to today's."""

from pathlib import Path
from typing import Any

from orarl.tasks import CUSTOM, TASKS

FORMAT_2_TEMPLATE = "orarl_prompt.jinja"
GENERAL_SOURCE = "general"  # stands for the sources without settings, whose names format 2 did not keep


def upgrade_protocol(saved: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return what the export in `folder` would hold if it were written today."""
    if saved["format"] == 1:
        saved = _to_format_2(saved)
    if saved["format"] == 2:
        saved = _to_format_3(saved, folder)
    return saved


def _to_format_2(saved: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had one token limit for every task, and no settings."""
    defaults = {"tools": [], "merged_adapter": False, "settings": {"reward.function": ["task"]}}
    limits = dict.fromkeys((*TASKS, CUSTOM), saved["max_new_tokens"])
    return defaults | saved | {"format": 2, "max_new_tokens_by_task": limits}


def _to_format_3(saved: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Format 2 kept the media and template settings at the top level, and the sources among the settings."""
    settings = dict(saved["settings"])
    sources = {name: source | {"name": name} for name, source in settings.pop("sources", {}).items()}
    if sources and not saved["every_source_has_settings"]:
        sources.setdefault(GENERAL_SOURCE, {})

    for name, value in (saved["media"] or {}).items():
        settings[f"media.{name}"] = value
    settings["data.chat_template_kwargs"] = saved["chat_template_kwargs"]
    settings["data.legacy_reading"] = True  # read records as its validation did
    settings["data.instruction_position"] = "after"
    if (folder / FORMAT_2_TEMPLATE).is_file():
        settings["data.format_prompt"] = FORMAT_2_TEMPLATE

    defaults = {"step": None, "dtype": None, "seed": 42, "longest_label": 0}
    return defaults | saved | {"format": 3, "settings": settings, "sources": sources}
