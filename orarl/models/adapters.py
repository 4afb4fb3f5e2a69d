"""A folder that holds a LoRA adapter, as `model.path` or `model.adapter`."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orarl.errors import InputError, brief
from orarl.models.hub import ADAPTER_CONFIG, ADAPTER_TENSORS, is_adapter, locate

CONFIG, TENSORS = ADAPTER_CONFIG, ADAPTER_TENSORS
# With any value of these, a layer computes Wx + scale * BAx. The saved tensors say which layers are adapted.
ANY_VALUE = {
    *("r", "lora_alpha", "use_rslora", "lora_dropout", "fan_in_fan_out", "inference_mode", "ensure_weight_tying"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("base_model_name_or_path", "revision", "task_type", "auto_mapping", "peft_version", "runtime_config"),
    *("eva_config", "megatron_core", "qalora_group_size"),
}
# The other initialisations, such as PiSSA's, change the base model's weights.
SOME_VALUES = {"peft_type": ("LORA",), "bias": ("none",), "init_lora_weights": (True, "gaussian", "eva", "orthogonal")}


def adapter_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Where `model.path` is an adapter, its base takes that place. An adapter brings its rank and alpha."""
    as_path = is_adapter(Path(settings["model.path"]))
    name = "model.path" if as_path else "model.adapter"
    if not settings[name]:
        return {}
    key = f"{name}={settings[name]}"
    folder = Path(settings[name]).expanduser()
    if not folder.is_dir():
        folder = Path(locate(settings[name], name, allow_adapter=True))
    saved = _plain_lora_config(folder, key)
    rank = saved["r"]
    found: dict[str, Any] = {
        "model.lora_rank": rank,
        "model.lora_alpha": float(saved["lora_alpha"]) * (rank**0.5 if saved.get("use_rslora") else 1),
    }
    for name in (*found, "model.lora_targets"):
        if settings[name] and settings[name] != found.get(name):
            raise InputError(f"{name}={settings[name]} does not fit {key}, which has its own. Unset it.")
    if as_path:
        base = saved.get("base_model_name_or_path")
        if not base or (Path(base).is_absolute() and not Path(base).is_dir()):
            raise InputError(
                f"{key} is an adapter of {base or 'a local model'}, which is not there. Set model.path=BASE "
                f"model.adapter={folder}."
            )
        found |= {"model.path": base, "model.revision": settings["model.revision"] or saved.get("revision")}
    return found | {"model.adapter": str(folder.absolute())}


def _plain_lora_config(folder: Path, key: str) -> dict[str, Any]:
    """Read peft's config, and refuse every setting that is switched on and is not known to be plain LoRA."""
    try:
        saved = json.loads((folder / CONFIG).read_bytes())
        saved |= {"r": int(saved["r"]), "lora_alpha": float(saved["lora_alpha"])}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{key} is not a folder with a LoRA adapter ({error!r}). Check the path.") from error
    unknown = [
        f"{name}={brief(value)}"
        for name, value in saved.items()
        if value and name not in ANY_VALUE and value not in SOME_VALUES.get(name, ())
    ]
    if not (folder / TENSORS).is_file():
        unknown.append(f"the missing {TENSORS}")
    if unknown:
        raise InputError(
            f"{key} is not a plain LoRA adapter; see {unknown[0]}. Merge it with peft, and name the result."
        )
    return saved


def has_chat_template(adapter: str | None) -> bool:
    """Whether the adapter was saved with a chat template, which then takes the place of its base model's."""
    return adapter is not None and _chat_template(Path(adapter)) is not None


def has_tokenizer(adapter: str | None) -> bool:
    """Whether that template comes with a tokenizer that needs no code. Its end token may differ from the base's."""
    if adapter is None or not has_chat_template(adapter):
        return False
    config = _read(Path(adapter) / "tokenizer_config.json")
    return bool(config) and "auto_map" not in config and (Path(adapter) / "tokenizer.json").is_file()


def with_adapters_template(tokenizer: Any, adapter: str | None, model_config: Any) -> Any:
    """Return the base model's tokenizer, or the one that the adapter was trained with."""
    from transformers import AutoTokenizer

    if adapter is None or not has_chat_template(adapter):
        return tokenizer
    tokenizer_has_template = False
    if has_tokenizer(adapter):
        tokenizer = AutoTokenizer.from_pretrained(adapter, config=model_config, trust_remote_code=False)
        tokenizer_has_template = bool(tokenizer.chat_template)
    if not tokenizer_has_template:
        tokenizer.chat_template = _chat_template(Path(adapter))
    return tokenizer


def _chat_template(folder: Path) -> str | dict[str, str] | None:
    if (folder / "chat_template.jinja").is_file():
        return (folder / "chat_template.jinja").read_text(encoding="utf-8")
    for name in ("chat_template.json", "tokenizer_config.json"):
        if template := _read(folder / name).get("chat_template"):
            return template if isinstance(template, str) else {part["name"]: part["template"] for part in template}
    return None


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_bytes()) if path.is_file() else {}
