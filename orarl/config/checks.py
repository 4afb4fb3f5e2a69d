"""Refuse settings that contradict each other, or that would silently do nothing."""

import importlib.util
import math
from collections.abc import Iterator

from orarl import plugins
from orarl.config.kept import POOL_KEYS
from orarl.config.options import check_limits, walk
from orarl.config.schema import Config, SamplerConfig
from orarl.errors import InputError
from orarl.redaction import HIDDEN, hide


def check(config: Config, train: bool = True) -> None:
    check_limits(config)
    problems = [*_general(config), *(() if not train else (*_method(config), *_maxent(config), *_training(config)))]
    if problems:
        raise InputError(problems[0])
    check_world_size(config, config.workers.world_size or (1 if config.workers.name == "local" else None), train)


def check_world_size(config: Config, world_size: int | None, train: bool) -> None:
    """Under Ray the world size may be known only once the cluster is."""
    prompts, peers = config.data.prompts_per_step, config.rollout.tensor_parallel
    if world_size is None:
        return
    samplers = config.workers.sampler_ranks * train
    if samplers >= world_size:
        raise InputError(f"workers.sampler_ranks={samplers} leaves none of {world_size} ranks to train. Lower it.")
    world_size, less = world_size - samplers, f" (after workers.sampler_ranks={samplers})" * bool(samplers)
    if train and prompts % world_size:
        nearest = [size for size in (prompts - prompts % world_size, prompts + -prompts % world_size) if size]
        raise InputError(
            f"data.prompts_per_step={prompts} does not divide over workers.world_size={world_size}{less}. "
            f"Use {' or '.join(map(str, nearest))}."
        )
    if world_size % peers or samplers % peers:
        raise InputError(
            f"rollout.tensor_parallel={peers} does not divide workers.world_size={world_size}{less}. Change one."
        )


def _general(config: Config) -> Iterator[str]:
    workers, rollout, reward = config.workers, config.rollout, config.reward
    if workers.name == "local" and ((workers.world_size or 1) > 1 or workers.address or workers.cpu_offload):
        yield "workers.world_size, workers.address and workers.cpu_offload need Ray. Add workers=ray."
    if workers.name == "local" and workers.sampler_ranks:
        yield "workers.sampler_ranks needs Ray. Add workers=ray."
    if rollout.name != "vllm" and (rollout.tensor_parallel > 1 or rollout.engine_kwargs):
        yield "rollout.tensor_parallel and rollout.engine_kwargs need vLLM. Add rollout=vllm."
    if rollout.name == "vllm" and importlib.util.find_spec("vllm") is None:
        yield 'rollout=vllm needs vLLM. In the checkout, run: pip install ".[vllm]"'
    if rollout.name == "vllm" and rollout.temperature < 0.01:
        yield f"rollout.temperature={rollout.temperature} is below vLLM's least. Use 0.01 or more."
    for key, value, _ in walk(config):
        if isinstance(value, dict) and HIDDEN in str(value):
            yield f"{key}={hide(value)} was saved without its secrets. Give those again, as in {key}.NAME=VALUE."
    if "" in rollout.stop:
        yield "rollout.stop holds an empty string, which would end every sample at once. Remove it."
    if not reward.function:
        yield "reward.function is empty. Use task, or file.py:function."
    if reward.weights and len(reward.weights) != len(reward.function):
        yield f"reward.weights={reward.weights} must have one weight for each of {len(reward.function)} functions."
    if not config.model.lora_rank and (config.model.lora_alpha or config.model.lora_targets):
        yield "model.lora_alpha and model.lora_targets do nothing with model.lora_rank=0. Set a rank."
    try:
        "".encode(config.data.encoding)
    except LookupError:
        yield f"data.encoding={config.data.encoding} is unknown. Use a name such as utf-16 or cp1252."


def _method(config: Config) -> Iterator[str]:
    algorithm, name = config.algorithm, f"algorithm={config.algorithm.name}"
    stages = [*algorithm.collect, *algorithm.stages]
    own = any(map(plugins.is_reference, stages))
    if "rollout" in stages and config.rollout.n < 2:
        yield f"rollout.n={config.rollout.n} leaves nothing to compare within a group. Use 2 or more."
    if algorithm.detached_oracle_match_best_min > algorithm.detached_oracle_match_best_max:
        yield (
            f"algorithm.detached_oracle_match_best_min={algorithm.detached_oracle_match_best_min} is above the max, "
            f"{algorithm.detached_oracle_match_best_max}. Lower it."
        )
    if algorithm.group_by != "task" and (algorithm.estimator == "orarl" or not own):
        yield (
            f"algorithm.group_by={algorithm.group_by} needs a stage of your own that emits a row per turn, with run_id "
            "and turn columns, and an estimator other than orarl. Use task."
        )
    if algorithm.estimator == "reward_variance":
        yield "algorithm.estimator=reward_variance computes no advantages. Set algorithm.variance_filter=true instead."
    if "correction" in stages and algorithm.correction and algorithm.oracle and algorithm.estimator != "orarl":
        yield f"algorithm.estimator={algorithm.estimator} has no correction. Set algorithm.correction=false."
    if not own and "rollout" not in stages and not ("oracle" in stages and algorithm.oracle):
        yield f"{name} with algorithm.oracle=false has no rows to train on. Set it to true."
    if not own and algorithm.loss in ("ppo", "dr_grpo") and not {"reward", "advantage"} <= set(stages):
        yield f"algorithm.loss={algorithm.loss} needs the stages reward and advantage. Add them."
    if algorithm.loss == "listwise" and not ("listwise" in stages and config.maxent.active):
        yield "The listwise loss needs its stage, maxent.enabled=true and a finite maxent.tau. Use algorithm=listwise."
    if config.actor.importance_cap and algorithm.loss in ("listwise", "cross_entropy"):
        yield f"actor.importance_cap weights advantages, which algorithm.loss={algorithm.loss} does not use. Unset it."
    if unused := set(algorithm.stage_args) - {plugins.short_name(s) for s in stages if plugins.is_reference(s)}:
        yield f"algorithm.stage_args.{unused.pop()} is not one of your stages. Add it to algorithm.stages."
    for key in ("estimator", "loss"):
        if getattr(algorithm, f"{key}_args") and not plugins.is_reference(getattr(algorithm, key)):
            yield f"algorithm.{key}_args is for your own {key}. Built-in ones have keys of their own; see --help."
    for key, wanted, stage in (
        ("maxent.enabled", config.maxent.active and "listwise" not in stages, "maxent"),
        ("algorithm.oracle", algorithm.oracle, "oracle"),
        ("algorithm.variance_filter", algorithm.variance_filter, "variance_filter"),
        ("algorithm.dynamic_sampling", algorithm.dynamic_sampling, "refill"),
        ("rollout.answer_cut", config.rollout.answer_cut, "answer_cut"),
        ("entropy.reward_coef", config.entropy.reward_coef, "reward_shaping"),
        ("reference.kl_reward_coef", config.reference.kl_reward_coef, "reward_shaping"),
    ):
        if wanted and stage not in stages:
            yield f"{key} needs the stage {stage}, which {name} does not have here. Switch it off, or add the stage."


def _maxent(config: Config) -> Iterator[str]:
    maxent = config.maxent
    if not maxent.active:
        return
    if maxent.q_epsilon * config.rollout.n >= 1:
        yield f"maxent.q_epsilon={maxent.q_epsilon} must be below 1 / rollout.n, {1 / config.rollout.n:g}."
    if maxent.entropy_ends.count(None) == 1:
        yield "Only one of maxent.target_entropy_start and _final is known. Set both, or maxent.target_entropy."
    if 0 < maxent.tau_max < maxent.tau_min:
        yield f"maxent.tau_max={maxent.tau_max} is below maxent.tau_min={maxent.tau_min}. Raise it; 0 is no cap."
    controlled = min(maxent.kl_target, maxent.kl_horizon, maxent.kl_ctl_step_size) > 0
    if controlled and maxent.beta == 0 and not maxent.meta.enabled:
        yield "The beta controller multiplies, so maxent.beta=0 can never move. Start it above 0."


def _training(config: Config) -> Iterator[str]:
    actor, trainer, reference = config.actor, config.trainer, config.reference
    if trainer.steps is not None and trainer.epochs is not None:
        yield f"trainer.steps={trainer.steps} and trainer.epochs={trainer.epochs:g} both set the length. Make one null."
    weights, files = config.data.file_weights, config.data.train_files or []
    if weights and (len(weights) != len(files) or not all(0 < weight < math.inf for weight in weights)):
        yield f"data.file_weights={weights} must have one positive weight for each of {len(files)} training files."
    if weights and config.data.group_by_task:
        yield "data.file_weights and data.group_by_task both decide what a step draws. Use one."
    if config.sampler.name != "shuffle" and (weights or config.data.group_by_task):
        yield f"sampler={config.sampler.name} decides what is drawn. Unset data.file_weights and data.group_by_task."
    if config.sampler.name == "shuffle":
        for key, value, _ in walk(config.sampler):
            if key not in POOL_KEYS and value != getattr(SamplerConfig, key):
                yield f"sampler.{key}={value} does nothing with sampler=shuffle. Add sampler=mixture or sampler=unlock."
    if config.model.train_vision and config.model.lora_rank:
        yield "model.train_vision needs model.lora_rank=0: adapters go on the language model only."
    if actor.mini_batches > config.data.prompts_per_step:
        yield f"actor.mini_batches={actor.mini_batches} exceeds data.prompts_per_step={config.data.prompts_per_step}."
    if len(actor.betas) != 2 or not all(0 <= beta < 1 for beta in actor.betas):
        yield f"actor.betas={actor.betas} must be two numbers from 0 to below 1, such as [0.9,0.999]."
    for name in trainer.trackers:
        if name not in ("tensorboard", "wandb", "mlflow"):
            yield f"trainer.trackers: there is no tracker {name}. Use tensorboard, wandb or mlflow."
        elif importlib.util.find_spec(name) is None:
            yield f'trainer.trackers: {name} is not installed. In the checkout, run: pip install ".[{name}]"'
    weighted = actor.importance_cap != 0 and config.algorithm.loss not in ("listwise", "cross_entropy")
    if config.workers.sampler_ranks and not weighted:
        yield (
            "workers.sampler_ranks samples with older weights, which needs importance weights. Unset "
            "actor.importance_cap, and use a method that has advantages."
        )
    if trainer.export not in ("last", "best") and not (trainer.export.isdecimal() and int(trainer.export)):
        yield f"trainer.export={trainer.export} is not last, best or a step number."
    if trainer.export == "best" and (not trainer.keep_best or (config.data.train_files and not config.data.val_files)):
        yield "trainer.export=best needs data.val_files and trainer.keep_best=true."
    if reference.ema and not config.needs_reference:
        yield "reference.ema is on, but nothing uses the reference. Set reference.kl_loss_coef or maxent.beta."
    if reference.ema and config.model.lora_rank:
        yield "reference.ema cannot work with model.lora_rank, whose reference is the base model. Unset one."
    if config.sampler.task_ids and config.sampler.name != "shuffle":
        yield f"sampler.task_ids and sampler={config.sampler.name} both decide what is drawn. Use one."
    least = config.data.min_oracle_reward
    if least not in (None, "auto") and not (isinstance(least, int | float) and math.isfinite(least)):
        yield f"data.min_oracle_reward={least} is not a number, auto or null."
    if reference.kl_target and not reference.kl_loss_coef:
        yield "reference.kl_target adapts reference.kl_loss_coef by multiplying, so start that above 0."
