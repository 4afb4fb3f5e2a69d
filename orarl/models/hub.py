"""Find a model's folder, which is the user's or a snapshot in the Hugging Face cache. Download what the cache lacks."""

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from orarl.errors import InputError

logger = logging.getLogger(__name__)

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_TENSORS = "adapter_model.safetensors"
PROTOCOL = "orarl.json"  # It says how an export is prompted and scored.
OPTIONAL_FILES = ("tokenizer.json", "chat_template.jinja", "generation_config.json")  # Not every model has these.
LICENCE_PATTERNS = ("LICEN[SC]E*", "[Ll]icen[sc]e*", "NOTICE*", "USE_POLICY*", "USAGE_POLICY*")
SMALL_FILE_PATTERNS = ("*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "*.py", *LICENCE_PATTERNS)
IGNORED_PATTERNS = ("onnx/*", "original/*", "runs/*", "coreml/*", "consolidated*")


def read_json(path: Path) -> Any:
    """Return the content of one of a model's JSON files, or an empty dict if the model has no such file."""
    return json.loads(path.read_bytes()) if path.is_file() else {}


def is_adapter(folder: Path) -> bool:
    """Say whether the folder holds an adapter and no model. Some trainers save the base's config.json beside one."""
    weights = [*folder.glob("model*.safetensors"), *folder.glob("pytorch_model*.bin")]
    return (folder / ADAPTER_CONFIG).is_file() and not weights


def locate(
    path: str,
    key: str = "model.path",
    weights: bool = True,
    tokenizer: bool = True,
    revision: str | None = None,
    allow_adapter: bool = False,
) -> str:
    """Return the folder of the model that the setting `key` names as `path`.

    `weights` and `tokenizer` say which files of a hub model are needed. Those that the cache lacks are downloaded.
    """
    if Path(path).is_dir():
        _check_local_folder(path, key, revision)
        folder = path
    elif Path(path).is_absolute() or path.startswith(".") or path.count("/") > 1:
        raise InputError(f"{key}={path}: there is no such folder. Check the path.")
    else:
        folder = str(_locate_snapshot(path, key, revision, weights=weights, tokenizer=tokenizer))

    if is_adapter(Path(folder)):
        if not allow_adapter:
            raise InputError(
                f"{key}={path} is a LoRA adapter. Name its base model; to train the adapter, as model.adapter."
            )
    elif (Path(folder) / ADAPTER_CONFIG).is_file():
        raise InputError(
            f"{key}={path} holds both a model and an adapter, which may or may not be merged into it. Move "
            f"{ADAPTER_CONFIG} and {ADAPTER_TENSORS} into another folder. To apply them, name that as model.adapter."
        )
    return folder


def locate_export(path: str, revision: str | None) -> Path:
    """Locate a model or an adapter with its orarl.json, which transformers leaves out when it fills the cache."""
    from huggingface_hub import constants

    folder = Path(locate(path, revision=revision, allow_adapter=True))
    if Path(path).is_dir() or (folder / PROTOCOL).exists() or _absence_marker(folder, PROTOCOL).exists():
        return folder
    if not constants.HF_HUB_OFFLINE:
        with suppress(Exception):  # Whatever keeps the hub from answering, the model can still be used.
            return _download(path, revision=folder.name, weights=False)
    logger.warning(
        "The hub cannot be asked whether %s has an %s, so it gets only the settings that you give.", path, PROTOCOL
    )
    return folder


def _check_local_folder(path: str, key: str, revision: str | None) -> None:
    folder = Path(path)
    if not (folder / "config.json").is_file() and not is_adapter(folder):
        hint = f" Did you mean {folder / 'model'}?" if (folder / "model").is_dir() else ""
        raise InputError(f"{key}={path} has no config.json, so it is not a transformers model.{hint}")
    if revision:
        raise InputError(f"model.revision={revision} is for a hub model, and {path} is a folder. Unset it.")


def _locate_snapshot(name: str, key: str, revision: str | None, *, weights: bool, tokenizer: bool) -> Path:
    """Return the snapshot of a hub model. The hub is asked only if the cache lacks a file."""
    from huggingface_hub import constants, errors

    setting = f"{key}={name}"
    fetch_command = f"orarl fetch {setting}"
    if revision:
        fetch_command += f" model.revision={revision}"

    cached = _find_cached_snapshot(name, revision)
    if cached is None:
        situation = f"{setting} is not a folder and is not in the cache"
    else:
        missing = _missing_files(cached, weights, tokenizer)
        if not missing:
            return cached
        situation = f"{setting} lacks {', '.join(missing[:4])} in the cache"
        revision = cached.name  # A run must not change models because the hub's copy did.

    if constants.HF_HUB_OFFLINE:
        raise InputError(
            f"{situation}, and this job is offline. On a machine with internet that shares the cache, run: "
            f"{fetch_command}"
        )
    try:
        snapshot = _download(name, revision, weights)
    except errors.GatedRepoError as error:
        raise InputError(
            f"{setting} is gated. Accept its terms on its page on the hub, then run `hf auth login` or set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{setting} has no revision {revision}. Name a branch, a tag or a commit.") from error
    except errors.RepositoryNotFoundError as error:
        raise InputError(
            f"{situation}, and the hub does not show it. Check the name. If it is private or gated, get access to it, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from error
    except Exception as error:  # The hub's client raises its errors, httpx's and the system's.
        raise InputError(
            f"{situation}, and cannot be downloaded ({str(error).strip()[:200]!r}). Check the name. Without internet, "
            f"first run this where there is: {fetch_command}"
        ) from error

    for file in _missing_files(snapshot, weights, tokenizer):
        if file not in OPTIONAL_FILES:
            raise InputError(f"{setting} has no {file}. Use a model with a config, a tokenizer and safetensors.")
    return snapshot


def _find_cached_snapshot(name: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError, OSError):
        for config_name in ("config.json", ADAPTER_CONFIG):
            config_path = try_to_load_from_cache(name, config_name, revision=revision)
            if isinstance(config_path, str):
                return Path(config_path).parent
    return None


def _download(name: str, revision: str | None, weights: bool) -> Path:
    """Download a snapshot, and note in the cache which optional files it lacks, so that they are not sought again."""
    from huggingface_hub import HfApi, snapshot_download

    # Without the hub, `snapshot_download` would return what the cache has. This call raises instead.
    HfApi().model_info(name, revision=revision)
    patterns = list(SMALL_FILE_PATTERNS)
    if weights:
        patterns.append("*.safetensors")
    snapshot = Path(
        snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns=list(IGNORED_PATTERNS))
    )

    for file in (*OPTIONAL_FILES, PROTOCOL):
        if not (snapshot / file).exists():
            marker = _absence_marker(snapshot, file)
            with suppress(OSError):
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()
    return snapshot


def _absence_marker(snapshot: Path, file: str) -> Path:
    """Return the path by which the hub's cache notes that a commit has no such file."""
    return snapshot.parents[1] / ".no_exist" / snapshot.name / file


def _missing_files(snapshot: Path, weights: bool, tokenizer: bool) -> list[str]:
    if is_adapter(snapshot) and not (snapshot / "config.json").exists():
        needed = [ADAPTER_TENSORS] if weights else []
    else:
        needed = ["config.json"]
        if tokenizer:
            needed += _tokenizer_files(snapshot)
        if weights:
            needed += _weight_files(snapshot)
    return [file for file in needed if not (snapshot / file).exists()]


def _tokenizer_files(snapshot: Path) -> list[str]:
    """List the files that the model has, or may have, for its tokenizer and for generation."""
    optional = [file for file in OPTIONAL_FILES if not _absence_marker(snapshot, file).exists()]
    config = snapshot / "tokenizer_config.json"
    config_has_template = config.exists() and b'"chat_template"' in config.read_bytes()
    if config_has_template or (snapshot / "chat_template.json").exists():
        optional = [file for file in optional if file != "chat_template.jinja"]
    return [config.name, *optional]


def _weight_files(snapshot: Path) -> list[str]:
    index = read_json(snapshot / "model.safetensors.index.json")
    if not index:
        return ["model.safetensors"]
    return list(dict.fromkeys(index["weight_map"].values()))
