"""Keep an old run's command meaning what it meant, although defaults and the reading of settings have changed."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from orarl.config.escapes import ESCAPED_KEYS, read_escapes
from orarl.config.groups import groups, method_settings
from orarl.config.schema import KEYS, Config
from orarl.trainer.run.layout import DROPPED_ROWS_FILE, FORMAT, ROWS_WITHOUT_ORACLE_FILE, Length, PinnedDefault

if TYPE_CHECKING:
    from orarl.trainer.run.folder import RunFolder

NamedSettings = list[tuple[str, Any]]  # the keys and values that a default folder is named after

# The keys that had another default in format 1.
CHANGED_DEFAULTS = ("actor.lr", "rollout.max_new_tokens", "data.min_oracle_reward", "reward.on_failure")
# What formats 1 and 2 did where a command leaves these keys at today's default.
EARLIER_BEHAVIOUR = {
    "data.legacy_reading": True,
    "data.instruction_position": "after",
    "data.prompts_per_step": 4,
    "data.val_share": 0.0,
    "validation.allow_overlap": True,
    "trainer.val_every": 0,
    "trainer.export": "last",
    "rollout.name": "transformers",
    "workers.name": "local",
    "reward.processes": 2,
}
EARLIER_DEFAULT_METHOD = "orarl"
# Format 1 ran some recipes as another method than they named. These keys say which method it was.
METHOD_KEYS = (
    "algorithm.oracle",
    "algorithm.estimator",
    "algorithm.collect",
    "algorithm.stages",
    "algorithm.loss",
    "algorithm.scale_rewards",
    "maxent.enabled",
)
# The keys of `sampler` that choose the records, and not their order.
POOL_KEYS = ("sampler.start", "sampler.end", "sampler.task_ids", "sampler.length")


def pinned_defaults(run: RunFolder) -> dict[str, PinnedDefault]:
    """Return what a run of any format keeps from its start. An old run also keeps its release's behaviour."""
    metadata = run.metadata
    pinned = dict(metadata.pinned_defaults)
    if metadata.format >= FORMAT:
        return pinned
    saved = run.settings(KEYS)
    if not saved:
        return pinned

    if metadata.format == 1:
        pinned = _pinned_by_format_1(saved)
    if saved["algorithm.name"] == "auto":  # its RL had no oracles
        for key in ("algorithm.oracle", "algorithm.collect"):
            pinned[key] = PinnedDefault(asked=method_settings("auto")[key], used=saved[key])
    for key, value in EARLIER_BEHAVIOUR.items():
        if saved.get(key, value) == value:  # otherwise the run's command sets it
            pinned[key] = PinnedDefault(asked=KEYS[key].default, used=value)
    for key in ESCAPED_KEYS:  # a typed backslash and n stayed two characters
        if key in saved:
            pinned[key] = PinnedDefault(asked=read_escapes(saved[key]), used=saved[key])
    if saved.get("env.url"):  # an unfinished episode got the sum of its steps' rewards
        pinned["env.unfinished_reward"] = PinnedDefault(asked=None, used="sum")
    return {key: pin for key, pin in pinned.items() if pin.asked != pin.used and key in KEYS}


def _pinned_by_format_1(saved: dict[str, Any]) -> dict[str, PinnedDefault]:
    pinned = {key: PinnedDefault(asked=KEYS[key].default, used=saved[key]) for key in CHANGED_DEFAULTS}
    pinned["actor.importance_cap"] = PinnedDefault(asked=None, used=saved["actor.importance_cap"] or 0.0)
    pinned["trainer.sft_steps"] = PinnedDefault(asked="auto", used=0)

    if saved["algorithm.name"] in groups()["algorithm"]:
        named_method = method_settings(saved["algorithm.name"])
        for key in METHOD_KEYS:
            pinned[key] = PinnedDefault(asked=named_method[key], used=saved[key])
    if saved["data.task"] == "video_qa":  # multiple_choice was another name for it
        pinned["data.task"] = PinnedDefault(asked="multiple_choice", used="video_qa")

    # Format 1 ignored a moving reference under LoRA, and a curriculum beside `sampler.task_ids`.
    if saved["model.lora_rank"]:
        pinned["reference.ema"] = PinnedDefault(asked=saved["reference.ema"], used=False)
    if saved["sampler.task_ids"]:
        for key in saved:
            if key.startswith("sampler.") and key not in POOL_KEYS:
                pinned[key] = PinnedDefault(asked=saved[key], used=KEYS[key].default)
    return pinned


def with_earlier_default_method(asked: Config) -> Config | None:
    """Return the config that the earlier releases made of a command, or None if it names its method."""
    if asked.algorithm.name != "auto" or {"algorithm", "algorithm.name"} & asked.given:
        return None
    settings = method_settings(EARLIER_DEFAULT_METHOD) | {"algorithm.name": EARLIER_DEFAULT_METHOD}
    return asked.with_settings({key: value for key, value in settings.items() if key not in asked.given})


def earlier_folder_settings(settings: NamedSettings) -> Iterator[NamedSettings]:
    """Yield the settings that format 2 may have named this command's default folder after."""
    settings = [setting for setting in settings if setting not in EARLIER_BEHAVIOUR.items()]  # those were defaults
    yield settings
    yield [(key, _with_backslashes(value) if key in ESCAPED_KEYS else value) for key, value in settings]


def has_earlier_folder_name(run: RunFolder) -> bool:
    """Tell whether a run's default folder was named by the rule of `earlier_folder_settings`."""
    return run.metadata.began_in_format == 2


def _with_backslashes(value: Any) -> Any:
    if isinstance(value, list):
        return [_with_backslashes(item) for item in value]
    if isinstance(value, str):
        return value.replace("\n", r"\n").replace("\t", r"\t")
    return value


def stored_sft_setting(run: RunFolder) -> Any:
    """Return the `trainer.sft_steps` of a run of any format. Format 1 had no supervised steps."""
    return run.settings(["trainer.sft_steps"]).get("trainer.sft_steps", 0)


def stored_length(run: RunFolder, records: int) -> Length:
    """Return what the length of a run of any format was planned from.

    The old formats did not store it, so it is worked out from `records`: the number that were read, with dropped ones.
    """
    if length := run.metadata.length:
        return length
    trained_on = records - len(run.listed_rows(DROPPED_ROWS_FILE))
    supervised_steps = stored_sft_setting(run)
    if supervised_steps == "auto":
        sampled_steps = [row["step"] for row in run.history() if "reward/mean" in row]
        if sampled_steps:
            supervised_steps = sampled_steps[0] - 1
        else:
            labelled = trained_on - len(run.listed_rows(ROWS_WITHOUT_ORACLE_FILE))
            prompts_per_step = run.settings(["data.prompts_per_step"])["data.prompts_per_step"]
            steps_per_epoch = math.ceil(labelled / prompts_per_step)
            supervised_steps = max(steps_per_epoch, min(60, 8 * steps_per_epoch))  # the rule of those releases
    return Length(supervised_steps=supervised_steps, records=trained_on)
