"""How long a run is, and what its learning rate is."""

import math

from orarl.config.trainer import TrainerConfig
from orarl.data.generated.timelines import DEFAULT_STEPS
from orarl.data.settings import DataConfig
from orarl.errors import InputError
from orarl.workers.settings import ActorConfig

AUTOMATIC_STEPS, AUTOMATIC_EPOCHS = 60, 8
EASING_STEPS = 20  # twice the span of Adam's momentum


def automatic_sft_steps(labelled: int, prompts_per_step: int) -> int:
    """One pass, as a new label teaches more per second than a group of samples does. A few labels are repeated."""
    one_pass = math.ceil(labelled / prompts_per_step)
    return max(one_pass, min(AUTOMATIC_STEPS, AUTOMATIC_EPOCHS * one_pass))


def planned_steps(trainer: TrainerConfig, data: DataConfig, records: int, supervised: int = 0) -> int:
    if trainer.steps is not None:
        steps = trainer.steps
    elif trainer.epochs is None and not data.train_files:
        steps = DEFAULT_STEPS + (0 if trainer.sft_steps == "auto" else supervised)
    else:
        steps = supervised + math.ceil(round((trainer.epochs or 1) * math.ceil(records / data.prompts_per_step), 6))
    if trainer.export.isdigit() and int(trainer.export) > steps:
        raise InputError(f"trainer.export={trainer.export} is past the run's {steps} steps. Lower it.")
    return steps


def lr_scale(actor: ActorConfig, step: int, steps: int) -> float:
    """The factor on `actor.lr` at `step`, counted from 1."""
    length = actor.schedule_steps or steps
    warmup = actor.warmup_steps or math.ceil(round(actor.warmup_ratio * length, 6))
    if step <= warmup:
        return step / warmup
    if actor.lr_schedule == "constant":
        return 1.0
    progress = min(1.0, (step - 1 - warmup) / max(1, length - warmup))
    left = 1 - progress if actor.lr_schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return actor.min_lr_ratio + (1 - actor.min_lr_ratio) * left


def easing(actor: ActorConfig, step: int) -> float:
    """A further factor for the method's steps after supervised ones, unless the user has set a warm-up.

    A fresh Adam gives its first gradients several times the weight of later ones. Those of RL are mostly noise, and at
    the full rate they undo much of what the labels taught.
    """
    return 1.0 if actor.warmup_steps or actor.warmup_ratio else min(1.0, step / EASING_STEPS)


def default_lr(parameters: int, lora: bool, supervised: bool, after_sft: bool = False) -> float:
    """A power law through 3e-5 at 135M parameters, which we measured, and the paper's 2e-6 at 4B and 1e-6 at 9B.

    Adapters and supervised steps usually take ten times the rate of RL on all weights. After supervised steps the rate
    is at most 1e-5. A higher one learned the suite's `numbers` faster, but can ruin the arithmetic of its `sums`.
    """
    rate = min(1e-5 if after_sft else 3e-5, max(1e-6, 3e-5 * (parameters / 135e6) ** -0.8))
    if supervised:
        rate = min(3e-5, 10 * rate)
    return float(f"{10 * rate if lora else rate:.0e}")
