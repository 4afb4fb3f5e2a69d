"""How long a run is, and what its learning rate is at each step."""

import math

from orarl.config.schema import Config
from orarl.config.trainer import TrainerConfig
from orarl.data.generated.timelines import DEFAULT_STEPS
from orarl.data.settings import DataConfig
from orarl.trainer.run.layout import Length
from orarl.workers.settings import ActorConfig

MIN_BATCH = 4  # prompts
MAX_AUTOMATIC_BATCH = 16  # on one device
MAX_BATCH_ON_GPUS = 128
MAX_LR_GROWTH = 2
MAX_LORA_LR = 1e-3
FEW_LABELS = 32  # and fewer get SFT's lowest rate
MIN_STEPS_PER_EPOCH = 16  # a larger batch would leave a small data set too few updates

# With `trainer.sft_steps=auto`, a few labels are repeated until either of these is reached.
AUTOMATIC_STEPS = 60
AUTOMATIC_EPOCHS = 8
# An adaptive run may take this many times those supervised steps, and an epoch of RL or this many steps.
ADAPTIVE_SFT_FACTOR = 3
ADAPTIVE_RL_STEPS = 200
UNPLANNED_STEPS = 1_000_000  # with `trainer.minutes`, until a step has been timed

POST_SFT_WARMUP_STEPS = 20  # twice the span of Adam's momentum
ADAPTIVE_WARMUP_STEPS = 8  # its batches are larger, and its RL may be short


def is_automatic(config: Config) -> bool:
    """Tell whether the run chooses its batch and length from its records. The generated timelines have their own."""
    return config.trainer.sft_steps == "auto" and bool(config.data.train_files)


def default_batch(config: Config, records: int, ranks: int = 1, on_gpus: bool = False) -> int:
    """Return the prompts of a step. RL's gradient is mostly noise with only a few, and more cards can take more."""
    limit = MAX_AUTOMATIC_BATCH if is_automatic(config) else MIN_BATCH
    if on_gpus:
        limit = min(limit * ranks, MAX_BATCH_ON_GPUS)
    batch = MIN_BATCH
    while 2 * batch <= limit and 2 * batch * MIN_STEPS_PER_EPOCH <= records:
        batch *= 2
    batch = max(batch, config.actor.mini_batches)
    return math.ceil(batch / ranks) * ranks


def lr_growth(batch_growth: float) -> float:
    """Return the factor on the rates of a batch that is so many times larger, because there are more cards."""
    return min(MAX_LR_GROWTH, math.sqrt(batch_growth))


def new_length(config: Config, records: int, labelled_records: int, validates: bool) -> Length:
    """Return what a new run's steps are planned from. With `auto` and no oracle there are no supervised steps."""
    if config.trainer.sft_steps != "auto":
        return Length(config.trainer.sft_steps, records)
    supervised_steps = automatic_sft_steps(labelled_records, config.data.batch_size)
    if validates and is_automatic(config):
        return Length(ADAPTIVE_SFT_FACTOR * supervised_steps, records, adaptive=True)
    return Length(supervised_steps, records)


def automatic_sft_steps(labelled_records: int, prompts_per_step: int) -> int:
    """Return the steps of one epoch, or more for a few labels. A new label teaches more per second than samples do."""
    steps_per_epoch = math.ceil(labelled_records / prompts_per_step)
    repeated = min(AUTOMATIC_STEPS, AUTOMATIC_EPOCHS * steps_per_epoch)
    return max(steps_per_epoch, repeated)


def planned_steps(trainer: TrainerConfig, data: DataConfig, length: Length) -> int:
    """Return the length of the run, with its supervised steps. An adaptive run may end earlier."""
    if trainer.steps is not None:
        return trainer.steps
    if trainer.minutes is not None:
        return UNPLANNED_STEPS
    steps_per_epoch = math.ceil(length.records / data.batch_size)
    if trainer.epochs is not None:
        return length.supervised_steps + _round_up(trainer.epochs * steps_per_epoch)
    if not data.train_files:  # the generated timelines
        return DEFAULT_STEPS if trainer.sft_steps == "auto" else length.supervised_steps + DEFAULT_STEPS
    if length.adaptive:
        return length.supervised_steps + max(steps_per_epoch, ADAPTIVE_RL_STEPS)
    return length.supervised_steps + steps_per_epoch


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


def post_sft_warmup(actor: ActorConfig, step: int, adaptive: bool) -> float:
    """Return a further factor for the method's steps after supervised ones, unless the user has set a warm-up.

    A fresh Adam gives its first gradients several times the weight of later ones. Those of RL are mostly noise, and at
    the full rate they undo much of what the labels taught.
    """
    if actor.warmup_steps or actor.warmup_ratio:
        return 1.0
    return min(1.0, step / (ADAPTIVE_WARMUP_STEPS if adaptive else POST_SFT_WARMUP_STEPS))


def default_lr(parameters: int, lora: bool, after_sft: bool = False, batch: int = MIN_BATCH) -> float:
    """Return RL's learning rate for a model of this size.

    After supervised steps it is at most 1e-5. A higher one learns short responses faster, but can ruin worked
    arithmetic. That is for 4 prompts a step. Up to 16, it grows with the root of the batch, as is usual with Adam.
    """
    rate = _lr_for_size(parameters)
    if after_sft:
        batch_growth = min(max(batch, MIN_BATCH), MAX_AUTOMATIC_BATCH) / MIN_BATCH
        rate = min(rate, 1e-5 * math.sqrt(batch_growth))
    return _finish_lr(rate, lora)


def default_sft_lr(parameters: int, lora: bool, labels: int = FEW_LABELS) -> float:
    """Return SFT's learning rate, which is at most ten times that of RL.

    A high rate overwrites what the model knows, and only many labels make up for that. On the learning suite, the best
    one is 3e-5 for 29 labels and at least 3e-4 for thousands. So it grows with the root of their number.
    """
    limit = 3e-5 * math.sqrt(max(1, labels / FEW_LABELS))
    return _finish_lr(min(limit, 10 * _lr_for_size(parameters)), lora)


def _lr_for_size(parameters: int) -> float:
    """A power law through 3e-5 at 135M parameters, which we measured, and the paper's 2e-6 at 4B and 1e-6 at 9B."""
    return min(3e-5, max(1e-6, 3e-5 * (parameters / 135e6) ** -0.8))


def _finish_lr(rate: float, lora: bool) -> float:
    """Round a rate to one digit. Adapters usually take ten times the rate of all weights."""
    if lora:
        rate = min(10 * rate, MAX_LORA_LR)
    return float(f"{rate:.0e}")


def _round_up(value: float) -> int:
    """Round up, but not for an error in the last bit: 0.1 * 30 gives 3."""
    return math.ceil(round(value, 6))
