"""Take a run's fingerprint, and compare two. It decides whether a command may resume the run in a folder.

When in doubt, two runs differ. Files count by their bytes, and never by their path, so that a project can move.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import xxhash

from orarl import plugins
from orarl.errors import brief
from orarl.plugins import Inline
from orarl.redaction import hide
from orarl.runtime.digests import DIGEST_LENGTH, digest, files_digest
from orarl.trainer.run.changes import Change, ChangeKind, Part
from orarl.trainer.run.file_digests import cached_file_digests
from orarl.trainer.run.layout import RunFingerprint

if TYPE_CHECKING:
    from orarl.models.files import ModelFiles
    from orarl.trainer.dataset.training_set import TrainingSet
    from orarl.trainer.validation import ValidationSet
    from orarl.types import Example, Media

# Code that is named by its file may change while a run goes on. Code that was passed as an object may not, as a
# changed pickle does not show whether it was edited or is another function altogether.
OBJECT_PARTS = {
    Part.REWARD_CODE: Part.REWARD_OBJECT,
    Part.TOOL_CODE: Part.TOOL_OBJECT,
    Part.METHOD_CODE: Part.METHOD_OBJECT,
}
# What a checkpoint's tensors build on, and so what a branch must share with its parent.
WEIGHT_KEYS = (
    Part.MODEL_WEIGHTS,
    Part.MODEL_CONFIG,
    Part.ADAPTER_WEIGHTS,
    "model.lora_rank",
    "model.lora_alpha",
    "model.lora_targets",
    "model.freeze",
    "model.train_vision",
    "model.quantize",
)
WEIGHT_FILES = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")
TOKENIZER_FILES = (
    "tokenizer*",
    "vocab*",
    "merges.txt",
    "*.model",
    "*.tiktoken",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*",
    "*processor_config.json",
    "generation_config.json",
    "*.py",
)
UNHASHED_MODEL_CONFIG_KEYS = ("transformers_version", "_name_or_path")  # saving a model again changes these
HASHED_LABEL_FIELDS = ("level", "problem_type", "tool_calls", "teacher_calls")
ROWS_PER_CHUNK = 1024  # one call of the JSON encoder for many rows is much faster than one for each


@dataclass(frozen=True)
class RunContents:
    """All that a run is made of. `contents.contents_of` gathers it."""

    settings: Mapping[str, Any]  # those that must match when the run is resumed
    other_settings: Mapping[str, Any]  # those that may change, and those that count by what they lead to
    reading: Mapping[str, Any]  # those of the others that decide how the data files are read
    sources: Sequence[str]  # the training files, and the names of sources that are not files
    templates: Sequence[str]  # the paths of the prompt templates
    weights: Mapping[Part, Path | None]  # the folders of the model, the teacher and the adapter
    code: Mapping[Part, Sequence[str]]  # the names of the rewards, of the tools, and of the method's parts
    arguments: Mapping[Part, Any]  # what else decides how each of those behaves
    files: ModelFiles
    training: TrainingSet
    validation: ValidationSet

    @property
    def all_settings(self) -> dict[str, Any]:
        """Every setting, by dotted key."""
        return {**self.other_settings, **self.settings}


def run_fingerprint(contents: RunContents) -> RunFingerprint:
    """Return the fingerprint of a run. This reads every byte of its weights."""
    model_folder = Path(contents.files.folder)
    training = contents.training

    must_match = as_text(contents.settings)
    for part, folder in contents.weights.items():
        must_match[part] = weights_fingerprint(folder) if folder else "null"
    must_match[Part.MODEL_CONFIG] = _model_config_digest(model_folder)
    must_match[Part.TRAINING_TOKENS] = tokens_fingerprint(training.written)

    prompts_in_pool = {id(example.prompt) for example in training.examples}
    may_change: dict[str, str] = {
        Part.POOL: _subset_digest([id(example.prompt) in prompts_in_pool for example in training.written]),
        Part.ORACLES: _subset_digest([example.oracle is not None for example in training.examples]),
        Part.TRAINING_TEXT: _text_fingerprint(training.written, contents.reading["data.fields"]),
        Part.TOKENIZER: files_digest(tokenizer_files(model_folder)),
    }
    for part, names in contents.code.items():
        may_change[part] = digest([files_digest(code_files(names)), contents.arguments.get(part)])
        object_digests = [name.digest for name in names if isinstance(name, Inline)]
        if object_digests:
            must_match[OBJECT_PARTS[part]] = digest(object_digests)
    if contents.validation.examples:
        may_change[Part.VALIDATION] = _validation_digest(contents)

    return RunFingerprint(must_match=must_match, may_change=may_change, inputs=_inputs_digest(contents, may_change))


def changed_keys(saved: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Return the keys whose values differ. What was not recorded then is taken to be the same."""
    return [key for key, value in now.items() if saved.get(key, value) != value]


def differences(saved: Mapping[str, str], now: Mapping[str, str]) -> list[Change]:
    """Return a `Change` for each of the `changed_keys`. That of a setting shows both its values."""
    changes = []
    for key in changed_keys(saved, now):
        if is_setting(key):
            changes.append(Change.of(ChangeKind.SETTING_CHANGED, key, before=_shown(saved[key]), now=_shown(now[key])))
        else:
            changes.append(Change.of(ChangeKind.PART_CHANGED, key))
    return changes


def is_setting(key: str) -> bool:
    """Tell whether a key of a fingerprint is a setting's, and not a `Part`."""
    return "." in key


def _shown(text: str) -> str:
    return brief(text)[1:-1]  # without the quotes of `repr`


def as_text(settings: Mapping[str, Any]) -> dict[str, str]:
    """Write each setting as JSON, without secrets, and without the folder of a `file.py:name`."""
    texts = {}
    for key, value in settings.items():
        text = json.dumps(hide(value, key), sort_keys=True, ensure_ascii=False)
        texts[key] = re.sub(r'"[^"]*/([^"/]*\.py:)', r'"\1', text)
    return texts


def code_files(names: Iterable[str]) -> list[Path]:
    """Return the user's files that hold these parts, and the user's modules that they import."""
    files: list[Path] = []
    for name in names:
        if plugins.is_import_path(name) and not isinstance(name, Inline):
            files += plugins.source_files(name).values()
    return files


def tokenizer_files(folder: Path) -> list[Path]:
    """Return the files of a model, besides its weights and config, that decide what it is given and when it stops."""
    return _matching(folder, TOKENIZER_FILES)


def weights_fingerprint(folder: Path) -> str:
    """Hash every byte of a model's or an adapter's weights."""
    return files_digest(_matching(folder, WEIGHT_FILES))


def _matching(folder: Path, patterns: Sequence[str]) -> list[Path]:
    paths: set[Path] = set()
    for pattern in patterns:
        paths.update(folder.glob(pattern))
    return sorted(paths)


def tokens_fingerprint(examples: Iterable[Example]) -> str:
    """Hash the prompts' tokens, the labels and their order. Stored runs hold the result, so it must not change."""
    hasher = hashlib.sha256()
    encode = json.JSONEncoder(sort_keys=True, default=str).encode
    for example in examples:
        record = example.record
        oracle = example.oracle.written if example.oracle else None
        frame_times = [media.times for media in example.prompt.media]
        label = [record.answer, record.task, oracle, frame_times, *map(record.fields.get, HASHED_LABEL_FIELDS)]
        hasher.update(example.prompt.ids.tobytes() + encode(label).encode())
    return hasher.hexdigest()[:DIGEST_LENGTH]


def scoring_of_sources(examples: Iterable[Example]) -> list[tuple[Any, int | None]]:
    """Return the distinct pairs of rewards and token limit that the examples' sources set, in order."""
    sources = (example.record.source_settings for example in examples)
    return list(dict.fromkeys((source.reward, source.max_new_tokens) for source in sources))


def _model_config_digest(folder: Path) -> str:
    model_config = json.loads((folder / "config.json").read_bytes())
    return digest({key: value for key, value in model_config.items() if key not in UNHASHED_MODEL_CONFIG_KEYS})


def _subset_digest(is_member: list[bool]) -> str:
    """Hash which rows are in a subset. That of all rows does not depend on their number."""
    return "all" if all(is_member) else digest(is_member)


def _validation_digest(contents: RunContents) -> str:
    validation = contents.validation
    text = _text_fingerprint(validation.examples, contents.reading["data.fields"])
    sources = as_text({"": scoring_of_sources(validation.examples)})
    return digest([text, validation.limits, sources])


def _inputs_digest(contents: RunContents, may_change: Mapping[str, str]) -> str:
    """Hash all that the user supplies to make the training tokens. The rest is our code, and that of packages."""
    are_files = bool(contents.sources) and all(os.path.isfile(source) for source in contents.sources)
    data = files_digest(map(Path, contents.sources)) if are_files else may_change[Part.TRAINING_TEXT]
    templates = files_digest(map(Path, contents.templates))
    return digest([data, templates, may_change[Part.TOKENIZER], as_text(contents.reading)])


def _text_fingerprint(examples: Sequence[Example], shared_fields: Mapping[str, Any]) -> str:
    """Hash all that a model or a reward is told of these records, before it is tokenised.

    `shared_fields` are those that every record gets. Images, videos and databases count by their content.
    """
    hasher = xxhash.xxh3_128()
    encode = json.JSONEncoder(sort_keys=True, default=_as_json).encode
    hasher.update(encode({name: value for name, value in shared_fields.items() if name != "database"}).encode())

    media_digests = cached_file_digests(_media_paths(examples))
    databases: dict[str, None] = {}  # an ordered set
    for start in range(0, len(examples), ROWS_PER_CHUNK):
        rows = []
        for example in examples[start : start + ROWS_PER_CHUNK]:
            record = example.record
            fields = {
                str(name): value
                for name, value in record.fields.items()
                if value is not None and value != shared_fields.get(name)
            }
            database = record.fields.get("database")
            if isinstance(database, str) and os.path.isabs(database):
                databases[database] = None
                fields["database"] = os.path.basename(database)
            media = [_described(item, media_digests) for item in example.prompt.media]
            oracle = example.oracle.written if example.oracle else None
            rows.append((record.problem, record.added_text, record.answer, record.task, fields, media, oracle))
        try:
            hasher.update(encode(rows).encode())
        except TypeError:  # a mapping whose keys JSON cannot sort or hold
            hasher.update(ascii(rows).encode())
    return digest([hasher.hexdigest(), files_digest(map(Path, databases))])


def _media_paths(examples: Iterable[Example]) -> set[str]:
    paths: set[str] = set()
    for example in examples:
        for media in example.prompt.media:
            paths.update(source for source in _sources(media) if isinstance(source, str))
    return paths


def _described(media: Media, file_digests: Mapping[Any, str]) -> tuple[Any, ...]:
    """Return an image's or a video's size, frame times and content. A file stands as its digest."""
    return media.size, media.times, [file_digests.get(source, source) for source in _sources(media)]


def _sources(media: Media) -> tuple[str | bytes, ...]:
    """Return the path or the bytes of each file. A video may be a list of frames."""
    return media.source if isinstance(media.source, tuple) else (media.source,)


def _as_json(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(value) if isinstance(value, bytes) else str(value)
