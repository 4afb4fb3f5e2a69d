"""How long a run is, and how its learning rate moves."""

import math

from orarl.config.schema import ActorConfig, Config
from orarl.data.generated.timelines import DEFAULT_STEPS


def planned_steps(config: Config, rows: int) -> int:
    trainer = config.trainer
    if trainer.steps is not None:
        return trainer.steps
    if trainer.epochs is None and not config.data.train_files:
        return DEFAULT_STEPS
    return math.ceil(round((trainer.epochs or 1) * math.ceil(rows / config.data.prompts_per_step), 6))


def lr_scale(actor: ActorConfig, step: int, steps: int) -> float:
    """The factor on `actor.lr` at `step`, counted from 1."""
    if step <= actor.warmup_steps:
        return step / actor.warmup_steps
    if actor.lr_schedule == "constant":
        return 1.0
    progress = min(1.0, (step - 1 - actor.warmup_steps) / max(1, (actor.schedule_steps or steps) - actor.warmup_steps))
    left = 1 - progress if actor.lr_schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
    return actor.min_lr_ratio + (1 - actor.min_lr_ratio) * left
