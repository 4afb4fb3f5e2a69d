"""Give the JSON of an old `run.json`, `changes.jsonl` or `state.json` today's keys."""

from typing import Any

from orarl.trainer.run.changes import ChangeKind, Part
from orarl.trainer.run.layout import FORMAT

NOT_RECORDED = "not recorded"  # in a fingerprint, in place of a digest; it equals none

# Formats 1 and 2 used these phrases as keys. They must stay as they were stored, however today's wording changes.
OLD_PART_KEYS = {
    "the starting weights": Part.MODEL_WEIGHTS,
    "the starting model's config.json": Part.MODEL_CONFIG,
    "the starting adapter": Part.ADAPTER_WEIGHTS,
    "the teacher": Part.TEACHER_WEIGHTS,
    "the training rows": Part.TRAINING_TOKENS,
    "the training sources' own settings": Part.SOURCE_SETTINGS,
    "the rows that are drawn from": Part.POOL,
    "the validation rows or limits": Part.VALIDATION,
    "the reward's code": Part.REWARD_CODE,
    "the tools' code": Part.TOOL_CODE,
    "the method's code": Part.METHOD_CODE,
}


def upgrade_metadata(saved: dict[str, Any]) -> dict[str, Any]:
    """Return `run.json` with today's keys. Its `format` stays, as `migrations.settings` has more to add."""
    if saved["format"] >= FORMAT:
        return saved
    upgraded = dict(saved)
    kept = upgraded.pop("kept", {})
    upgraded["pinned_defaults"] = {key: {"asked": asked, "used": used} for key, (asked, used) in kept.items()}
    return upgraded


def upgrade_change(saved: dict[str, Any]) -> dict[str, Any]:
    """Return a line of `changes.jsonl` with a kind and a subject. Format 2 stored only the sentence."""
    if "kind" in saved:
        return saved
    for phrase, part in OLD_PART_KEYS.items():
        if saved["change"] == f"{phrase} changed":
            return saved | {"kind": ChangeKind.PART_CHANGED, "subject": part}
    return saved | {"kind": ChangeKind.RELEASE_NOTE, "subject": None}


def upgrade_state(saved: dict[str, Any]) -> dict[str, Any]:
    """Return `state.json` with today's keys. Its `format` stays, as its digests are still that format's."""
    if saved["format"] >= FORMAT:
        return saved
    phases = [*saved.get("earlier_phases", ()), saved]  # the method's phase lay at the top level
    return {
        "format": saved["format"],
        "step": saved["step"],
        "metrics": saved["metrics"],
        "hooks_ran": saved.get("settled", True),
        "fingerprint": upgrade_fingerprint_keys(saved["identity"], saved.get("watched", {})),
        "phases": [_upgrade_phase(phase) for phase in phases],
        "checksums": saved["checksums"],
    }


def upgrade_fingerprint_keys(fixed: dict[str, str], watched: dict[str, str]) -> dict[str, Any]:
    """Return the two mappings of an old fingerprint as the JSON of a `RunFingerprint`."""
    return {
        "must_match": {OLD_PART_KEYS.get(key, key): value for key, value in fixed.items()},
        "may_change": {OLD_PART_KEYS.get(key, key): value for key, value in watched.items()},
        "inputs": NOT_RECORDED,
    }


def _upgrade_phase(saved: dict[str, Any]) -> dict[str, Any]:
    stages = dict(saved["stages"])
    stages |= stages.pop("refill", {})  # it held the states of the stages that it repeats
    if "media" in stages:  # format 1 counted the failures, and did not list the files
        stages["media"] = {"broken": stages["media"].get("broken", [])}
    return {
        "draws": saved["draws"],
        "sampled_ahead": saved["sampled_ahead"],
        "times_drawn": saved.get("times_drawn", {}),
        "stages": stages,
    }
