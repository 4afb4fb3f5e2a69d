"""What must stay the same for a run to be resumed, and what may change if the change is recorded."""

import ast
import hashlib
import inspect
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

from orarl import components
from orarl.components import Inline
from orarl.errors import brief
from orarl.models.files import ModelFiles
from orarl.redaction import hide, redact
from orarl.trainer.checkpoints import VALIDATION
from orarl.trainer.dataset import TrainingSet, fingerprint
from orarl.trainer.validation import ValidationSet

DATA, MODEL, MODEL_CONFIG = "the training rows", "the starting weights", "the starting model's config.json"
POOL, SOURCES = "the rows that are drawn from", "the training sources' own settings"
WHOLE = "all"  # the pool, where every training row is in it
# What a checkpoint's tensors build on, and so what a branch must share with its parent.
WEIGHTS = (
    *(MODEL, MODEL_CONFIG, "the starting adapter", "model.lora_rank", "model.lora_alpha", "model.lora_targets"),
    *("model.freeze", "model.train_vision", "model.quantize"),
)


class Identity(NamedTuple):
    """What a run is made of, as text that can be compared."""

    fixed: dict[str, str]  # a change makes it another run
    watched: dict[str, str]  # a run that is not finished goes on


def run_identity(
    settings: Mapping[str, Any],
    code: Mapping[str, Sequence[str]],
    files: ModelFiles,
    training: TrainingSet,
    validation: ValidationSet,
) -> Identity:
    """`settings` are those that may not change, and `code` the parts whose source is watched, by what they are.

    Model and data count by content, and users' code by file name, so that a project can move.
    """
    folder = Path(files.folder)
    described = json.loads((folder / "config.json").read_bytes())
    described = {key: value for key, value in described.items() if key not in ("transformers_version", "_name_or_path")}
    fixed = as_text(settings)
    fixed |= {MODEL: weights_fingerprint(folder), MODEL_CONFIG: digest(described), DATA: fingerprint(training.written)}
    drawn = {id(example.prompt) for example in training.examples}
    pool = [id(example.prompt) in drawn for example in training.written]
    watched = {POOL: WHOLE if all(pool) else digest(pool)}
    watched |= {name: _code(references) for name, references in code.items()}
    if validation.examples:
        sizes = [media.size for example in validation.examples for media in example.prompt.media]
        owns = dict.fromkeys((e.record.own.reward, e.record.own.max_new_tokens) for e in validation.examples)
        of_sources = [as_text({"": list(own)}) for own in owns if any(own)]
        watched[VALIDATION] = digest([fingerprint(validation.examples), validation.limits, sizes, *of_sources])
    return Identity(fixed, watched)


def as_text(settings: Mapping[str, Any]) -> dict[str, str]:
    """Without secrets, and without the folders of users' code."""
    texts = {key: json.dumps(hide(value), sort_keys=True, ensure_ascii=False) for key, value in settings.items()}
    return {key: re.sub(r'"[^"]*/([^"/]*\.py:)', r'"\1', text) for key, text in texts.items()}


def changed_keys(saved: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """What was not recorded then is taken to be the same."""
    return [key for key, value in now.items() if saved.get(key, value) != value]


def differences(saved: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """The same, in words."""
    return [
        f"{key} changed" if " " in key else f"{key} was {brief(saved[key])[1:-1]} and is now {brief(now[key])[1:-1]}"
        for key in changed_keys(saved, now)
    ]


def weights_fingerprint(folder: Path) -> str:
    """From a few stretches of each weight file; reading them whole would double the time to start."""
    sampled = hashlib.sha256()
    for path in sorted((*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin"))):
        with path.open("rb") as file:
            for part in range(64):
                file.seek(path.stat().st_size * part // 64)
                sampled.update(file.read(4096))
    return sampled.hexdigest()[:16]


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def code_files(references: Sequence[str]) -> dict[Path, ast.AST]:
    """The files that hold these parts, and their neighbours that they import."""
    named = [name for name in references if components.is_reference(name) and not isinstance(name, Inline)]
    modules = (components.load_module(reference, "") for reference in named)
    waiting = [Path(file) for module in modules if str(file := getattr(module, "__file__", "")).endswith(".py")]
    trees: dict[Path, ast.AST] = {}
    while waiting:
        if (path := waiting.pop()) not in trees:
            trees[path] = ast.parse(path.read_bytes())
            waiting += _neighbours(path, trees[path])
    return trees


def _code(references: Sequence[str]) -> str:
    """Comments and keys do not count."""
    objects = [_behaviour(reference.part) for reference in references if isinstance(reference, Inline)]
    sources = [redact(ast.unparse(tree), guess=True) for tree in code_files(references).values()]
    return digest(sorted(sources) + [redact(text, guess=True) for text in objects])


def _behaviour(part: Any, depth: int = 3) -> str:
    """What stands for the source of a lambda, a closure or a notebook's class, which have no file of their own."""
    if isinstance(part, CodeType):
        return str([part.co_code, part.co_names, *map(_behaviour, part.co_consts)])
    if isinstance(part, str | int | float | None):
        return repr(part)
    if not depth:
        return ""
    if inspect.isfunction(part):
        inside = [part.__code__, *(part.__defaults__ or ()), *components.values_used_by(part).values()]
    elif isinstance(part, partial):
        inside = [part.func, *part.args, *part.keywords.values()]
    elif inspect.ismethod(part):
        inside = [part.__func__]
    elif callable(part):
        members = vars(part if inspect.isclass(part) else type(part))
        inside = [member for name, member in members.items() if name == "__call__" or not name.startswith("__")]
    else:
        return ""  # data, which a run may well change
    return str([_behaviour(item, depth - 1) for item in inside])


def _neighbours(path: Path, tree: ast.AST) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = getattr(node, "module", None) or ""
            for name in (package, *(f"{package}.{alias.name}" for alias in node.names)):
                file = path.parent / f"{name.strip('.').replace('.', '/')}.py"
                if name.partition(".")[0] not in ("orarl", *sys.stdlib_module_names) and file.is_file():
                    yield file
