"""The settings under `validation.` and `trainer.`."""

import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

from orarl import plugins
from orarl.data.settings import MediaLimits
from orarl.options import Feature, option

LENGTH_NAMES = ("steps", "epochs", "minutes")


@dataclass(frozen=True)
class ValidationConfig:
    """How responses to the validation records are generated."""

    before_training: bool = option(True, "Validate before step 1. The result is logged as step 0.", free=True)
    reward: Any = option([], "The reward of validation, in any form of reward.function. Unset, it is that of training.")
    allow_overlap: bool = option(False, "Also validate on prompts that are trained on.", free=True)
    greedy_only: bool = option(True, "With false, k responses are also sampled, for pass@k and mean@k.", free=True)
    k: int = option(
        8, "The number of those samples for each record.", ge=1, free=True, needs=Feature.SAMPLED_VALIDATION
    )
    max_new_tokens: int | None = option(
        None, "The token limit of a response. Unset, it is the rollout's.", ge=1, free=True
    )
    max_frames: int | None = option(None, "In validation, this replaces media.max_frames.", ge=1, free=True)
    fps: float | None = option(None, "In validation, this replaces media.fps.", gt=0, free=True)
    min_pixels: int | None = option(None, "In validation, this replaces media.min_pixels.", ge=1, free=True)
    max_pixels: int | None = option(None, "In validation, this replaces media.max_pixels.", ge=1, free=True)
    total_pixels: int | None = option(None, "In validation, this replaces media.total_pixels.", ge=1, free=True)
    segmenter: str | None = option(
        None, "A SAM2 model, with which orarl evaluate computes cIoU, gIoU and J&F.", free=True
    )
    batch_size: int = option(64, "The records that a rank generates for at a time.", ge=1, free=True)

    def media_limits(self, training: MediaLimits) -> MediaLimits:
        """Return the media limits of training, with those that are set here in their place."""
        names = [field.name for field in fields(MediaLimits)]
        return MediaLimits(**{name: getattr(self, name, None) or getattr(training, name) for name in names})


@dataclass(frozen=True)
class TrainerConfig:
    """How long the run is, and what it saves and logs."""

    steps: int | None = option(
        None,
        "The length of the run. By default, algorithm=auto trains while val/score rises, and others one epoch.",
        ge=1,
        free=True,
    )
    epochs: float | None = option(
        None, "The length of the run after any supervised steps, in passes over the data.", gt=0, free=True
    )
    minutes: float | None = option(
        None, "The length of the run as a budget of training time. Validation and saving come on top.", gt=0, free=True
    )
    sft_steps: Any = option(
        0, "The first steps, which are SFT on the records that have an oracle. auto goes on until val/score levels off."
    )
    sft_lr: float | None = option(
        None,
        "The learning rate of those steps. Unset, it is that of algorithm=sft, or with auto follows the labels.",
        ge=0,
        needs=Feature.SFT_STEPS,
    )
    seed: int = option(42, "The seed of the records' order, the samples and new weights.", ge=0)
    output_dir: str | None = option(None, "The run folder. Unset, one in runs/ is named after the settings.", free=True)
    start_from: str | None = option(
        None, "Start a new run from the checkpoint RUN:STEP, with its settings where you give no others.", free=True
    )
    save_every: int = option(50, "The steps between checkpoints. 0 saves only at the end.", ge=0, free=True)
    save_minutes: float = option(
        30.0, "Also save after this many minutes, which is all that a kill can cost. 0 is off.", ge=0, free=True
    )
    val_every: int | None = option(
        None,
        "The steps between validations. 0 is only at the start and end. Unset, they take a tenth of the time.",
        ge=0,
        free=True,
    )
    patience: int = option(
        0, "Early stopping: end the run after this many validations in a row without a gain. 0 is off.", ge=0, free=True
    )
    min_gain: float = option(
        0.0, "A gain is more than this over the best val/score.", ge=0, free=True, needs=Feature.PATIENCE
    )
    keep_last: int = option(2, "The number of newest checkpoints that are kept.", ge=1, free=True)
    keep_best: bool = option(
        True, "Also keep the checkpoint with the best val/score, and the latest that ties.", free=True
    )
    export: str = option(
        "auto",
        "Which checkpoint model/ holds: last, best or a step number. auto is the latest that ties with the best.",
        free=True,
    )
    samples_every: int = option(1, "The steps between files in samples/. 0 writes none for training.", ge=0, free=True)
    show_every: int = option(10, "The steps between a few responses in the terminal. 0 shows none.", ge=0, free=True)
    dry_run: bool = option(
        False, "Check everything and print the plan, without loading weights or writing a run.", free=True
    )
    trackers: list[str] = option(
        [], "Also log metrics to any of tensorboard, wandb, mlflow and file.py:Class.", free=True
    )
    track_samples: bool = option(
        False,
        "Also send the trackers those responses, with their prompt and label. Otherwise they get no text.",
        free=True,
    )
    project: str | None = option(
        None,
        "The W&B project, and the MLflow experiment. Unset, it is their environment variable, or orarl.",
        free=True,
        needs=Feature.HOSTED_TRACKER,
    )
    sidecar: bool = option(False, "Also write each step's rows as a table in rich_completions/.", free=True)

    def problems(self) -> Iterator[str]:
        """Yield a message for each value, or pair of values, that cannot be used."""
        lengths = [
            f"trainer.{name}={getattr(self, name):g}" for name in LENGTH_NAMES if getattr(self, name) is not None
        ]
        if len(lengths) > 1:
            yield f"{lengths[0]} and {lengths[1]} both set the length. Make one null."
        if self.sft_steps != "auto" and (type(self.sft_steps) is not int or self.sft_steps < 0):
            yield f"trainer.sft_steps={self.sft_steps} is not a number of steps, or auto."
        elif self.sft_steps != "auto" and self.steps is not None and self.sft_steps >= self.steps:
            yield f"trainer.sft_steps={self.sft_steps} is all of trainer.steps={self.steps}. Raise the second."
        if self.patience and self.val_every == 0:
            yield f"trainer.patience={self.patience} counts validations. Set trainer.val_every."
        for name in self.trackers:
            if plugins.is_import_path(name):
                continue
            if name not in ("tensorboard", "wandb", "mlflow"):
                yield f"trainer.trackers: there is no tracker {name}. Use tensorboard, wandb, mlflow or file.py:Class."
            elif importlib.util.find_spec(name) is None:
                yield f'trainer.trackers: {name} is not installed. In the checkout, run: pip install ".[{name}]"'
        if self.export not in ("auto", "last", "best") and not (self.export.isdecimal() and int(self.export)):
            yield f"trainer.export={self.export} is not auto, last, best or a step number."
