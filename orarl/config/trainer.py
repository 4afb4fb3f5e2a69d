"""The settings under `validation.` and `trainer.`."""

import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass, fields
from typing import Any

from orarl import plugins
from orarl.data.settings import MediaLimits
from orarl.options import Feature, option


@dataclass(frozen=True)
class ValidationConfig:
    """How the validation records are answered."""

    before_training: bool = option(True, "Validate before step 1, logged as step 0.", free=True)
    greedy_only: bool = option(True, "False also samples k answers, for pass@k and mean@k.", free=True)
    k: int = option(8, "Samples per record for those.", ge=1, free=True, needs=Feature.SAMPLED_VALIDATION)
    max_new_tokens: int | None = option(None, "Token limit of an answer; unset is the rollout's.", ge=1, free=True)
    max_frames: int | None = option(None, "In place of media.max_frames.", ge=1, free=True)
    fps: float | None = option(None, "In place of media.fps.", gt=0, free=True)
    min_pixels: int | None = option(None, "In place of media.min_pixels.", ge=1, free=True)
    max_pixels: int | None = option(None, "In place of media.max_pixels.", ge=1, free=True)
    total_pixels: int | None = option(None, "In place of media.total_pixels.", ge=1, free=True)
    segmenter: str | None = option(None, "orarl.evaluate: a SAM2 model, for cIoU, gIoU and J&F.", free=True)
    batch_size: int = option(64, "Records that a rank answers at a time.", ge=1, free=True)

    def media_limits(self, training: MediaLimits) -> MediaLimits:
        """Those of training, except where these settings have their own."""
        names = [field.name for field in fields(MediaLimits)]
        return MediaLimits(**{name: getattr(self, name, None) or getattr(training, name) for name in names})


@dataclass(frozen=True)
class TrainerConfig:
    """How long the run is, and what it saves and logs."""

    steps: int | None = option(
        None, "Length of the run. With neither this nor epochs it is one epoch.", ge=1, free=True
    )
    epochs: float | None = option(
        None, "Length of the run after any supervised steps, in passes over the data.", gt=0, free=True
    )
    sft_steps: Any = option(
        0, "So many first steps are supervised, on the records that have an oracle; auto follows their number."
    )
    sft_lr: float | None = option(
        None, "Their learning rate; unset is that of algorithm=sft.", ge=0, needs=Feature.SFT_STEPS
    )
    seed: int = option(42, "Seeds the draws, the samples and new weights.", ge=0)
    output_dir: str | None = option(None, "The run folder; unset names one in runs/ after the settings.", free=True)
    start_from: str | None = option(
        None, "RUN:STEP: a new run from that checkpoint, with its settings where you give no others.", free=True
    )
    save_every: int = option(50, "Steps between checkpoints; 0 saves only at the end.", ge=0, free=True)
    save_minutes: float = option(
        30.0, "Also save after so long, which is all that a kill can cost; 0 is off.", ge=0, free=True
    )
    val_every: int = option(0, "Steps between validations; 0 is only at the start and end.", ge=0, free=True)
    patience: int = option(
        0, "End the run after so many validations in a row without a gain; 0 never does.", ge=0, free=True
    )
    min_gain: float = option(
        0.0, "A gain is more than this over the best val/score.", ge=0, free=True, needs=Feature.PATIENCE
    )
    keep_last: int = option(2, "Newest checkpoints that are kept.", ge=1, free=True)
    keep_best: bool = option(True, "Also save and keep the checkpoint with the best val/score.", free=True)
    export: str = option("last", "Which checkpoint model/ holds: last, best or a step number.", free=True)
    samples_every: int = option(1, "Steps between files in samples/; 0 writes none for training.", ge=0, free=True)
    show_every: int = option(10, "Steps between a few replies in the terminal; 0 shows none.", ge=0, free=True)
    dry_run: bool = option(False, "Check everything and print the plan; load no weights, write no run.", free=True)
    trackers: list[str] = option(
        [], "Also log metrics to any of tensorboard, wandb, mlflow and file.py:Class.", free=True
    )
    track_samples: bool = option(
        False,
        "Also send the trackers those replies, with their prompt and label. Otherwise they get no text.",
        free=True,
    )
    project: str | None = option(
        None,
        "The W&B project, and the MLflow experiment; unset is their own variable, or orarl.",
        free=True,
        needs=Feature.HOSTED_TRACKER,
    )
    sidecar: bool = option(False, "Also write each step's rows as a table in rich_completions/.", free=True)

    def problems(self) -> Iterator[str]:
        if self.steps is not None and self.epochs is not None:
            yield f"trainer.steps={self.steps} and trainer.epochs={self.epochs:g} both set the length. Make one null."
        if self.sft_steps != "auto" and (type(self.sft_steps) is not int or self.sft_steps < 0):
            yield f"trainer.sft_steps={self.sft_steps} is not a number of steps, or auto."
        elif self.sft_steps != "auto" and self.steps is not None and self.sft_steps >= self.steps:
            yield f"trainer.sft_steps={self.sft_steps} is all of trainer.steps={self.steps}. Raise the second."
        if self.patience and not self.val_every:
            yield f"trainer.patience={self.patience} counts validations. Set trainer.val_every."
        for name in self.trackers:
            if plugins.is_import_path(name):
                continue
            if name not in ("tensorboard", "wandb", "mlflow"):
                yield f"trainer.trackers: there is no tracker {name}. Use tensorboard, wandb, mlflow or file.py:Class."
            elif importlib.util.find_spec(name) is None:
                yield f'trainer.trackers: {name} is not installed. In the checkout, run: pip install ".[{name}]"'
        if self.export not in ("last", "best") and not (self.export.isdecimal() and int(self.export)):
            yield f"trainer.export={self.export} is not last, best or a step number."
