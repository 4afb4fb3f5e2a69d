"""The built-in stages by name, and the builder that turns a config's lists into stage objects."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

from orarl import plugins
from orarl.algorithm.settings import AlgorithmConfig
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
CLOSING: dict[str, type[Stage]] = {
    "teacher": teacher.Teacher,
    "kl_loss": update.KlLoss,
    "entropy_bonus": update.EntropyBonus,
    "update": update.Update,
}


class FunctionStage(Stage):
    """A user's `f(data, **settings) -> (data, metrics)`."""

    def __init__(self, context: Context, function: Callable[..., Any]) -> None:
        super().__init__(context)
        self.function = function

    def __call__(self, data: DataProto) -> tuple[DataProto, Metrics]:
        result = self.function(data)
        if not (isinstance(result, tuple) and len(result) == 2):
            raise InputError(f"Stage {self.name} returned {type(result).__name__}. Return (data, metrics).")
        return result


def build_stages(context: Context, algorithm: AlgorithmConfig) -> tuple[list[Stage], list[Stage]]:
    """The stages of `collect`, and those of `learn`."""
    collectors: list[Stage] = []
    for stage in _build(context, algorithm.stage_args, algorithm.collect, "algorithm.collect", STAGES):
        if isinstance(stage, reward.Refill):  # it runs the stages before it, as often as it takes
            stage.inner, collectors = collectors, []
        collectors.append(stage)
    learners = _build(context, algorithm.stage_args, algorithm.stages, "algorithm.stages", STAGES)
    return collectors, learners + _build(context, algorithm.stage_args, list(CLOSING), "", CLOSING)


def _build(
    context: Context, arguments: dict[str, Any], names: list[str], key: str, known: dict[str, type[Stage]]
) -> list[Stage]:
    stages = []
    for name in names:
        if name in known:
            stage = known[name](context)
        elif plugins.is_reference(name):
            found, name = plugins.load(name, key), plugins.short_name(name)
            settings = arguments.get(name, {})
            plugins.check_call(found, settings, f"algorithm.stage_args.{name}")
            bound = partial(found, **settings)
            stage = bound(context) if inspect.isclass(found) else FunctionStage(context, bound)
        else:
            raise InputError(f"{key}: no stage {name!r}. Use {', '.join(known)} or file.py:name.{suggest(name, known)}")
        stage.name = name
        stages += [stage] * stage.enabled()
    return stages
