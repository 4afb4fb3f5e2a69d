"""From a run's settings and examples to its phases: their rates, draws, stages and objectives."""

from collections.abc import Sequence

from orarl.algorithm import losses
from orarl.algorithm.objective import Objective
from orarl.algorithm.terms import built_in, chosen_terms
from orarl.config.recipes import supervised
from orarl.config.schema import Config
from orarl.data.samplers import Sampler, Together, build_sampler
from orarl.errors import InputError
from orarl.models.files import ModelFiles
from orarl.trainer.dataset.examples import TrainingSet
from orarl.trainer.dataset.oracles import OracleWriter
from orarl.trainer.draws import Draws
from orarl.trainer.phases import Phases
from orarl.trainer.schedule import automatic_sft_steps, default_lr, planned_steps
from orarl.trainer.source import PromptSource
from orarl.trainer.stage import REFERENCE, Context
from orarl.trainer.step import Step
from orarl.types import Example
from orarl.workers.rewards.routing import Rewards
from orarl.workers.weights.loading import load_model


def supervised_steps(config: Config, training: TrainingSet) -> int:
    """Count the supervised steps that precede the method's. With `auto` and no oracle there are none."""
    asked = config.trainer.sft_steps
    if asked != "auto":
        return asked
    labelled = sum(example.oracle is not None for example in training.examples)
    return automatic_sft_steps(labelled, config.data.prompts_per_step)


def with_rates(config: Config, files: ModelFiles, sft_steps: int) -> Config:
    """Fill in the learning rates that were left unset, for a run with so many supervised steps first."""
    two = sft_steps > 0
    if config.actor.lr is not None and (config.trainer.sft_lr is not None or not two):
        return config
    size, lora = load_model(files.folder, config.model, weights=False).num_parameters(), config.model.lora_rank > 0
    rates = {"actor.lr": default_lr(size, lora, supervised=not config.algorithm.samples, after_sft=two)}
    rates |= {"trainer.sft_lr": default_lr(size, lora, supervised=True)} if two else {}
    return config.with_settings({key: rate for key, rate in rates.items() if config.settings()[key] is None})


def phases_of(
    config: Config,
    files: ModelFiles,
    rewards: Rewards,
    writer: OracleWriter,
    training: TrainingSet,
    sft_steps: int,
) -> Phases:
    """Build the supervised phase, if there is one, and the method's. With `auto`, a short run may end in the first."""
    parts, labelled = (files, rewards, writer), [example for example in training.examples if example.oracle]
    if sft_steps and not labelled:
        raise InputError(f"trainer.sft_steps={sft_steps} needs records with an oracle. {training.report()}")
    steps = planned_steps(config.trainer, config.data, len(training.examples), sft_steps)
    method = _phase(config, *parts, training.examples, sft_steps, steps)
    if not sft_steps:
        return Phases([method])
    return Phases([_phase(supervised(config), *parts, labelled, 0, min(sft_steps, steps)), method])


def _phase(
    config: Config,
    files: ModelFiles,
    rewards: Rewards,
    writer: OracleWriter,
    examples: Sequence[Example],
    before: int,
    last: int,
) -> Step:
    """The steps after step `before`, up to step `last`. A later phase draws in an order of its own."""
    records, seed = [example.record for example in examples], config.trainer.seed
    sampler: Sampler
    if config.data.draw_together:
        sampler = Together(
            [example.prompt for example in examples], config.data.prompts_per_step, seed + (before << 32)
        )
    else:
        sampler = build_sampler(config.sampler, config.data, records, max(1, last - before), seed + (before << 32))
    draws, rollout = Draws(sampler, before), config.rollout
    source = PromptSource(examples, draws, config.data.prompts_per_step, rollout.n, rollout.token_limit, seed)
    objective = _objective(config, files, source.longest_reply)
    step = Step(Context(config, files, rewards, writer, source, objective, last), config.algorithm)
    if config.reference.ema and REFERENCE not in step.models:
        raise InputError(
            "reference.ema is on, but nothing uses the reference. Set reference.kl_loss_coef or maxent.beta."
        )
    return step


def _objective(config: Config, files: ModelFiles, token_limit: int) -> Objective:
    terms = chosen_terms(config.algorithm, token_limit, config.teacher.weight)
    if config.reference.kl_loss_coef:
        terms.append(built_in(losses.kl_loss))
    if config.entropy.loss_coef:
        terms.append(built_in(losses.entropy_bonus, vocabulary=files.vocabulary - len(files.banned_ids)))
    objective, cap = Objective(terms), config.actor.importance_cap
    if (cap or config.actor.importance_bounds) and not objective.importance_weighted:
        key = "actor.importance_cap" if cap else "actor.importance_bounds"
        raise InputError(f"algorithm.loss={config.algorithm.loss} takes no importance weights. Unset {key}.")
    if config.workers.sampler_ranks and (cap == 0 or not objective.importance_weighted):
        raise InputError(
            "workers.sampler_ranks samples with older weights, which needs importance weights. Unset "
            "actor.importance_cap, and use a method that has advantages."
        )
    return objective
