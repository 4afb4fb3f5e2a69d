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
    return {
        **{f"the stage {name}": name in stages for name in ("selection", "correction", "xdr", "seed")},
        **{f"the {name} estimator": estimator == name for name in ("orarl", "opmd")},
        **{f"sampler={name}": config.sampler.name == name for name in ("unlock", "mixture")},
        "the grpo or orarl estimator": estimator in ("grpo", "orarl"),
        "the listwise loss": algorithm.loss == "listwise",
        "a clipped loss": algorithm.loss in ("ppo", "dr_grpo", "listwise"),
        "the variance filter": algorithm.variance_filter or algorithm.dynamic_sampling,
        "dynamic sampling": algorithm.dynamic_sampling,
        "a method that samples": algorithm.samples,
        "a method with oracles": algorithm.oracle,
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
