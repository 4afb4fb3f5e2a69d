"""A run has one phase, or two: supervised steps, and then the method's.

Each phase has its own stages, objective, order of prompts and learning-rate schedule.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from orarl.algorithm import losses
from orarl.algorithm.objective import Objective
from orarl.algorithm.terms import built_in_term, chosen_terms
from orarl.config.groups import sft_phase_config
from orarl.config.schema import Config
from orarl.data.samplers import Sampler, Together, build_sampler
from orarl.errors import InputError
from orarl.models.files import ModelFiles
from orarl.trainer.async_rollout import AsyncRollout
from orarl.trainer.dataset.oracles import OracleWriter
from orarl.trainer.dataset.training_set import TrainingSet
from orarl.trainer.prompt_loader import PromptLoader
from orarl.trainer.run.layout import Length
from orarl.trainer.schedule import lr_scale, post_sft_warmup
from orarl.trainer.stage import REFERENCE, Context, Stage
from orarl.trainer.stages import Pipeline, build_pipeline
from orarl.types import Example
from orarl.workers.rewards.routing import Rewards


@dataclass
class Phase:
    """The steps after `steps_before`, up to and including `last_step`."""

    context: Context
    pipeline: Pipeline
    steps_before: int
    last_step: int
    adaptive: bool

    @property
    def config(self) -> Config:
        return self.context.config

    @property
    def loader(self) -> PromptLoader:
        return self.context.loader

    @property
    def async_rollout(self) -> AsyncRollout:
        return self.context.async_rollout

    @property
    def stages(self) -> list[Stage]:
        """All stages, in the order in which they run."""
        return [stage for part in self.pipeline for stage in part]

    @property
    def models(self) -> set[str]:
        """The names of the frozen models that its stages use."""
        return {name for stage in self.stages for name in stage.models}

    def lr_scale(self, global_step: int) -> float:
        """Return the schedule's factor on the learning rate at a step of the run."""
        actor = self.config.actor
        step_in_phase = global_step - self.steps_before
        scale = lr_scale(actor, step_in_phase, self.last_step - self.steps_before)
        if self.steps_before:
            scale *= post_sft_warmup(actor, step_in_phase, self.adaptive)
        return scale

    def prefetch_media(self) -> None:
        """Let the workers decode the next step's media during this step's update."""
        step = self.context.current
        if step.uses_loader and self.loader.has_media and step.global_step != self.last_step:
            (examples,) = self.loader.peek(step.global_step, 1)
            prompts = [example.prompt for example in examples]
            step.workers.prefetch_media(prompts, step.workers.assign_ranks(prompts))


def phase_at(phases: Sequence[Phase], global_step: int) -> Phase:
    """Return the phase that a step belongs to. The last one has no end, as a user's own loop may go on."""
    for phase in reversed(phases):
        if global_step > phase.steps_before:
            return phase
    return phases[0]


def build_phases(
    config: Config,
    files: ModelFiles,
    rewards: Rewards,
    oracle_writer: OracleWriter,
    training: TrainingSet,
    length: Length,
) -> list[Phase]:
    """Build the supervised phase, if there is one, and the method's. With `auto`, a short run may end in the first."""
    total_steps = config.trainer.steps
    assert total_steps is not None
    sft_steps = length.supervised_steps

    def build(config: Config, examples: Sequence[Example], steps_before: int, last_step: int) -> Phase:
        loader = _build_loader(config, examples, steps_before, last_step)
        objective = _build_objective(config, files, loader.longest_response)
        async_rollout = AsyncRollout(loader, config.max_staleness, files, config.rollout.stop)
        context = Context(config, files, rewards, oracle_writer, loader, async_rollout, objective)
        return Phase(context, build_pipeline(context), steps_before, last_step, length.adaptive)

    labelled = [example for example in training.examples if example.oracle]
    if sft_steps and not labelled:
        raise InputError(f"trainer.sft_steps={sft_steps} needs records with an oracle. {training.report()}")

    method = build(config, training.examples, steps_before=sft_steps, last_step=total_steps)
    if config.reference.ema and REFERENCE not in method.models:
        raise InputError(
            "reference.ema is on, but nothing uses the reference. Set reference.kl_loss_coef or maxent.beta."
        )
    if not sft_steps:
        return [method]
    sft = build(sft_phase_config(config), labelled, steps_before=0, last_step=min(sft_steps, total_steps))
    return [sft, method]


def _build_loader(config: Config, examples: Sequence[Example], steps_before: int, last_step: int) -> PromptLoader:
    data = config.data
    sampler_seed = config.trainer.seed + (steps_before << 32)  # a later phase draws in an order of its own
    sampler: Sampler
    if data.draw_together:
        prompts = [example.prompt for example in examples]
        sampler = Together(prompts, data.batch_size, sampler_seed)
    else:
        records = [example.record for example in examples]
        sampler = build_sampler(config.sampler, data, records, max(1, last_step - steps_before), sampler_seed)
    return PromptLoader(
        examples,
        sampler,
        prompts_per_step=data.batch_size,
        samples_per_prompt=config.rollout.n,
        max_new_tokens=config.rollout.token_limit,
        seed=config.trainer.seed,
        steps_before=steps_before,
    )


def _build_objective(config: Config, files: ModelFiles, token_limit: int) -> Objective:
    terms = chosen_terms(config.algorithm, token_limit, config.teacher.weight)
    if config.reference.kl_loss_coef:
        terms.append(built_in_term(losses.kl_loss))
    if config.entropy.loss_coef:
        terms.append(built_in_term(losses.entropy_bonus, vocabulary=files.vocabulary - len(files.banned_ids)))
    objective = Objective(terms)

    cap = config.actor.importance_cap
    if (cap or config.actor.importance_bounds) and not objective.importance_weighted:
        key = "actor.importance_cap" if cap else "actor.importance_bounds"
        raise InputError(f"algorithm.loss={config.algorithm.loss} takes no importance weights. Unset {key}.")
    if config.max_staleness and (cap == 0 or not objective.importance_weighted):
        key = "workers.sampler_ranks" if config.workers.sampler_ranks else "rollout.max_staleness"
        raise InputError(
            f"{key} samples with older weights, which needs importance weights. Unset actor.importance_cap, and use a "
            "method that has advantages."
        )
    return objective
