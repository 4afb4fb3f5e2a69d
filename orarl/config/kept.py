"""Settings that a run keeps from its start, although the same command would now choose others.

`run.json` lists them under `kept`, each as [what the command asks for, what the run uses].
"""

import json
from collections.abc import Iterator
from functools import reduce
from pathlib import Path
from typing import Any

import yaml

from orarl.config.options import walk
from orarl.config.recipes import method_settings
from orarl.config.reference import groups
from orarl.config.schema import Config, SamplerConfig

Kept = dict[str, list[Any]]
POOL_KEYS = "name", "start", "end", "task_ids", "length"  # the sampler's keys that are not a curriculum's


def get(config: Any, key: str) -> Any:
    return reduce(getattr, key.split("."), config)


def put(config: Any, key: str, value: Any) -> None:
    section, _, name = key.rpartition(".")
    setattr(get(config, section), name, value)


def read_marker(folder: Path) -> dict[str, Any]:
    """A run folder's `run.json`, in today's format. Empty if it is absent or damaged, which claiming it reports."""
    try:
        marker = dict(json.loads((folder / "run.json").read_bytes()))
        if marker["format"] == 1:
            marker |= {"began_in_format": 1, "kept": _kept_from_format_1(saved_settings(folder))}
        return marker
    except (OSError, ValueError, KeyError, TypeError, yaml.YAMLError):
        return {}


def saved_settings(folder: Path) -> dict[str, Any]:
    """The run's `config.yaml`, by dotted key."""
    known = {key for key, _, _ in walk(Config())}

    def flat(tree: Any, prefix: str) -> Iterator[tuple[str, Any]]:
        for key, value in dict(tree).items():
            nested = isinstance(value, dict) and prefix + key not in known
            yield from flat(value, f"{prefix}{key}.") if nested else [(prefix + key, value)]

    return dict(flat(yaml.safe_load((folder / "config.yaml").read_bytes()), ""))


def keep_settings(config: Config) -> None:
    """Where `trainer.output_dir` holds a run that can be resumed, give `config` what that run keeps."""
    folder = Path(str(config.trainer.output_dir))
    if any(folder.glob("checkpoints/step_*/state.json")):
        known = {key for key, _, _ in walk(config)}
        for key, (asked, used) in read_marker(folder).get("kept", {}).items():
            if key in known and get(config, key) == asked:
                put(config, key, used)


def _kept_from_format_1(saved: dict[str, Any]) -> Kept:
    """Format 1 had other defaults, ran some recipes as another method than they named, and ignored two settings."""
    changed = "actor.lr", "rollout.max_new_tokens", "data.min_oracle_reward", "reward.on_failure"
    kept = {key: [get(Config(), key), saved[key]] for key in changed}
    kept["actor.importance_cap"] = [None, saved["actor.importance_cap"] or 0.0]
    if saved["algorithm.name"] in groups()["algorithm"]:
        kept |= {key: [value, saved[key]] for key, value in method_settings(saved["algorithm.name"]).items()}
    if saved["model.lora_rank"]:
        kept["reference.ema"] = [saved["reference.ema"], False]
    if saved["sampler.task_ids"]:
        unused = (key for key, _, _ in walk(SamplerConfig()) if key not in POOL_KEYS[1:])
        kept |= {f"sampler.{key}": [saved[f"sampler.{key}"], get(SamplerConfig(), key)] for key in unused}
    return {key: pair for key, pair in kept.items() if pair[0] != pair[1]}
