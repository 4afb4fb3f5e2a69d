"""The built-in stages by name, and how a config's lists of names become a step's pipeline."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from orarl import plugins
from orarl.batch import Metrics
from orarl.errors import InputError, suggest
from orarl.trainer.stage import Context, Stage
from orarl.trainer.stages import advantage, likelihood, media, reward, reweight, rollout, teacher, update

if TYPE_CHECKING:
    from verl import DataProto

STAGES: dict[str, type[Stage]] = {
    "media": media.LoadMedia,
    "rollout": rollout.Rollout,
    "answer_cut": rollout.AnswerCut,
    "oracle": rollout.OracleRows,
    "diversity": rollout.Diversity,
    "reward": reward.Reward,
    "oracle_fallback": advantage.OracleFallback,
    "variance_filter": reward.VarianceFilter,
    "refill": reward.Refill,
    "reward_shaping": reward.RewardShaping,
    "forced_answer": likelihood.ForcedAnswer,
    "advantage": advantage.Advantage,
    "selection": advantage.Selection,
    "correction": advantage.Correction,
    "maxent": reweight.MaxEnt,
    "listwise": reweight.Listwise,
    "xdr": reweight.Xdr,
    "seed": reweight.Seed,
}
# Every method ends with these.
UPDATE_STAGES: dict[str, type[Stage]] = {
    "episode_rows": update.EpisodeRows,
    "teacher": teacher.Teacher,
    "kl_loss": update.KlLoss,
    "entropy_bonus": update.EntropyBonus,
    "update": update.Update,
}


class Pipeline(NamedTuple):
    """The stages that each of the `Trainer`'s four calls runs."""

    rollout: list[Stage]  # `algorithm.collect`, up to the first stage that scores
    score: list[Stage]  # the rest of `algorithm.collect`
    advantages: list[Stage]  # `algorithm.stages`
    update: list[Stage]


class FunctionStage(Stage):
    """A user's function `f(data, **settings) -> (data, metrics)`."""

    def __init__(self, context: Context, function: Callable[..., Any]) -> None:
        super().__init__(context)
        self.function = function

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        result = self.function(data)
        if not isinstance(result, tuple) or len(result) != 2:
            raise InputError(f"Stage {self.name} returned {type(result).__name__}. Return (data, metrics).")
        return result


def build_pipeline(context: Context) -> Pipeline:
    """Build the stages that the config lists, without those that its settings switch off."""
    algorithm = context.config.algorithm
    collect = _build_stages(context, algorithm.collect, "algorithm.collect", STAGES)
    advantages = _build_stages(context, algorithm.stages, "algorithm.stages", STAGES)
    updating = _build_stages(context, list(UPDATE_STAGES), "", UPDATE_STAGES)

    stages = [*collect, *advantages, *updating]
    for index, stage in enumerate(stages):
        stage.connect(earlier=stages[:index], later=stages[index + 1 :])
    first_scoring = next((index for index, stage in enumerate(collect) if stage.scores_rows), len(collect))
    return Pipeline(collect[:first_scoring], collect[first_scoring:], advantages, updating)


def _build_stages(context: Context, names: Sequence[str], key: str, known: Mapping[str, type[Stage]]) -> list[Stage]:
    stages = []
    for name in names:
        if name in known:
            stage = known[name](context)
            stage.name = name
        elif plugins.is_import_path(name):
            stage = _load_users_stage(context, name, key)
        else:
            raise InputError(f"{key}: no stage {name!r}. Use {', '.join(known)} or file.py:name.{suggest(name, known)}")
        if stage.enabled():
            stages.append(stage)
    return stages


def _load_users_stage(context: Context, import_path: str, key: str) -> Stage:
    loaded = plugins.load(import_path, key)
    name = plugins.short_name(import_path)
    arguments = context.config.algorithm.stage_args.get(name, {})
    plugins.check_call(loaded, arguments, f"algorithm.stage_args.{name}")
    bound = partial(loaded, **arguments)
    stage = bound(context) if inspect.isclass(loaded) else FunctionStage(context, bound)
    stage.name = name
    stage.is_from_user = True
    return stage
