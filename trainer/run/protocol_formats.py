"""Bring an `orarl.json` of an earlier format up to today's. No other module knows those formats."""

from pathlib import Path
from typing import Any

from orarl.tasks import CUSTOM, TASKS

FORMAT = 3
TEMPLATE = "orarl_prompt.jinja"
GENERAL = "general"  # stands for the sources without settings, whose names format 2 did not keep


def migrated(saved: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Return what the export in `folder` would hold if it were written today."""
    if saved["format"] == 1:
        saved = _format_2(saved)
    if saved["format"] == 2:
        saved = _format_3(saved, folder)
    return saved


def _format_2(saved: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had one token limit for every task, and no settings."""
    limits = dict.fromkeys((*TASKS, CUSTOM), saved["max_new_tokens"])
    absent = {"tools": [], "merged_adapter": False, "settings": {"reward.function": ["task"]}}
    return absent | saved | {"format": 2, "max_new_tokens_by_task": limits}


def _format_3(saved: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Format 2 kept some settings under names of its own, and the sources among the settings."""
    settings = dict(saved["settings"])
    sources = {name: source | {"name": name} for name, source in settings.pop("sources", {}).items()}
    if sources and not saved["every_source_has_settings"]:
        sources.setdefault(GENERAL, {})
    settings |= {f"media.{name}": value for name, value in (saved["media"] or {}).items()}
    settings["data.chat_template_kwargs"] = saved["chat_template_kwargs"]
    settings["data.legacy_reading"] = True  # as its validation read the records
    if (folder / TEMPLATE).is_file():
        settings["data.format_prompt"] = TEMPLATE
    absent = {"step": None, "dtype": None, "seed": 42, "longest_label": 0}
    return absent | saved | {"format": 3, "settings": settings, "sources": sources}
