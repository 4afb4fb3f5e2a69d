"""Check a config: each key against its limits, each section by its rules, and the sections against each other."""

import dataclasses
import logging
from collections.abc import Iterator

from orarl.config.schema import KEYS, Config
from orarl.config.unread import unread_key_warnings
from orarl.errors import InputError
from orarl.options import check_limits
from orarl.redaction import HIDDEN, hide
from orarl.workers.rewards.settings import JUDGE

logger = logging.getLogger(__name__)


def check(config: Config, train: bool = True) -> None:
    """Raise `InputError` for the first problem. For training, also warn of each key that has no effect."""
    check_limits(config)
    for problem in _problems(config, train):
        raise InputError(problem)

    world_size = config.workers.world_size
    if not world_size and config.workers.name == "local":
        world_size = 1
    if world_size:  # under Ray it may be unknown until the cluster is
        check_world_size(config, world_size, train)

    if train:
        for warning in unread_key_warnings(config):
            logger.warning(warning)


def check_world_size(config: Config, world_size: int, train: bool) -> None:
    """Check that the prompts, the FSDP shards and vLLM's tensor parallelism divide evenly over the ranks."""
    sampler_ranks = config.workers.sampler_ranks if train else 0
    if sampler_ranks >= world_size:
        raise InputError(f"workers.sampler_ranks={sampler_ranks} leaves none of {world_size} ranks to train. Lower it.")
    actor_ranks = world_size - sampler_ranks
    ranks = f"workers.world_size={actor_ranks}"
    if sampler_ranks:
        ranks += f" (after workers.sampler_ranks={sampler_ranks})"

    prompts = config.data.prompts_per_step
    if train and prompts and prompts % actor_ranks:
        below = prompts - prompts % actor_ranks
        above = below + actor_ranks
        nearest = f"{below} or {above}" if below else str(above)
        raise InputError(f"data.prompts_per_step={prompts} does not divide over {ranks}. Use {nearest}.")

    shard_size = config.workers.shard_size or 1
    if actor_ranks % shard_size:
        raise InputError(f"workers.shard_size={shard_size} does not divide {ranks}. Unset it.")

    tensor_parallel = config.rollout.tensor_parallel
    if actor_ranks % tensor_parallel or sampler_ranks % tensor_parallel:
        raise InputError(f"rollout.tensor_parallel={tensor_parallel} does not divide {ranks}. Change one.")


def _problems(config: Config, train: bool) -> Iterator[str]:
    for field in dataclasses.fields(config):
        section = getattr(config, field.name)
        if hasattr(section, "problems"):
            yield from section.problems()
    yield from _withheld_secrets(config)
    yield from _judge_problems(config, train)
    if train:
        yield from _method_problems(config)
        yield from _sampler_problems(config)
        yield from _trainer_problems(config)
        yield from _model_problems(config)
        yield from _agent_problems(config)
    may_be_for_another_machine = config.trainer.dry_run and config.memory.device_gb
    if not may_be_for_another_machine:
        yield from config.rollout.missing_packages()
        yield from config.model.missing_packages()


def _withheld_secrets(config: Config) -> Iterator[str]:
    for key, value in config.settings().items():
        if isinstance(value, dict) and HIDDEN in str(value):
            yield f"{key}={hide(value)} was saved without its secrets. Give those again, as in {key}.NAME=VALUE."


def _judge_problems(config: Config, train: bool) -> Iterator[str]:
    judge = config.reward.judge
    if JUDGE not in config.rewards():
        if "reward.judge.url" in config.given and judge.url:
            yield "reward.judge.url is set, but no reward is the judge. Set reward.function=judge."
        return
    for name in ("url", "model", "rubric"):
        if not getattr(judge, name):
            yield f"The judge needs reward.judge.{name}. {KEYS[f'reward.judge.{name}'].option.help}"
    if judge.url and not judge.url.startswith(("http://", "https://")):
        yield f"reward.judge.url={hide(judge.url)} is no address. Write it as http://localhost:8000/v1."
    if train and config.validates_by_rank and not config.validation.before_training:
        yield "A judge that ranks validates against the starting model. Set validation.before_training=true."


def _agent_problems(config: Config) -> Iterator[str]:
    if not config.env.agent:
        return
    if config.tools.functions:
        yield "env.agent runs its own tools. Unset tools.functions."
    of_one_row = {
        "reference.kl_reward_coef": config.reference.kl_reward_coef,
        "entropy.reward_coef": config.entropy.reward_coef,
        "algorithm.overlong_share": config.algorithm.overlong_share,
        "maxent.beta": config.maxent.needs_reference,
        "teacher.coef": config.teacher.weight,
    }
    for key, is_on in of_one_row.items():
        if is_on:
            yield f"{key} needs each response to be one row, and an episode of env.agent may be several. Set it to 0."
    if config.algorithm.loss == "listwise":
        yield "The listwise loss compares single rows, and an episode of env.agent may be several. Use another method."


def _method_problems(config: Config) -> Iterator[str]:
    algorithm = config.algorithm
    maxent = config.maxent
    method = f"algorithm={algorithm.name}"
    stages = [*algorithm.collect, *algorithm.stages]
    if "rollout" in stages and config.rollout.n < 2 and algorithm.compares_rows:
        yield f"rollout.n={config.rollout.n} leaves nothing to compare within a group. Use 2 or more."
    if algorithm.loss == "listwise" and not ("listwise" in stages and maxent.active):
        yield "The listwise loss needs its stage, maxent.enabled=true and a finite maxent.tau. Use algorithm=listwise."

    switches = [  # a key, whether it is switched on, and the stage that reads it
        ("maxent.enabled", maxent.active and "listwise" not in stages, "maxent"),
        ("algorithm.oracle", algorithm.oracle, "oracle"),
        ("algorithm.variance_filter", algorithm.variance_filter, "variance_filter"),
        ("algorithm.dynamic_sampling", algorithm.dynamic_sampling, "refill"),
        ("rollout.answer_cut", config.rollout.answer_cut, "answer_cut"),
        ("algorithm.overlong_share", algorithm.overlong_share, "reward_shaping"),
        ("entropy.reward_coef", config.entropy.reward_coef, "reward_shaping"),
        ("reference.kl_reward_coef", config.reference.kl_reward_coef, "reward_shaping"),
    ]
    for key, is_on, stage in switches:
        if is_on and stage not in stages:
            yield f"{key} needs the stage {stage}, which {method} does not have here. Switch it off, or add the stage."

    if config.teacher.weight and not algorithm.samples:
        yield f"A teacher scores samples, and {method} has none. Use algorithm=distill."
    if not config.teacher.weight and algorithm.loss == "distill":
        yield "algorithm=distill with teacher.coef=0 would learn nothing. Raise it."
    if config.trainer.sft_steps and not algorithm.samples:
        yield f"{method} is supervised throughout. Unset trainer.sft_steps, or name the next method."
    if config.workers.sampler_ranks and config.max_staleness == 0:
        yield "workers.sampler_ranks sample during the update, so rollout.max_staleness=0 cannot hold. Use 1 or more."
    if maxent.active and maxent.q_epsilon * config.rollout.n >= 1:
        yield f"maxent.q_epsilon={maxent.q_epsilon} must be below 1 / rollout.n, {1 / config.rollout.n:g}."


def _sampler_problems(config: Config) -> Iterator[str]:
    data = config.data
    has_curriculum = config.sampler.name != "shuffle"
    is_weighted_or_grouped = data.weights or data.group_by_task
    if has_curriculum and is_weighted_or_grouped:
        yield f"sampler={config.sampler.name} decides what is drawn. Unset data.file_weights and data.group_by_task."
    if data.draw_together and (has_curriculum or is_weighted_or_grouped or not data.shuffle):
        yield "data.draw_together decides what is drawn. Unset it, or the sampler, weights, grouping and data.shuffle."
    if has_curriculum and config.trainer.minutes:
        yield f"sampler={config.sampler.name} spreads its levels over trainer.steps. Set that, and not trainer.minutes."
    if data.prompts_per_step and config.actor.mini_batches > data.prompts_per_step:
        yield f"actor.mini_batches={config.actor.mini_batches} exceeds data.prompts_per_step={data.prompts_per_step}."


def _trainer_problems(config: Config) -> Iterator[str]:
    trainer = config.trainer
    if trainer.export == "best" and not trainer.keep_best:
        yield "trainer.export=best needs trainer.keep_best=true."
    if trainer.patience and trainer.export.isdecimal():
        yield f"trainer.patience may end the run before trainer.export={trainer.export}. Export last or best."


def _model_problems(config: Config) -> Iterator[str]:
    if config.model.quantize and not config.model.lora_rank:
        yield "model.quantize freezes the weights, so only adapters can train. Set model.lora_rank=16."
    if config.reference.ema and config.model.lora_rank:
        yield "reference.ema cannot work with model.lora_rank, whose reference is the base model. Unset one."
