"""Ask each part about its own settings, and refuse those of several parts that contradict each other."""

import dataclasses
import logging
from collections.abc import Iterator

from orarl.config.schema import Config
from orarl.config.unread import unread_keys
from orarl.errors import InputError
from orarl.options import check_limits, walk
from orarl.runtime.redaction import HIDDEN, hide

logger = logging.getLogger(__name__)


def check(config: Config, train: bool = True) -> None:
    check_limits(config)
    sections = (getattr(config, field.name) for field in dataclasses.fields(config))
    problems = [problem for section in sections if hasattr(section, "problems") for problem in section.problems()]
    problems += [*_hidden_secrets(config), *(_between_parts(config) if train else ())]
    planning = config.trainer.dry_run and config.memory.device_gb  # perhaps for another machine
    problems += [] if planning else config.rollout.missing_packages() + config.model.missing_packages()
    if problems:
        raise InputError(problems[0])
    check_world_size(config, config.workers.world_size or (1 if config.workers.name == "local" else None), train)
    for sentence in unread_keys(config) if train else ():
        logger.warning(sentence)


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
    if world_size % (shards := config.workers.shard_size or 1):
        raise InputError(
            f"workers.shard_size={shards} does not divide workers.world_size={world_size}{less}. Unset it."
        )
    if world_size % peers or samplers % peers:
        raise InputError(
            f"rollout.tensor_parallel={peers} does not divide workers.world_size={world_size}{less}. Change one."
        )


def _hidden_secrets(config: Config) -> Iterator[str]:
    for key, value, _ in walk(config):
        if isinstance(value, dict) and HIDDEN in str(value):
            yield f"{key}={hide(value)} was saved without its secrets. Give those again, as in {key}.NAME=VALUE."


def _between_parts(config: Config) -> Iterator[str]:
    algorithm, maxent, data, trainer = config.algorithm, config.maxent, config.data, config.trainer
    stages = [*algorithm.collect, *algorithm.stages]
    if "rollout" in stages and config.rollout.n < 2 and algorithm.compares_rows:
        yield f"rollout.n={config.rollout.n} leaves nothing to compare within a group. Use 2 or more."
    if algorithm.loss == "listwise" and not ("listwise" in stages and maxent.active):
        yield "The listwise loss needs its stage, maxent.enabled=true and a finite maxent.tau. Use algorithm=listwise."
    for key, wanted, stage in (
        ("maxent.enabled", maxent.active and "listwise" not in stages, "maxent"),
        ("algorithm.oracle", algorithm.oracle, "oracle"),
        ("algorithm.variance_filter", algorithm.variance_filter, "variance_filter"),
        ("algorithm.dynamic_sampling", algorithm.dynamic_sampling, "refill"),
        ("rollout.answer_cut", config.rollout.answer_cut, "answer_cut"),
        ("algorithm.overlong_share", algorithm.overlong_share, "reward_shaping"),
        ("entropy.reward_coef", config.entropy.reward_coef, "reward_shaping"),
        ("reference.kl_reward_coef", config.reference.kl_reward_coef, "reward_shaping"),
    ):
        if wanted and stage not in stages:
            method = f"algorithm={algorithm.name}"
            yield f"{key} needs the stage {stage}, which {method} does not have here. Switch it off, or add the stage."
    if config.teacher.weight and not algorithm.samples:
        yield f"A teacher scores samples, and algorithm={algorithm.name} has none. Use algorithm=distill."
    if not config.teacher.weight and algorithm.loss == "distill":
        yield "algorithm=distill with teacher.coef=0 would learn nothing. Raise it."
    if trainer.sft_steps and not algorithm.samples:
        yield f"algorithm={algorithm.name} is supervised throughout. Unset trainer.sft_steps, or name the next method."
    if maxent.active and maxent.q_epsilon * config.rollout.n >= 1:
        yield f"maxent.q_epsilon={maxent.q_epsilon} must be below 1 / rollout.n, {1 / config.rollout.n:g}."
    if config.sampler.name != "shuffle" and (data.weights or data.group_by_task):
        yield f"sampler={config.sampler.name} decides what is drawn. Unset data.file_weights and data.group_by_task."
    if data.draw_together and (
        config.sampler.name != "shuffle" or data.weights or data.group_by_task or not data.shuffle
    ):
        yield "data.draw_together decides what is drawn. Unset it, or the sampler, weights, grouping and data.shuffle."
    if config.actor.mini_batches > data.prompts_per_step:
        yield f"actor.mini_batches={config.actor.mini_batches} exceeds data.prompts_per_step={data.prompts_per_step}."
    if trainer.export == "best" and (not trainer.keep_best or (data.train_files and not data.val_files)):
        yield "trainer.export=best needs data.val_files and trainer.keep_best=true."
    if trainer.patience and data.train_files and not data.val_files:
        yield "trainer.patience needs data.val_files."
    if trainer.patience and trainer.export.isdecimal():
        yield f"trainer.patience may end the run before trainer.export={trainer.export}. Export last or best."
    if config.model.quantize and not config.model.lora_rank:
        yield "model.quantize freezes the weights, so only adapters can train. Set model.lora_rank=16."
    if config.reference.ema and config.model.lora_rank:
        yield "reference.ema cannot work with model.lora_rank, whose reference is the base model. Unset one."
