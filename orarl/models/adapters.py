"""A folder that holds a LoRA adapter, as `model.path`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orarl.errors import InputError

CONFIG, TENSORS = "adapter_config.json", "adapter_model.safetensors"
_UNUSUAL = (
    "use_dora",
    "modules_to_save",
    "rank_pattern",
    "alpha_pattern",
    "target_parameters",
    "trainable_token_indices",
)


def adapter_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Where `model.path` is an adapter, its base takes that place. An adapter brings its own rank and alpha."""
    path = Path(settings["model.path"])
    as_path = (path / CONFIG).is_file() and not (path / "config.json").is_file()
    if not (folder := str(path) if as_path else settings["model.adapter"]):
        return {}
    key = f"model.{'path' if as_path else 'adapter'}={folder}"
    try:
        saved = json.loads((Path(folder) / CONFIG).read_bytes())
        rank, alpha, base = int(saved["r"]), float(saved["lora_alpha"]), saved.get("base_model_name_or_path")
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{key} is not a folder with a LoRA adapter ({error!r}). Check the path.") from error
    if unusual := [name for name in _UNUSUAL if saved.get(name)] or [TENSORS] * (
        not (Path(folder) / TENSORS).is_file()
    ):
        raise InputError(
            f"{key} is not a plain LoRA adapter; see {unusual[0]}. Merge it with peft, and name the result."
        )
    own: dict[str, Any] = {
        "model.lora_rank": rank,
        "model.lora_alpha": alpha * (rank**0.5 if saved.get("use_rslora") else 1),
    }
    for name in (*own, "model.lora_targets"):
        if settings[name] and settings[name] != own.get(name):
            raise InputError(f"{name}={settings[name]} does not fit {key}, which has its own. Unset it.")
    if as_path:
        if not base or (Path(base).is_absolute() and not Path(base).is_dir()):
            raise InputError(
                f"{key} is an adapter of {base}, which is not there. Set model.path=BASE model.adapter={path}."
            )
        own |= {"model.path": base, "model.revision": settings["model.revision"] or saved.get("revision")}
    return own | {"model.adapter": str(Path(folder).absolute())}
