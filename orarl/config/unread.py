"""Find the keys that the user set, and that none of the chosen parts reads."""

from collections.abc import Iterator

from orarl.config.schema import KEYS, Config
from orarl.options import walk


def unread_keys(config: Config) -> Iterator[str]:
    """A sentence for each."""
    in_use = parts_in_use(config)
    for key, value, limits in walk(config):
        if key in config.given and value != KEYS[key][0] and not in_use.get(limits.get("needs"), True):
            yield f"{key}={value} has no effect here. It needs {limits['needs']}."


def parts_in_use(config: Config) -> dict[str | None, object]:
    """For each part that an option `needs`, whether the run has it."""
    algorithm = config.algorithm
    stages = {*algorithm.collect, *algorithm.stages}
    estimator = algorithm.estimator if "advantage" in stages else None
    uses_labels = "forced_answer" in stages or (config.teacher.weight and not config.teacher.path)
    ppo = algorithm.loss in ("ppo", "dr_grpo") or config.teacher.weight
    return {
        **{f"the stage {name}": name in stages for name in ("selection", "correction", "xdr", "seed")},
        **{f"the {name} estimator": estimator == name for name in ("orarl", "opmd")},
        **{f"sampler={name}": config.sampler.name == name for name in ("unlock", "mixture")},
        "the grpo or orarl estimator": estimator in ("grpo", "orarl"),
        **{f"the {name} loss": algorithm.loss == name for name in ("listwise", "cispo", "luffy")},
        "the PPO loss": ppo,
        "a clipped loss": ppo or algorithm.loss in ("gspo", "listwise"),
        "a built-in loss on tokens": ppo or algorithm.loss in ("gspo", "cispo", "luffy", "cross_entropy"),
        "distillation without teacher.path": config.teacher.weight and not config.teacher.path,
        "trainer.sft_steps": config.trainer.sft_steps,
        "trainer.patience": config.trainer.patience,
        "an environment": config.env.name,
        "the variance filter": algorithm.variance_filter or algorithm.dynamic_sampling,
        "dynamic sampling": algorithm.dynamic_sampling,
        "a method that samples": algorithm.samples,
        "a method with oracles": algorithm.oracle or config.trainer.sft_steps,
        "a method that uses labels": algorithm.oracle or config.trainer.sft_steps or uses_labels,
        "a curriculum": config.sampler.name != "shuffle",
        "rollout=vllm": config.rollout.name == "vllm",
        "workers=ray": config.workers.name == "ray",
        "maxent.enabled": config.maxent.enabled,
        "maxent.meta.enabled": config.maxent.enabled and config.maxent.meta.enabled,
        "entropy.loss_coef": config.entropy.loss_coef,
        "entropy.kl_gate": config.entropy.loss_coef and config.entropy.kl_gate,
        "reference.ema": config.reference.ema,
        "reference.kl_target": config.reference.kl_target,
        "a decaying actor.lr_schedule": config.actor.lr_schedule != "constant",
        "validation.greedy_only=false": not config.validation.greedy_only,
        "the tracker wandb or mlflow": {"wandb", "mlflow"} & set(config.trainer.trackers),
    }
