"""What `trainer.dry_run=true` prints: lengths, the plan, the reward's answer, and one record as the model gets it."""

import re
from collections import Counter
from collections.abc import Sequence

import numpy as np

from orarl.config.schema import Config
from orarl.data.curriculum import Curriculum
from orarl.errors import printable
from orarl.models.files import ModelFiles
from orarl.prompts.records.unread_columns import unread_columns
from orarl.trainer.build import PreparedRun, prepare_run
from orarl.trainer.cost import step_cost, steps_left
from orarl.trainer.logs.progress import TimeLeft
from orarl.trainer.pacing import validation_interval
from orarl.trainer.phase import Phase
from orarl.trainer.reward_probe import describe_reward
from orarl.trainer.run.fingerprint import run_fingerprint
from orarl.trainer.stage import Context
from orarl.types import Example
from orarl.workers.backends.device import choose_device, compute_dtype
from orarl.workers.flops import peak_flops
from orarl.workers.memory.plan import MemoryPlan
from orarl.workers.planning import plan_dry_run

PERCENTILES = 0, 50, 95, 100
ASSUMED_MFU = 0.4


def describe_run(config: Config) -> str:
    """Make every check that training makes before it claims its folder, and describe what it would then do."""
    with prepare_run(config) as prepared:
        if prepared.start.parent:
            contents = prepared.contents()
            prepared.start.plan_branch(contents, run_fingerprint(contents), prepared.phases)
        memory = plan_dry_run(prepared.worker_config(), prepared.files)
        context = prepared.phases[-1].context

        lines = [*_length_table(prepared), ""]
        for phase in prepared.phases:
            lines += _describe_phase(phase)
        lines += _describe_plan(prepared)
        lines.append(str(memory or "Memory: set memory.device_gb to the size of the ranks' cards, and it is planned."))
        lines += _describe_time(prepared, memory)
        lines += _describe_unread_columns(context)
        lines += describe_reward(context)
        lines += _show_first_example(prepared.training.examples, prepared.files)
        lines += ["", "Dry run: no weights were loaded, and no run folder was written."]
        return printable("\n".join(lines))


def _length_table(prepared: PreparedRun) -> list[str]:
    examples = prepared.training.examples
    lengths = {
        "prompts": [example.prompt.length for example in examples],
        "oracles": [len(example.oracle.ids) for example in examples if example.oracle],
        "validation prompts": [example.prompt.length for example in prepared.validation.examples],
    }
    lines = [f"{'Tokens':20}{'records':>9}{'least':>8}{'median':>8}{'95%':>8}{'most':>8}"]
    for name, values in lengths.items():
        if values:
            cells = "".join(f"{value:8.0f}" for value in np.percentile(values, PERCENTILES))
            lines.append(f"{name:20}{len(values):9}{cells}")
    return lines


def _describe_phase(phase: Phase) -> list[str]:
    steps = phase.last_step - phase.steps_before
    if steps < 1:
        return []
    loader = phase.loader
    batch = f"{loader.prompts_per_step} prompts"
    if phase.config.algorithm.samples:
        batch += f" x {loader.samples_per_prompt} samples of at most {loader.longest_response} tokens"
    epochs = steps * loader.prompts_per_step / len(loader.examples)
    title = "Then" if phase.steps_before else "Plan"
    length = f"{steps} steps of {batch}, which is {epochs:.2f} epochs"
    if phase.config.trainer.minutes and phase.last_step == phase.config.trainer.steps:
        length = f"steps of {batch}, until {phase.config.trainer.minutes:g} minutes are up"
    if phase.adaptive:
        length += ", or until val/score levels off"
    return [
        f"{title}: {length}",
        "Stages: " + ", ".join(stage.name for stage in phase.stages),
        f"Learning rate: {phase.config.actor.lr:g}",
    ]


def _describe_plan(prepared: PreparedRun) -> list[str]:
    config = prepared.config
    tasks = Counter(example.record.task for example in prepared.training.examples)
    intervals = dict.fromkeys(validation_interval(prepared, phase) for phase in prepared.phases)
    validation = ", then ".join(map(_every, intervals))
    if not prepared.validation.examples:
        validation = "none. Set data.val_files or data.val_share"
    elif config.validation.before_training:
        validation = f"before training, {validation}"
    lines = [
        "Tasks: " + ", ".join(f"{name} {count}" for name, count in tasks.most_common()),
        f"Checkpoints: {_every(config.trainer.save_every)}, in {config.trainer.output_dir}",
        f"Validation: {validation}",
    ]
    sampler = prepared.phases[-1].loader.sampler
    if isinstance(sampler, Curriculum):
        levels = ", ".join(f"{level}: {len(records)}" for level, records in sampler.buckets.items())
        lines.append(f"Records by level: {levels}")
    return lines


def _describe_time(prepared: PreparedRun, memory: MemoryPlan | None) -> list[str]:
    """Estimate the training time from the tokens of a step, and the speed of this machine's matrix products."""
    settings = prepared.config.trainer
    if settings.minutes:
        return [f"Time: {settings.minutes:g} min of training, and validation on top."]
    if memory is None or prepared.config.memory.device_gb:
        return ["Time: it is estimated only for one process on this machine."]
    job = memory.estimate.job
    dtype = compute_dtype(prepared.config.model.dtype, prepared.files.config)
    flops_per_s = ASSUMED_MFU * peak_flops(job.backend.name, choose_device(), dtype)
    steps = steps_left(prepared.phases, 0, prepared.total_steps)
    tokens = sum(count * step_cost(phase) for count, phase in zip(steps, prepared.phases, strict=True))
    seconds = tokens * 2 * job.shape.parameters / flops_per_s
    time = TimeLeft(seconds, may_end_earlier=prepared.length.adaptive and not prepared.start.requested.trainer.steps)
    return [f"Time: {time} of training, if responses are as long as the labels. trainer.minutes sets a budget."]


def _every(steps: int) -> str:
    return f"every {steps} steps and at the end" if steps else "at the end"


def _describe_unread_columns(context: Context) -> list[str]:
    functions = context.rewards.functions if context.config.algorithm.uses_reward else []
    arguments = {name for function in functions for name in function.names} - {"response"}
    records = [example.record for example in context.loader.examples]
    unread = unread_columns(records, context.config.data, arguments)
    if not unread or context.config.env.name:
        return []
    users_functions = [function for function in functions if function.name not in ("task", "env")]
    title = "Columns that nothing reads"
    if any(function.takes_all or function.batched or "record" in function.names for function in users_functions):
        title += ", unless your reward does"
    return [f"{title}: {', '.join(unread)}"]


def _show_first_example(examples: Sequence[Example], files: ModelFiles) -> list[str]:
    example = next((example for example in examples if example.oracle), examples[0])
    lines = ["", f"Prompt of {example.record.where}:", _decode(example.prompt.ids, files)]
    if example.oracle:
        lines += ["", "Its oracle:", _decode(example.oracle.ids, files)]
    return lines


def _decode(ids: np.ndarray, files: ModelFiles) -> str:
    """Decode with the special tokens. A run of one media placeholder is written once, with its count."""
    text = files.tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
    if not files.vision:
        return text
    for token in files.vision.feature_tokens:
        text = re.sub(f"({re.escape(token)}){{2,}}", lambda run: f"{run[1]}[x{len(run[0]) // len(run[1])}]", text)
    return text
