"""The settings under `data.`, `media.` and `sampler.`.

`--help` loads this module, so neither it nor anything that it imports may import a heavy library.
"""

import datetime
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from orarl.data.entries import (
    CHOICES,
    COLUMN_MAPPING_FORM,
    Entry,
    distinct_names,
    is_column_mapping,
    path_of,
    settings_of_entries,
)
from orarl.options import Feature, option, walk
from orarl.types import SourceSettings


@dataclass(frozen=True)
class DataConfig:
    """Where the records are, and how they become prompts and oracles."""

    train_files: Any = option(
        None,
        "The training data: files, globs, folders or hf:NAME, each alone or with settings. If unset, the run trains on "
        "generated timelines.",
        free=True,
    )
    val_files: Any = option(
        None,
        "The validation data, in the same forms. If it is unset, data.val_share of the training records are held out.",
        free=True,
    )
    val_share: float | None = option(
        None,
        "The share of the training records that is held out for validation. 0 is none. Unset, it is a tenth, up to 512 "
        "records, and none of fewer than 80.",
        ge=0,
        le=0.9,
    )
    columns: dict[str, Any] = option(
        {},
        "Your column or dotted path for each field, as in data.columns.prompt=Text. The options may be a list of "
        "columns.",
        free=True,
    )
    label_kind: str | None = option(
        None, f"How labels are read, where two readings fit: {', '.join(CHOICES['label_kind'])}.", free=True
    )
    closing_turn: str | None = option(
        None,
        "Whether a closing assistant turn beside a label is the whole response (reply) or its prefill (start).",
        free=True,
    )
    legacy_reading: bool = option(
        False, "Read each row by itself, with no schema. Runs that began before schemas keep this.", free=True
    )
    task: str | None = option(
        None,
        "The task of records that name none, or your own as file.py:Class. It overrides a guess from question_type.",
    )
    prompts_per_step: int | None = option(
        None,
        "The batch size: the prompts that each step draws. Unset, it is 4, or with algorithm=auto up to 16.",
        ge=1,
    )
    shuffle: bool = option(True, "Draw records in random order. If false, they come in file order.")
    group_by_task: bool = option(False, "Fill each batch from one problem_type or task. The tasks take turns.")
    draw_together: bool = option(
        False, "Draw a step's prompts from one document or clip, so that their shared prefix is computed once."
    )
    file_weights: list[float] = option(
        [], "Each training file's share of the draws. If empty, all records are drawn alike."
    )
    media_root: str | None = option(
        None, "The folder in which relative media paths start. If unset, it is each data file's folder.", free=True
    )
    encoding: str = option(
        "utf-8-sig", "The encoding of data files. The default is UTF-8, with or without a byte order mark."
    )
    max_prompt_tokens: int = option(16384, "Training records with a longer prompt are dropped and named.", ge=1)
    max_oracle_tokens: int = option(
        4096, "An oracle with more tokens than this is not used.", ge=1, needs=Feature.ORACLE_METHOD
    )
    min_oracle_reward: Any = option(
        "auto",
        "An oracle that scores less is not used. With auto it must score more than 0, and with null all are kept "
        "without being scored.",
        needs=Feature.ORACLE_METHOD,
    )
    imitate_answers: bool | None = option(
        None,
        "Whether a label that is only a final answer becomes an oracle. If unset, that is decided from the task, the "
        "template and the labels.",
        needs=Feature.ORACLE_METHOD,
    )
    oracle_template: str | None = option(
        None, "A Jinja template over a record's fields, which writes its oracle.", needs=Feature.LABEL_METHOD
    )
    instruction: str | None = option(
        None, "The line after each question, in place of the task's. An empty text leaves the line out."
    )
    instruction_position: str = option(
        "auto",
        "Whether the task's instruction comes before or after the question. auto is before where it lists more than 10 "
        "classes or the types of entities, so that the list is computed once, and else after.",
        choices=("auto", "before", "after"),
    )
    system_prompt: str | None = option(None, "The system prompt of records that have none.")
    fields: dict[str, Any] = option({}, "Fields for every record that lacks them, such as classes, schema or database.")
    format_prompt: str | None = option(None, "A Jinja file that replaces the task's instruction.")
    release: str | None = option(
        None, "The folder of a clone of the OraRL authors' release, whose code then writes the prompts.", free=True
    )
    preformatted: bool | None = option(
        None, "Whether text prompts are already in the chat template. If unset, those that look so are refused."
    )
    date: str | None = option(
        None, "The date for chat templates that print one, as 2026-01-31. If unset, it is the run's first day."
    )
    chat_template_kwargs: dict[str, Any] = option(
        {}, "Keyword arguments for the chat template. Thinking is off unless it is set here."
    )

    @property
    def batch_size(self) -> int:
        """Return `prompts_per_step`, which a run has chosen by now if the user has not."""
        assert self.prompts_per_step is not None
        return self.prompts_per_step

    @property
    def template_kwargs(self) -> dict[str, Any]:
        """Return the chat template's keyword arguments, with our defaults filled in."""
        return {"enable_thinking": False, **self.chat_template_kwargs}

    @property
    def weights(self) -> list[float]:
        """Return the weight of each training source, or an empty list if all records are drawn alike."""
        return self._entry_weights() or self.file_weights

    def paths(self, split: str) -> list[str]:
        """Return the path of each source of the split `train` or `val`."""
        return [path_of(entry) for entry in self._entries(split)]

    def names(self, split: str) -> list[str]:
        """Return a name for each source of the split, such that different files have different names."""
        return distinct_names(self._entries(split))

    def source_settings(self, *splits: str) -> list[SourceSettings]:
        """Return the settings that each source of these splits has in place of the run's."""
        settings = []
        for split in splits:
            settings += settings_of_entries(self._entries(split))
        return settings

    def problems(self) -> Iterator[str]:
        """Yield a message for each value that is wrong, and for each pair of settings that conflict."""
        yield from self._value_problems()
        yield from self._wording_problems()
        yield from self._weight_problems()

    def _entries(self, split: str) -> Sequence[Entry]:
        entries = self.train_files if split == "train" else self.val_files
        return entries or ()

    def _entry_weights(self) -> list[float]:
        return [source.weight for source in self.source_settings("train") if source.weight]

    def _value_problems(self) -> Iterator[str]:
        for name, choices in CHOICES.items():
            value = getattr(self, name)
            if value is not None and value not in choices:
                yield f"data.{name}={value} is not one of {', '.join(choices)}."
        if self.val_share and self.val_files:
            yield f"data.val_share={self.val_share:g} and data.val_files both give the validation records. Unset one."
        if not is_column_mapping(self.columns):
            yield f"data.columns={self.columns} cannot be read. Use {COLUMN_MAPPING_FORM}."
        try:
            "".encode(self.encoding)
        except LookupError:
            yield f"data.encoding={self.encoding} is unknown. Use a name such as utf-16 or cp1252."
        if self.date:
            try:
                datetime.date.fromisoformat(self.date)
            except ValueError:
                yield f"data.date={self.date} is not a date. Write it as 2026-01-31."

        min_reward = self.min_oracle_reward
        is_number = isinstance(min_reward, int | float) and math.isfinite(min_reward)
        if not is_number and min_reward not in (None, "auto"):
            yield f"data.min_oracle_reward={min_reward} is not a number, auto or null."

    def _wording_problems(self) -> Iterator[str]:
        if self.instruction is not None and self.format_prompt:
            yield "data.format_prompt and data.instruction each replace the task's instruction. Unset one."
        a_source_has_template = any(source.format_prompt for source in self.source_settings("train", "val"))
        adds_wording = a_source_has_template or self.format_prompt or self.instruction or self.system_prompt
        if self.release and (adds_wording or self.preformatted):
            yield "data.release words the whole prompt. Unset data.preformatted, and any template or instruction."
        if self.preformatted and adds_wording:
            yield "data.preformatted passes a prompt as it is, so a template or instruction does nothing. Unset one."

    def _weight_problems(self) -> Iterator[str]:
        num_files = len(self._entries("train"))
        entry_weights = self._entry_weights()
        if 0 < len(entry_weights) < num_files:
            yield "data.train_files: only some sources have a weight. Give each one, as in {path: NAME, weight: 2}."
        if entry_weights and self.file_weights:
            yield "data.file_weights and the sources' own weights both say what is drawn. Remove one."

        weights = self.weights
        if not weights:
            return
        if len(weights) != num_files or not all(0 < weight < math.inf for weight in weights):
            yield f"data.file_weights={weights} must have one positive weight for each of {num_files} training files."
        if self.group_by_task:
            yield "data.file_weights and data.group_by_task both decide what a step draws. Use one."


@dataclass(frozen=True)
class MediaLimits:
    """How many frames and pixels of an image or a video the model sees."""

    fps: float = option(2.0, "The number of frames taken per second of video. A video gets at least 4 in all.", gt=0)
    max_frames: int = option(128, "The maximum number of frames taken from a video.", ge=1)
    min_pixels: int = option(4096, "The minimum area of a frame or an image.", ge=1)
    max_pixels: int = option(786432, "The maximum area of a frame.", ge=1)
    total_pixels: int = option(8388608, "The maximum area of a video, summed over its pairs of frames.", ge=1)
    image_max_pixels: int = option(1048576, "The maximum area of an image.", ge=1)


@dataclass(frozen=True)
class MediaConfig(MediaLimits):
    """The limits on media, and how media are handled during the run."""

    feature_cache_gb: float = option(
        2.0, "The host memory in which each rank caches a frozen vision tower's features.", ge=0, free=True
    )
    max_failures: int = option(
        10, "How many files may become unreadable during the run. Their draws are skipped.", ge=0, free=True
    )


@dataclass(frozen=True)
class SamplerConfig:
    """Which records are drawn, and in which order of difficulty."""

    name: str = option("shuffle", "The sampler, which sampler=NAME sets.", choices=("shuffle", "mixture", "unlock"))
    start: int = option(0, "The index of the first training record, counted from 0 over all files.")
    end: int = option(-1, "The index after the last training record. -1 takes all the rest.", ge=-1)
    task_ids: list[int] = option([], "Train on exactly the records with these indices, in place of that range.")
    length: int | None = option(
        None, "Train on this many of those records. They are drawn once, with repeats if there are too few.", ge=1
    )
    initial_max_tool_calls: int = option(1, "The level at which a curriculum starts.", ge=0, needs=Feature.CURRICULUM)
    final_max_tool_calls: int | None = option(
        None, "The level at which a curriculum ends. If unset, it is the highest.", ge=0, needs=Feature.CURRICULUM
    )
    fraction_at_start: float = option(
        0.25,
        "The share of each level's records that is in play when a curriculum starts.",
        ge=0,
        le=1,
        needs=Feature.CURRICULUM,
    )
    fraction_at_end: float = option(
        1.0,
        "The share of each level's records that is in play when a curriculum ends.",
        ge=0,
        le=1,
        needs=Feature.CURRICULUM,
    )
    min_total_tasks: int = option(
        1, "How many records sampler=unlock always keeps in play, easiest first.", ge=0, needs=Feature.UNLOCK_SAMPLER
    )
    mixture_sigma: float = option(
        0.5,
        "The standard deviation of sampler=mixture over the levels. With 0, it draws only from the nearest level.",
        needs=Feature.MIXTURE_SAMPLER,
    )
    mixture_min_prob_easiest: float = option(
        0.1,
        "The minimum share of a batch that sampler=mixture gives to the easiest level.",
        ge=0,
        le=1,
        needs=Feature.MIXTURE_SAMPLER,
    )

    @property
    def names_records(self) -> bool:
        """Whether these settings say exactly which records are trained on."""
        return bool(self.start or self.end != -1 or self.task_ids or self.length)

    def problems(self) -> Iterator[str]:
        """Yield a message for each setting that does not fit the chosen sampler."""
        if self.name != "shuffle":
            if self.task_ids:
                yield f"sampler.task_ids and sampler={self.name} both decide what is drawn. Use one."
            return
        for key, value, declared in walk(self):
            is_curriculum_setting = declared.needs is not None
            if is_curriculum_setting and value != getattr(SamplerConfig, key):
                yield f"sampler.{key}={value} does nothing with sampler=shuffle. Add sampler=mixture or sampler=unlock."
