"""What `trainer.dry_run=true` prints: lengths, the plan, the reward's answer, and one record as the model gets it."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from orarl.config.trainer import TrainerConfig, ValidationConfig
from orarl.data.curriculum import Curriculum
from orarl.errors import printable
from orarl.prompts.records.unread_columns import unread_columns
from orarl.trainer.dataset.oracle_checks import DRY_RUN_RECORDS
from orarl.trainer.phases import Phases
from orarl.trainer.stage import Context
from orarl.trainer.step import Step
from orarl.types import Episode, Example, Turn
from orarl.workers.memory.plan import MemoryPlan
from orarl.workers.rewards.functions import Failure, Response

PROBE = "I do not know."


def describe(
    phases: Phases,
    validation: Sequence[Example],
    trainer: TrainerConfig,
    validating: ValidationConfig,
    memory: MemoryPlan | None,
) -> str:
    context = phases.method.context
    first = next((example for example in context.source.examples if example.oracle), context.source.examples[0])
    lengths = {
        "prompts": [example.prompt.length for example in context.source.examples],
        "oracles": [len(example.oracle.ids) for example in context.source.examples if example.oracle],
        "validation prompts": [example.prompt.length for example in validation],
    }
    lines = [f"{'Tokens':20}{'records':>9}{'least':>8}{'median':>8}{'95%':>8}{'most':>8}"]
    for name, values in lengths.items():
        if values:
            lines.append(
                f"{name:20}{len(values):9}" + "".join(f"{x:8.0f}" for x in np.percentile(values, [0, 50, 95, 100]))
            )
    lines += [
        "",
        *(line for step in phases.steps for line in _phase(step)),
        *_plan(context, trainer, validating if validation else None),
        str(memory or "Memory: set memory.device_gb to the size of the ranks' cards, and it is planned."),
        *_unread(context),
        *_probe_reward(context),
        "",
        f"Prompt of {first.record.where}:",
    ]
    lines.append(_text(context, first.prompt.ids))
    if first.oracle:
        lines += ["", "Its oracle:", _text(context, first.oracle.ids)]
    return printable("\n".join([*lines, "", "Dry run: no weights were loaded, and no run folder was written."]))


def _phase(step: Step) -> list[str]:
    context, source = step.context, step.context.source
    prompts, steps = source.prompts_per_step, context.steps - source.draws.steps_before
    if steps < 1:
        return []
    stages = [inner.name for stage in step.stages for inner in (*stage.inner, stage)]
    samples = f" x {source.samples_per_prompt} samples of at most {source.longest_reply} tokens"
    return [
        f"{'Then' if source.draws.steps_before else 'Plan'}: {steps} steps of {prompts} prompts"
        f"{samples * ('rollout' in stages)}, which is {steps * prompts / len(source.examples):.2f} epochs",
        "Stages: " + ", ".join(stages),
        f"Learning rate: {context.config.actor.lr:g}",
    ]


def _plan(context: Context, trainer: TrainerConfig, validating: ValidationConfig | None) -> list[str]:
    sampler, tasks = context.source.draws.sampler, Counter(example.record.task for example in context.source.examples)
    lines = [
        "Tasks: " + ", ".join(f"{name} {count}" for name, count in tasks.most_common()),
        f"Checkpoints: {_when(trainer.save_every)}, in {trainer.output_dir}",
        f"Validation: {'before training, ' * validating.before_training}{_when(trainer.val_every)}"
        if validating
        else "Validation: none, as data.val_files is unset",
    ]
    if isinstance(sampler, Curriculum):
        lines.append(
            "Records by level: " + ", ".join(f"{level}: {len(rows)}" for level, rows in sampler.buckets.items())
        )
    return lines


def _unread(context: Context) -> list[str]:
    functions = context.rewards.functions if context.config.algorithm.uses_reward else []
    asked = {name for function in functions for name in function.names} - {"response"}
    unread = unread_columns([example.record for example in context.source.examples], context.config.data, asked)
    unless = ", unless your reward does" * any(
        f.takes_all or f.batched or "record" in f.names for f in functions if f.name not in ("task", "env")
    )
    return [f"Columns that nothing reads{unless}: {', '.join(unread)}"] * bool(unread and not context.config.env.name)


def _when(every: int) -> str:
    return f"every {every} steps and at the end" if every else "at the end"


def _probe_reward(context: Context) -> list[str]:
    """Show the user what a wrong answer gets on a few records. Nothing is decided from it."""
    method, examples = context.config.algorithm, context.source.examples[:DRY_RUN_RECORDS]
    if not (method.uses_reward and method.samples) or examples[0].prompt.env_reset:
        return []
    ids = context.files.tokenizer.encode(PROBE, add_special_tokens=False)
    answers = [
        Response(PROBE, ids, e.record, Episode((Turn(PROBE),)) if e.prompt.is_multi_turn else None) for e in examples
    ]
    scores = []
    for example, outcome in zip(examples, context.rewards.score(answers, retry=False), strict=True):
        if isinstance(outcome, Failure):
            return [
                f"Reward: on the reply {PROBE!r} to {example.record.where}, {outcome.detail}. That counts as wrong."
            ]
        scores.append(outcome["overall"])
    return [f"Reward: the reply {PROBE!r} scores {np.mean(scores):.3f} on the first {len(scores)} records"]


def _text(context: Context, ids: np.ndarray) -> str:
    text = context.files.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
    for token in context.files.vision.feature_tokens if context.files.vision else ():
        text = re.sub(f"({re.escape(token)}){{2,}}", lambda run: f"{run[1]}[x{len(run[0]) // len(run[1])}]", text)
    return text
