"""Find the keys that the user set, but that nothing in this run reads."""

from collections.abc import Iterator

from orarl.config.schema import KEYS, Config
from orarl.options import Feature, walk


def unread_key_warnings(config: Config) -> Iterator[str]:
    """Yield a warning for each key that the user changed, and whose feature the run does not use."""
    in_use = parts_in_use(config)
    for key, value, option in walk(config):
        is_changed = key in config.given and value != KEYS[key].default
        if is_changed and option.needs is not None and not in_use[option.needs]:
            yield f"{key}={value} has no effect here. It needs {option.needs.value}."


def parts_in_use(config: Config) -> dict[Feature, bool]:
    """Return, for each feature that a key can need, whether the run uses it."""
    algorithm = config.algorithm
    stages = {*algorithm.collect, *algorithm.stages}
    estimator = algorithm.estimator if "advantage" in stages else None
    distills = bool(config.teacher.weight)
    distills_from_itself = distills and not config.teacher.path
    has_ppo_loss = algorithm.loss in ("ppo", "dr_grpo") or distills
    has_sft_steps = bool(config.trainer.sft_steps)
    has_oracles = algorithm.oracle or has_sft_steps
    has_entropy_loss = bool(config.entropy.loss_coef)
    return {
        Feature.CLIPPED_LOSS: has_ppo_loss or algorithm.loss in ("gspo", "listwise"),
        Feature.TOKEN_LOSS: has_ppo_loss or algorithm.loss in ("gspo", "cispo", "luffy", "cross_entropy"),
        Feature.PPO_LOSS: has_ppo_loss,
        Feature.CISPO_LOSS: algorithm.loss == "cispo",
        Feature.LUFFY_LOSS: algorithm.loss == "luffy",
        Feature.LISTWISE_LOSS: algorithm.loss == "listwise",
        Feature.ORARL_ESTIMATOR: estimator == "orarl",
        Feature.OPMD_ESTIMATOR: estimator == "opmd",
        Feature.GRPO_OR_ORARL_ESTIMATOR: estimator in ("grpo", "orarl"),
        Feature.SELECTION_STAGE: "selection" in stages,
        Feature.CORRECTION_STAGE: "correction" in stages,
        Feature.XDR_STAGE: "xdr" in stages,
        Feature.SEED_STAGE: "seed" in stages,
        Feature.VARIANCE_FILTER: algorithm.variance_filter or algorithm.dynamic_sampling,
        Feature.DYNAMIC_SAMPLING: algorithm.dynamic_sampling,
        Feature.SAMPLING_METHOD: algorithm.samples,
        Feature.ORACLE_METHOD: has_oracles,
        Feature.LABEL_METHOD: has_oracles or "forced_answer" in stages or distills_from_itself,
        Feature.SELF_DISTILLATION: distills_from_itself,
        Feature.MAXENT: config.maxent.enabled,
        Feature.MAXENT_META: config.maxent.enabled and config.maxent.meta.enabled,
        Feature.ENTROPY_LOSS: has_entropy_loss,
        Feature.ENTROPY_KL_GATE: has_entropy_loss and config.entropy.kl_gate,
        Feature.REFERENCE_EMA: config.reference.ema,
        Feature.REFERENCE_KL_TARGET: bool(config.reference.kl_target),
        Feature.CURRICULUM: config.sampler.name != "shuffle",
        Feature.UNLOCK_SAMPLER: config.sampler.name == "unlock",
        Feature.MIXTURE_SAMPLER: config.sampler.name == "mixture",
        Feature.ENVIRONMENT: bool(config.env.name),
        Feature.VLLM: config.rollout.name != "transformers",
        Feature.RAY: config.workers.name != "local",
        Feature.LR_DECAY: config.actor.lr_schedule != "constant",
        Feature.SFT_STEPS: has_sft_steps,
        Feature.PATIENCE: bool(config.trainer.patience),
        Feature.SAMPLED_VALIDATION: not config.validation.greedy_only,
        Feature.HOSTED_TRACKER: any(name in ("wandb", "mlflow") for name in config.trainer.trackers),
    }
