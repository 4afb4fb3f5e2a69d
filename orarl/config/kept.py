"""Settings that a run keeps from its start, although the same command would now choose others.

`run.json` lists them under `kept`, each as [what the command asks for, what the run uses].
"""

from pathlib import Path
from typing import Any

from orarl.config.recipes import method_settings
from orarl.config.reference import groups
from orarl.config.schema import KEYS, Config
from orarl.trainer.run_folder import RunFolder

Kept = dict[str, list[Any]]


def kept_by(run: RunFolder) -> Kept:
    marker = run.marker()
    return _kept_from_format_1(run.settings(KEYS)) if marker["format"] == 1 else marker["kept"]


def with_kept_settings(config: Config) -> Config:
    """Where `trainer.output_dir` holds a run that can be resumed, `config` with what that run keeps."""
    run, now = RunFolder(Path(str(config.trainer.output_dir))), config.settings()
    kept = kept_by(run) if run.checkpoints.steps() else {}
    return config.with_settings({key: used for key, (asked, used) in kept.items() if key in now and now[key] == asked})


def _kept_from_format_1(saved: dict[str, Any]) -> Kept:
    """Format 1 had other defaults, ran some recipes as another method than they named, and ignored two settings."""
    if not saved:
        return {}
    changed = "actor.lr", "rollout.max_new_tokens", "data.min_oracle_reward", "reward.on_failure"
    kept = {key: [KEYS[key][0], saved[key]] for key in changed}
    kept["actor.importance_cap"] = [None, saved["actor.importance_cap"] or 0.0]
    if saved["algorithm.name"] in groups()["algorithm"]:
        named = method_settings(saved["algorithm.name"])
        parts = "oracle", "estimator", "collect", "stages", "loss", "scale_rewards"
        kept |= {key: [named[key], saved[key]] for key in (*(f"algorithm.{part}" for part in parts), "maxent.enabled")}
    if saved["data.task"] == "video_qa":  # multiple_choice was another name for it
        kept["data.task"] = ["multiple_choice", "video_qa"]
    if saved["model.lora_rank"]:
        kept["reference.ema"] = [saved["reference.ema"], False]
    if saved["sampler.task_ids"]:
        curriculum = [key for key, (_, limits) in KEYS.items() if key.startswith("sampler.") and "needs" in limits]
        kept |= {key: [saved[key], KEYS[key][0]] for key in ("sampler.name", *curriculum)}
    return {key: pair for key, pair in kept.items() if pair[0] != pair[1]}
