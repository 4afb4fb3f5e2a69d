"""What must stay the same for a run to be resumed, and what may change if the change is recorded.

When in doubt, two runs differ. Files count by their bytes, and never by their path, so that a project can move.
"""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import xxhash

from orarl import plugins
from orarl.errors import brief
from orarl.plugins import Inline
from orarl.runtime.redaction import hide
from orarl.trainer.run.checkpoints import VALIDATION
from orarl.trainer.run.file_digests import file_digest, remembered_digests
from orarl.types import Example, Media

if TYPE_CHECKING:
    from orarl.models.files import ModelFiles
    from orarl.trainer.dataset.examples import TrainingSet
    from orarl.trainer.validation import ValidationSet

DATA, MODEL, MODEL_CONFIG = "the training rows", "the starting weights", "the starting model's config.json"
TEACHER, ADAPTER = "the teacher", "the starting adapter"
POOL, SOURCES = "the rows that are drawn from", "the training sources' own settings"
ORACLES, COLUMNS = "the rows that have an oracle", "the training rows' fields, wording or media"
TOKENIZER = "the starting model's tokenizer, chat template or generation settings"
OBJECT = "the object that holds "  # begins the key of code that was passed as an object
WHOLE = "all"  # where every row is drawn from, or has an oracle
# What a checkpoint's tensors build on, and so what a branch must share with its parent.
WEIGHTS = (
    *(MODEL, MODEL_CONFIG, ADAPTER, "model.lora_rank", "model.lora_alpha", "model.lora_targets"),
    *("model.freeze", "model.train_vision", "model.quantize"),
)
TOKENIZER_FILES = (
    *("tokenizer*", "vocab*", "merges.txt", "*.model", "*.tiktoken", "added_tokens.json", "special_tokens_map.json"),
    *("chat_template.*", "additional_chat_templates/*", "*processor_config.json", "generation_config.json", "*.py"),
)


@dataclass(frozen=True)
class RunContents:
    """All that a run is made of."""

    settings: Mapping[str, Any]  # those that may not change
    unchecked: Mapping[str, Any]  # all the others
    reading: Mapping[str, Any]  # those of the others that decide how the data files are read
    sources: Sequence[str]  # the training files, and the names of sources that are no files
    templates: Sequence[str]  # the paths of the prompt templates
    weights: Mapping[str, Path | None]  # the folders of the model, the teacher and the adapter
    code: Mapping[str, Sequence[str]]  # the names of parts, by what they are
    arguments: Mapping[str, Any]  # what else decides how each kind of part behaves
    files: ModelFiles
    training: TrainingSet
    validation: ValidationSet


class RunFingerprint(NamedTuple):
    """What a run is made of, as text that can be compared."""

    fixed: dict[str, str]  # a change makes it another run
    watched: dict[str, str]  # a run that is not finished goes on
    inputs: str  # while this stays, other tokens are the work of other code or packages, and not of other data

    def as_state(self) -> dict[str, Any]:
        """Return the entries that a checkpoint's state holds of it."""
        return {"identity": self.fixed, "watched": self.watched, "inputs": self.inputs}


def run_fingerprint(contents: RunContents) -> RunFingerprint:
    folder, training = Path(contents.files.folder), contents.training
    described = json.loads((folder / "config.json").read_bytes())
    described = {key: value for key, value in described.items() if key not in ("transformers_version", "_name_or_path")}
    fixed = as_text(contents.settings)
    fixed |= {name: weights_fingerprint(path) if path else "null" for name, path in contents.weights.items()}
    fixed |= {MODEL_CONFIG: digest(described), DATA: tokens_fingerprint(training.written)}

    drawn = {id(example.prompt) for example in training.examples}
    shared = contents.reading["data.fields"]
    watched = {
        POOL: subset_digest([id(example.prompt) in drawn for example in training.written]),
        ORACLES: subset_digest([example.oracle is not None for example in training.examples]),
        COLUMNS: _text_fingerprint(training.written, shared),
        TOKENIZER: files_digest(tokenizer_files(folder)),
    }
    for kind, names in contents.code.items():
        code = [files_digest(plugins.source_files(name).values()) for name in code_references(names)]
        watched[kind] = digest([code, contents.arguments.get(kind)])
        if objects := [name.digest for name in names if isinstance(name, Inline)]:
            fixed[OBJECT + kind] = digest(objects)
    if examples := contents.validation.examples:
        sources = dict.fromkeys(
            (e.record.source_settings.reward, e.record.source_settings.max_new_tokens) for e in examples
        )
        of_sources = as_text({"": list(sources)})
        watched[VALIDATION] = digest([_text_fingerprint(examples, shared), contents.validation.limits, of_sources])

    are_files = bool(contents.sources) and all(map(os.path.isfile, contents.sources))
    data = files_digest(map(Path, contents.sources)) if are_files else watched[COLUMNS]
    templates = files_digest(map(Path, contents.templates))
    return RunFingerprint(fixed, watched, digest([data, templates, watched[TOKENIZER], as_text(contents.reading)]))


def code_references(names: Iterable[str]) -> list[str]:
    """Keep the names that point at a file or a module."""
    return [name for name in names if plugins.is_reference(name) and not isinstance(name, Inline)]


def as_text(settings: Mapping[str, Any]) -> dict[str, str]:
    """Write each setting without secrets, and without the folders of users' code."""
    texts = {key: json.dumps(hide(value, key), sort_keys=True, ensure_ascii=False) for key, value in settings.items()}
    return {key: re.sub(r'"[^"]*/([^"/]*\.py:)', r'"\1', text) for key, text in texts.items()}


def changed_keys(saved: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """List the keys whose values differ. What was not recorded then is taken to be the same."""
    return [key for key, value in now.items() if saved.get(key, value) != value]


def differences(saved: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """Say in words what `changed_keys` finds."""
    return [
        f"{key} changed" if " " in key else f"{key} was {brief(saved[key])[1:-1]} and is now {brief(now[key])[1:-1]}"
        for key in changed_keys(saved, now)
    ]


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def subset_digest(members: list[bool]) -> str:
    return WHOLE if all(members) else digest(members)


def weights_fingerprint(folder: Path) -> str:
    """Hash every byte of a model's or an adapter's weights."""
    patterns = "*.safetensors", "pytorch_model*.bin", "adapter_model.bin"
    return files_digest(sorted(path for pattern in patterns for path in folder.glob(pattern)))


def tokenizer_files(folder: Path) -> list[Path]:
    """List the files of a model, besides its weights and config, that decide what it is given and when it stops."""
    return sorted({path for pattern in TOKENIZER_FILES for path in folder.glob(pattern)})


def files_digest(paths: Iterable[Path]) -> str:
    """Hash the whole content of these files, in this order, whatever their names."""
    with ThreadPoolExecutor() as threads:
        return digest(list(threads.map(file_digest, filter(Path.is_file, paths))))


def tokens_fingerprint(examples: Iterable[Example]) -> str:
    """Hash the prompts' tokens, the labels and their order. Stored runs hold the result, so it must not change."""
    hasher, encode = hashlib.sha256(), json.JSONEncoder(sort_keys=True, default=str).encode
    for example in examples:
        record, times = example.record, [media.times for media in example.prompt.media]
        label = [record.answer, record.task, example.oracle and example.oracle.written, times]
        label += map(record.fields.get, ("level", "problem_type", "tool_calls", "teacher_calls"))
        hasher.update(example.prompt.ids.tobytes() + encode(label).encode())
    return hasher.hexdigest()[:16]


def _text_fingerprint(examples: Sequence[Example], shared: Mapping[str, Any]) -> str:
    """Hash all that a model or a reward is told of these records, before it is tokenised.

    `shared` are the fields that every record gets. Images, videos and databases count by their content.
    """
    hasher, encode = xxhash.xxh3_128(), json.JSONEncoder(sort_keys=True, default=_as_json).encode
    hasher.update(encode({name: value for name, value in shared.items() if name != "database"}).encode())
    databases: dict[str, None] = {}
    sources = (source for example in examples for item in example.prompt.media for source in _sources(item))
    contents: Mapping[Any, str] = remembered_digests({source for source in sources if isinstance(source, str)})
    remaining = iter(examples)
    while chunk := list(islice(remaining, 1024)):
        rows = []
        for example in chunk:
            record = example.record
            fields = {str(name): v for name, v in record.fields.items() if v is not None and v != shared.get(name)}
            if isinstance(database := record.fields.get("database"), str) and os.path.isabs(database):
                databases[database] = None
                fields["database"] = os.path.basename(database)
            media = [
                (item.size, item.times, [contents.get(source, source) for source in _sources(item)])
                for item in example.prompt.media
            ]
            oracle = example.oracle and example.oracle.written
            rows.append((record.problem, record.added, record.answer, record.task, fields, media, oracle))
        try:
            hasher.update(encode(rows).encode())
        except TypeError:  # a mapping whose keys JSON cannot sort or hold
            hasher.update(ascii(rows).encode())
    return digest([hasher.hexdigest(), files_digest(map(Path, databases))])


def _as_json(value: Any) -> str:
    return xxhash.xxh3_128_hexdigest(value) if isinstance(value, bytes) else str(value)


def _sources(media: Media) -> tuple[str | bytes, ...]:
    return media.source if isinstance(media.source, tuple) else (media.source,)
