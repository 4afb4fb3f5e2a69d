"""What must stay the same for a run to be resumed, and what may change if the change is recorded."""

import ast
import hashlib
import json
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from orarl import plugins
from orarl.config.options import walk
from orarl.config.schema import Config
from orarl.data.model_files import ModelFiles
from orarl.errors import brief
from orarl.redaction import hide, redact
from orarl.trainer.checkpoints import REWARD, VALIDATION
from orarl.trainer.dataset import TrainingSet, fingerprint
from orarl.trainer.validation import ValidationSet

DATA, MODEL, MODEL_CONFIG = "the training rows", "the starting weights", "the starting model's config.json"
POOL = "the rows that are drawn from"
BY_CONTENT = "model.path", "data.format_prompt", "data.encoding"


class Identity(NamedTuple):
    fixed: dict[str, str]  # a change makes it another run
    watched: dict[str, str]  # a run that is not finished goes on


def run_identity(config: Config, files: ModelFiles, training: TrainingSet, validation: ValidationSet) -> Identity:
    """Model and data count by content, and users' code by file name, so that a project can move."""
    folder, algorithm = Path(files.folder), config.algorithm
    described = json.loads((folder / "config.json").read_bytes())
    described = {key: value for key, value in described.items() if key not in ("transformers_version", "_name_or_path")}
    fixed = fixed_settings({key: value for key, value, _ in walk(config)})
    fixed |= {MODEL: weights_fingerprint(folder), MODEL_CONFIG: _digest(described), DATA: fingerprint(training.written)}
    drawn = {id(example.prompt) for example in training.examples}
    watched = {
        POOL: _digest([id(example.prompt) in drawn for example in training.written]),
        REWARD: _code(config.reward.function),
        "the tools' code": _code(config.tools.functions),
        "the method's code": _code([*algorithm.collect, *algorithm.stages, algorithm.estimator, algorithm.loss]),
    }
    if validation.examples:
        sizes = [media.size for example in validation.examples for media in example.prompt.media]
        watched[VALIDATION] = _digest([fingerprint(validation.examples), validation.limits, sizes])
    return Identity(fixed, watched)


def fixed_settings(settings: Mapping[str, Any]) -> dict[str, str]:
    """Those that a resume may not change, as text without secrets."""
    keys = (key for key, _, limits in walk(Config()) if not limits["free"] and key not in BY_CONTENT)
    texts = {
        key: json.dumps(hide(settings[key]), sort_keys=True, ensure_ascii=False) for key in keys if key in settings
    }
    return {key: re.sub(r'"[^"]*/([^"/]*\.py:)', r'"\1', text) for key, text in texts.items()}


def differences(saved: Mapping[str, str], now: Mapping[str, str]) -> list[str]:
    """In words. What was not recorded then is taken to be the same."""
    return [
        f"{key} changed" if " " in key else f"{key} was {brief(saved[key])[1:-1]} and is now {brief(value)[1:-1]}"
        for key, value in now.items()
        if saved.get(key, value) != value
    ]


def weights_fingerprint(folder: Path) -> str:
    """From a few stretches of each weight file; reading them whole would double the time to start."""
    digest = hashlib.sha256()
    for path in sorted((*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin"))):
        with path.open("rb") as file:
            for part in range(64):
                file.seek(path.stat().st_size * part // 64)
                digest.update(file.read(4096))
    return digest.hexdigest()[:16]


def _digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]


def _code(references: Iterable[str]) -> str:
    """Of the files that hold these parts, and of their neighbours that they import. Comments and keys do not count."""
    modules = (plugins.load_module(reference, "") for reference in references if plugins.is_reference(reference))
    waiting = [Path(file) for module in modules if str(file := getattr(module, "__file__", "")).endswith(".py")]
    sources: dict[Path, str] = {}
    while waiting:
        if (path := waiting.pop()) not in sources:
            tree = ast.parse(path.read_bytes())
            sources[path] = redact(ast.unparse(tree), guess=True)
            waiting += _neighbours(path, tree)
    return _digest(sorted(sources.values()))


def _neighbours(path: Path, tree: ast.AST) -> Iterator[Path]:
    for node in ast.walk(tree):
        if isinstance(node, ast.Import | ast.ImportFrom):
            package = getattr(node, "module", None) or ""
            for name in (package, *(f"{package}.{alias.name}" for alias in node.names)):
                file = path.parent / f"{name.strip('.').replace('.', '/')}.py"
                if name.partition(".")[0] not in ("orarl", *sys.stdlib_module_names) and file.is_file():
                    yield file
