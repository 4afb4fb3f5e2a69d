"""The settings under `data.`, `media.` and `sampler.`."""

import datetime
import math
from collections.abc import Iterator
from dataclasses import dataclass
from math import inf
from typing import Any

from orarl.data.entries import CHOICES, LABEL_SETTINGS, check_columns, names_of, owns_of, path_of
from orarl.options import option, walk
from orarl.types import SourceSettings


@dataclass(frozen=True)
class DataConfig:
    """Where the records are, and how they become prompts and oracles."""

    train_files: Any = option(
        None, "Files, globs, folders or hf:NAME, each alone or with settings; unset is generated timelines.", free=True
    )
    val_files: Any = option(None, "The same; with your own training files, unset is no validation.", free=True)
    columns: dict[str, Any] = option(
        {}, "Your column or dotted path for each field, as in data.columns.prompt=Text; a list for options.", free=True
    )
    label_kind: str | None = option(
        None, f"How labels are read, where two readings fit: {', '.join(LABEL_SETTINGS)}.", free=True
    )
    closing_turn: str | None = option(
        None, "Whether a closing assistant turn beside a label is the reply, or its start.", free=True
    )
    legacy_reading: bool = option(
        False, "Each row is read by itself, with no schema. Runs that began before schemas keep this.", free=True
    )
    task: str | None = option(
        None, "The task of records that name none, or file.py:Class of your own. It beats a guess from question_type."
    )
    prompts_per_step: int = option(4, "Prompts drawn per step.", ge=1)
    shuffle: bool = option(True, "Draw in random order; false is file order.")
    group_by_task: bool = option(False, "Each batch holds one problem_type or task; they take turns.")
    draw_together: bool = option(False, "A step draws questions on one document or clip, which is then computed once.")
    file_weights: list[float] = option([], "Each training file's share of the draws; empty draws all records alike.")
    media_root: str | None = option(None, "Where relative media paths start; unset is each file's folder.", free=True)
    encoding: str = option("utf-8-sig", "Encoding of data files; the default is UTF-8, with or without a mark.")
    max_prompt_tokens: int = option(16384, "Training records with a longer prompt are dropped and named.", ge=1)
    max_oracle_tokens: int = option(4096, "A longer oracle is not used.", ge=1, needs="a method with oracles")
    min_oracle_reward: Any = option(
        "auto",
        "An oracle that scores less is not used; auto asks for more than 0, and null keeps all without scoring them.",
        needs="a method with oracles",
    )
    imitate_answers: bool | None = option(
        None,
        "Whether a label that is only a final answer becomes an oracle; unset decides from the task, the template and "
        "the labels.",
        needs="a method with oracles",
    )
    oracle_template: str | None = option(
        None, "Jinja text over a record's fields, which writes its oracle.", needs="a method that uses labels"
    )
    instruction: str | None = option(None, "The line after each question, in place of the task's; empty is none.")
    system_prompt: str | None = option(None, "The system prompt of records that have none.")
    fields: dict[str, Any] = option({}, "Fields for every record that lacks them, such as classes, schema or database.")
    format_prompt: str | None = option(None, "A Jinja file that replaces the task's instruction.")
    release: str | None = option(
        None, "A clone of the OraRL authors' release, whose code then words the prompts.", free=True
    )
    preformatted: bool | None = option(
        None, "Whether text prompts are already in the chat template; unset refuses those that look so."
    )
    date: str | None = option(
        None, "The date for chat templates that print one, as 2026-01-31; unset is the first day."
    )
    chat_template_kwargs: dict[str, Any] = option({}, "Passed to the chat template. Thinking is off unless set here.")

    @property
    def template_kwargs(self) -> dict[str, Any]:
        return {"enable_thinking": False, **self.chat_template_kwargs}

    def paths(self, split: str) -> list[str]:
        return list(map(path_of, getattr(self, f"{split}_files") or ()))

    def source_settings(self, *splits: str) -> list[SourceSettings]:
        """Each source's own settings."""
        return [own for split in splits for own in owns_of(getattr(self, f"{split}_files") or ())]

    def names(self, split: str) -> list[str]:
        """Name each source of the split, so that different files have different names."""
        return names_of(getattr(self, f"{split}_files") or ())

    @property
    def weights(self) -> list[float]:
        """Of the training sources; empty where all records are drawn alike."""
        return [own.weight for own in self.source_settings("train") if own.weight] or self.file_weights

    def problems(self) -> Iterator[str]:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in (None, *choices):
                yield f"data.{name}={getattr(self, name)} is not one of {', '.join(choices)}."
        if wanted := check_columns(self.columns):
            yield f"data.columns={self.columns} cannot be read. Use {wanted}."
        try:
            "".encode(self.encoding)
        except LookupError:
            yield f"data.encoding={self.encoding} is unknown. Use a name such as utf-16 or cp1252."
        try:
            datetime.date.fromisoformat(self.date or "2026-01-31")
        except ValueError:
            yield f"data.date={self.date} is not a date. Write it as 2026-01-31."
        worded = self.format_prompt or any(own.format_prompt for own in self.source_settings("train", "val"))
        if self.instruction is not None and self.format_prompt:
            yield "data.format_prompt and data.instruction each replace the task's instruction. Unset one."
        worded = bool(worded or self.instruction or self.system_prompt)
        if self.release and (worded or self.preformatted):
            yield "data.release words the whole prompt. Unset data.preformatted, and any template or instruction."
        if self.preformatted and worded:
            yield "data.preformatted passes a prompt as it is, so a template or instruction does nothing. Unset one."
        if len({own.weight is None for own in self.source_settings("train")}) > 1:
            yield "data.train_files: only some sources have a weight. Give each one, as in {path: NAME, weight: 2}."
        weights, files = self.weights, self.train_files or []
        if self.file_weights and weights is not self.file_weights:
            yield "data.file_weights and the sources' own weights both say what is drawn. Remove one."
        if weights and (len(weights) != len(files) or not all(0 < weight < inf for weight in weights)):
            yield f"data.file_weights={weights} must have one positive weight for each of {len(files)} training files."
        if weights and self.group_by_task:
            yield "data.file_weights and data.group_by_task both decide what a step draws. Use one."
        least = self.min_oracle_reward
        if least not in (None, "auto") and not (isinstance(least, int | float) and math.isfinite(least)):
            yield f"data.min_oracle_reward={least} is not a number, auto or null."


@dataclass(frozen=True)
class MediaLimits:
    """How many frames and pixels of an image or a video the model sees."""

    fps: float = option(2.0, "Frames taken per second of video; at least 4 in all.", gt=0)
    max_frames: int = option(128, "Most frames of a video.", ge=1)
    min_pixels: int = option(4096, "Least area of a frame or an image.", ge=1)
    max_pixels: int = option(786432, "Greatest area of a frame.", ge=1)
    total_pixels: int = option(8388608, "Greatest area of a video, summed over its pairs of frames.", ge=1)
    image_max_pixels: int = option(1048576, "Greatest area of an image.", ge=1)


@dataclass(frozen=True)
class MediaConfig(MediaLimits):
    """Those limits, and how media are held while the run goes on."""

    feature_cache_gb: float = option(2.0, "Host memory per rank for a frozen tower's features.", ge=0, free=True)
    max_failures: int = option(10, "Files that may break during the run; their draws are skipped.", ge=0, free=True)


@dataclass(frozen=True)
class SamplerConfig:
    """Which records are drawn, and in which order of difficulty."""

    name: str = option("shuffle", "Set by sampler=.", choices=("shuffle", "mixture", "unlock"))
    start: int = option(0, "First training record, counted from 0 over all files.")
    end: int = option(-1, "The record after the last; -1 is all.", ge=-1)
    task_ids: list[int] = option([], "Exactly these records, in place of that range.")
    length: int | None = option(None, "Train on this many of those records, drawn once; with repeats if need be.", ge=1)
    initial_max_tool_calls: int = option(1, "Curriculum: the level at the start.", ge=0, needs="a curriculum")
    final_max_tool_calls: int | None = option(
        None, "Curriculum: the level at the end; unset is the highest.", ge=0, needs="a curriculum"
    )
    fraction_at_start: float = option(
        0.25, "Curriculum: share of each level's records in play at the start.", ge=0, le=1, needs="a curriculum"
    )
    fraction_at_end: float = option(1.0, "Curriculum: that share at the end.", ge=0, le=1, needs="a curriculum")
    min_total_tasks: int = option(
        1, "Unlock: records that are always in play, easiest first.", ge=0, needs="sampler=unlock"
    )
    mixture_sigma: float = option(
        0.5, "Mixture: spread over levels; 0 draws from the nearest one only.", needs="sampler=mixture"
    )
    mixture_min_prob_easiest: float = option(
        0.1, "Mixture: least share of the easiest level.", ge=0, le=1, needs="sampler=mixture"
    )

    def problems(self) -> Iterator[str]:
        if self.task_ids and self.name != "shuffle":
            yield f"sampler.task_ids and sampler={self.name} both decide what is drawn. Use one."
        for key, value, limits in walk(self):
            if self.name == "shuffle" and "needs" in limits and value != getattr(SamplerConfig, key):
                yield f"sampler.{key}={value} does nothing with sampler=shuffle. Add sampler=mixture or sampler=unlock."
