"""How long a run is, and what its learning rate is at each step."""

import math

from orarl.config.trainer import TrainerConfig
from orarl.data.generated.timelines import DEFAULT_STEPS
from orarl.data.settings import DataConfig
from orarl.errors import InputError
from orarl.workers.settings import ActorConfig

# With `trainer.sft_steps=auto`, a few labels are repeated until either of these is reached.
AUTOMATIC_STEPS = 60
AUTOMATIC_EPOCHS = 8
POST_SFT_WARMUP_STEPS = 20  # twice the span of Adam's momentum


def automatic_sft_steps(labelled_records: int, prompts_per_step: int) -> int:
    """Return the steps of one epoch, or more for a few labels. A new label teaches more per second than samples do."""
    steps_per_epoch = math.ceil(labelled_records / prompts_per_step)
    repeated = min(AUTOMATIC_STEPS, AUTOMATIC_EPOCHS * steps_per_epoch)
    return max(steps_per_epoch, repeated)


def planned_steps(trainer: TrainerConfig, data: DataConfig, records: int, sft_steps: int = 0) -> int:
    """Return the length of the run, with its supervised steps."""
    if trainer.steps is not None:
        steps = trainer.steps
    elif trainer.epochs is None and not data.train_files:  # the generated timelines
        steps = DEFAULT_STEPS
        if trainer.sft_steps != "auto":
            steps += sft_steps
    else:
        steps_per_epoch = math.ceil(records / data.prompts_per_step)
        steps = sft_steps + _round_up((trainer.epochs or 1) * steps_per_epoch)
    if trainer.export.isdigit() and int(trainer.export) > steps:
        raise InputError(f"trainer.export={trainer.export} is past the run's {steps} steps. Lower it.")
    return steps


def lr_scale(actor: ActorConfig, step: int, steps: int) -> float:
    """Return the factor on `actor.lr` at `step` of `steps`, counted from 1."""
    length = actor.schedule_steps or steps
    warmup = actor.warmup_steps or _round_up(actor.warmup_ratio * length)
    if step <= warmup:
        return step / warmup
    if actor.lr_schedule == "constant":
        return 1.0
    progress = min(1.0, (step - 1 - warmup) / max(1, length - warmup))
    remaining = 1 - progress if actor.lr_schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return actor.min_lr_ratio + (1 - actor.min_lr_ratio) * remaining


def post_sft_warmup(actor: ActorConfig, step: int) -> float:
    """Return a further factor for the method's steps after supervised ones, unless the user has set a warm-up.

    A fresh Adam gives its first gradients several times the weight of later ones. Those of RL are mostly noise, and at
    the full rate they undo much of what the labels taught.
    """
    if actor.warmup_steps or actor.warmup_ratio:
        return 1.0
    return min(1.0, step / POST_SFT_WARMUP_STEPS)


def default_lr(parameters: int, lora: bool, supervised: bool, after_sft: bool = False) -> float:
    """Return the learning rate for a model of this size, to one digit.

    It is a power law through 3e-5 at 135M parameters, which we measured, and the paper's 2e-6 at 4B and 1e-6 at 9B.
    Adapters and supervised steps usually take ten times the rate of RL on all weights. After supervised steps the rate
    is at most 1e-5. A higher one learned the suite's `numbers` faster, but can ruin the arithmetic of its `sums`.
    """
    rate = max(1e-6, 3e-5 * (parameters / 135e6) ** -0.8)
    rate = min(rate, 1e-5 if after_sft else 3e-5)
    if supervised:
        rate = min(3e-5, 10 * rate)
    if lora:
        rate *= 10
    return float(f"{rate:.0e}")


def _round_up(value: float) -> int:
    """Round up, but not for an error in the last bit: 0.1 * 30 gives 3."""
    return math.ceil(round(value, 6))
