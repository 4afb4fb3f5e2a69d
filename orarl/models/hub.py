"""Find a model's folder: the user's own, or the hub's in the cache."""

import json
import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from orarl.errors import InputError

logger = logging.getLogger(__name__)
ADAPTER_CONFIG, ADAPTER_TENSORS = "adapter_config.json", "adapter_model.safetensors"
PROTOCOL = "orarl.json"  # says how an export is prompted and scored
LICENCES = ["LICEN[SC]E*", "[Ll]icen[sc]e*", "NOTICE*", "USE_POLICY*", "USAGE_POLICY*"]
SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "*.py", *LICENCES]
OTHER_FORMATS = ["onnx/*", "original/*", "runs/*", "coreml/*", "consolidated*"]
OPTIONAL = "tokenizer.json", "chat_template.jinja", "generation_config.json"  # not every model has these


def is_adapter(folder: Path) -> bool:
    """Whether the folder holds an adapter, and no model. Some trainers save the base's config.json beside one."""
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
    """Return the folder that holds the model. What the cache lacks of a hub model is downloaded."""
    folder = _folder_of(path, key, weights, tokenizer, revision)
    if is_adapter(Path(folder)) and not allow_adapter:
        raise InputError(
            f"{key}={path} is a LoRA adapter. Name its base model; to train the adapter, as model.adapter."
        )
    if (Path(folder) / ADAPTER_CONFIG).is_file() and not is_adapter(Path(folder)):
        raise InputError(
            f"{key}={path} holds both a model and an adapter, which may or may not be merged into it. Move "
            f"{ADAPTER_CONFIG} and {ADAPTER_TENSORS} into another folder. To apply them, name that as model.adapter."
        )
    return folder


def locate_export(path: str, revision: str | None) -> Path:
    """Locate a model or an adapter with its `PROTOCOL`, which transformers leaves out when it fills the cache."""
    from huggingface_hub import constants

    folder = Path(locate(path, revision=revision, allow_adapter=True))
    if Path(path).is_dir() or (folder / PROTOCOL).exists() or _absence(folder, PROTOCOL).exists():
        return folder
    if not constants.HF_HUB_OFFLINE:
        with suppress(InputError):
            return _download(path, "model.path", folder.name, False, "", "")
    logger.warning(
        "The hub cannot be asked whether %s has an %s, so it gets only the settings that you give.", path, PROTOCOL
    )
    return folder


def _folder_of(path: str, key: str, weights: bool, tokenizer: bool, revision: str | None) -> str:
    if Path(path).is_dir():
        if not (Path(path) / "config.json").is_file() and not is_adapter(Path(path)):
            inside = f" Did you mean {Path(path) / 'model'}?" if (Path(path) / "model").is_dir() else ""
            raise InputError(f"{key}={path} has no config.json, so it is not a transformers model.{inside}")
        if revision:
            raise InputError(f"model.revision={revision} is for a hub model, and {path} is a folder. Unset it.")
        return path
    if Path(path).is_absolute() or path.startswith(".") or path.count("/") > 1:
        raise InputError(f"{key}={path}: there is no such folder. Check the path.")

    from huggingface_hub import constants

    cached = _cached(path, revision)
    missing = _missing(cached, weights, tokenizer) if cached else None
    if missing == []:
        return str(cached)
    state = f"lacks {', '.join(missing[:4])} in the cache" if missing else "is not a folder and is not in the cache"
    fetch = f"python -m orarl.fetch {key}={path}" + f" model.revision={revision}" * bool(revision)
    if constants.HF_HUB_OFFLINE:
        raise InputError(
            f"{key}={path} {state}, and this job is offline. On a machine with internet that shares the cache, run: "
            f"{fetch}"
        )
    # The commit that the cache has: a run must not change models because the hub's copy did.
    folder = _download(path, key, cached.name if cached else revision, weights, f"{key}={path} {state}", fetch)
    if needed := [name for name in _missing(folder, weights, tokenizer) if name not in OPTIONAL]:
        raise InputError(f"{key}={path} has no {needed[0]}. Use a model with a config, a tokenizer and safetensors.")
    return str(folder)


def _cached(path: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    with suppress(ValueError, OSError):
        for name in ("config.json", ADAPTER_CONFIG):
            if isinstance(config := try_to_load_from_cache(path, name, revision=revision), str):
                return Path(config).parent
    return None


def _download(path: str, key: str, revision: str | None, weights: bool, state: str, fetch: str) -> Path:
    from huggingface_hub import HfApi, errors, snapshot_download

    patterns: dict[str, Any] = {
        "allow_patterns": SMALL_FILES + ["*.safetensors"] * weights,
        "ignore_patterns": OTHER_FORMATS,
    }
    try:
        HfApi().model_info(path, revision=revision)  # without the hub, the next call would return what the cache has
        folder = Path(snapshot_download(path, revision=revision, **patterns))
    except errors.GatedRepoError as error:
        raise InputError(
            f"{key}={path} is gated. Accept its terms on its page on the hub, then run `hf auth login` or set HF_TOKEN."
        ) from error
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{key}={path} has no revision {revision}. Name a branch, a tag or a commit.") from error
    except errors.RepositoryNotFoundError as error:
        raise InputError(
            f"{state}, and the hub does not show it. Check the name. If it is private or gated, get access to it, "
            "then run `hf auth login` or set HF_TOKEN."
        ) from error
    except Exception as error:  # the hub's client raises its own, httpx's and the system's
        raise InputError(
            f"{state}, and cannot be downloaded ({str(error).strip()[:200]!r}). Check the name. Without internet, "
            f"first run this where there is: {fetch}"
        ) from error
    for name in (*OPTIONAL, PROTOCOL):
        if not (folder / name).exists():
            with suppress(OSError):
                _absence(folder, name).parent.mkdir(parents=True, exist_ok=True)
                _absence(folder, name).touch()
    return folder


def _absence(snapshot: Path, name: str) -> Path:
    """The file by which the hub's cache notes that a commit has no such file."""
    return snapshot.parents[1] / ".no_exist" / snapshot.name / name


def _missing(snapshot: Path, weights: bool, tokenizer: bool) -> list[str]:
    if is_adapter(snapshot) and not (snapshot / "config.json").exists():
        return [ADAPTER_TENSORS] if weights and not (snapshot / ADAPTER_TENSORS).exists() else []
    needed, index = ["config.json"], snapshot / "model.safetensors.index.json"
    if tokenizer:
        needed += ["tokenizer_config.json", *(name for name in OPTIONAL if not _absence(snapshot, name).exists())]
        described = snapshot / "tokenizer_config.json"
        if (snapshot / "chat_template.json").exists() or (
            described.exists() and b'"chat_template"' in described.read_bytes()
        ):
            needed = [name for name in needed if name != "chat_template.jinja"]
    if weights:
        needed += json.loads(index.read_bytes())["weight_map"].values() if index.exists() else ["model.safetensors"]
    return [name for name in dict.fromkeys(needed) if not (snapshot / name).exists()]
