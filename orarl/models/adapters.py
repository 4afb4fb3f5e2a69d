"""Read a folder that holds a LoRA adapter, which `model.path` or `model.adapter` names."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from orarl.errors import InputError, brief
from orarl.models.hub import ADAPTER_CONFIG, ADAPTER_TENSORS, is_adapter, locate, read_json

# With any value of these keys of peft's config, a layer computes Wx + scale * BAx.
# The saved tensors say which layers are adapted.
HARMLESS_KEYS = {
    "auto_mapping",
    "base_model_name_or_path",
    "ensure_weight_tying",
    "eva_config",
    "exclude_modules",
    "fan_in_fan_out",
    "inference_mode",
    "layers_pattern",
    "layers_to_transform",
    "lora_alpha",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "r",
    "revision",
    "runtime_config",
    "target_modules",
    "task_type",
    "use_rslora",
}
HARMLESS_VALUES = {
    "peft_type": ("LORA",),
    "bias": ("none",),
    # The other initialisations, such as PiSSA's, change the base model's weights.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}


def adapter_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Return the settings, by dotted key, that follow from the adapter which `settings` name, if they name one.

    An adapter brings its rank and alpha. If it is given as `model.path`, its base model takes that place.
    """
    path_is_adapter = is_adapter(Path(settings["model.path"]))
    key = "model.path" if path_is_adapter else "model.adapter"
    if not settings[key]:
        return {}
    setting = f"{key}={settings[key]}"
    folder = Path(settings[key]).expanduser()
    if not folder.is_dir():
        folder = Path(locate(settings[key], key, allow_adapter=True))

    peft_config = _read_plain_lora_config(folder, setting)
    rank = peft_config["r"]
    alpha = peft_config["lora_alpha"]
    if peft_config.get("use_rslora"):  # It scales by alpha / sqrt(rank), and we scale by alpha / rank.
        alpha *= rank**0.5
    implied: dict[str, Any] = {"model.lora_rank": rank, "model.lora_alpha": alpha}
    for name in ("model.lora_rank", "model.lora_alpha", "model.lora_targets"):
        if settings[name] and settings[name] != implied.get(name):
            raise InputError(f"{name}={settings[name]} does not fit {setting}, which has its own. Unset it.")

    if path_is_adapter:
        base = peft_config.get("base_model_name_or_path")
        if not base or (Path(base).is_absolute() and not Path(base).is_dir()):
            raise InputError(
                f"{setting} is an adapter of {base or 'a local model'}, which is not there. Set model.path=BASE "
                f"model.adapter={folder}."
            )
        implied["model.path"] = base
        implied["model.revision"] = settings["model.revision"] or peft_config.get("revision")
    implied["model.adapter"] = str(folder.absolute())
    return implied


def has_chat_template(adapter: str | None) -> bool:
    """Say whether the adapter was saved with a chat template, which then takes the place of its base model's."""
    return adapter is not None and _read_chat_template(Path(adapter)) is not None


def has_tokenizer(adapter: str | None) -> bool:
    """Say whether that template comes with a tokenizer that needs no code. Its EOS token may differ from the base's."""
    if adapter is None or not has_chat_template(adapter):
        return False
    config = read_json(Path(adapter) / "tokenizer_config.json")
    return bool(config) and "auto_map" not in config and (Path(adapter) / "tokenizer.json").is_file()


def adapter_tokenizer(base_tokenizer: Any, adapter: str | None, model_config: Any) -> Any:
    """Return the tokenizer and chat template that the adapter was trained with. These may be the base model's."""
    from transformers import AutoTokenizer

    if adapter is None or not has_chat_template(adapter):
        return base_tokenizer
    tokenizer = base_tokenizer
    if has_tokenizer(adapter):
        tokenizer = AutoTokenizer.from_pretrained(adapter, config=model_config, trust_remote_code=False)
        if tokenizer.chat_template:
            return tokenizer
    tokenizer.chat_template = _read_chat_template(Path(adapter))
    return tokenizer


def _read_plain_lora_config(folder: Path, setting: str) -> dict[str, Any]:
    """Read peft's config, and refuse every option that is switched on and is not known to be plain LoRA."""
    try:
        config = json.loads((folder / ADAPTER_CONFIG).read_bytes())
        config["r"] = int(config["r"])
        config["lora_alpha"] = float(config["lora_alpha"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{setting} is not a folder with a LoRA adapter ({error!r}). Check the path.") from error

    obstacles = []
    for name, value in config.items():
        if value and name not in HARMLESS_KEYS and value not in HARMLESS_VALUES.get(name, ()):
            obstacles.append(f"{name}={brief(value)}")
    if not (folder / ADAPTER_TENSORS).is_file():
        obstacles.append(f"the missing {ADAPTER_TENSORS}")
    if obstacles:
        raise InputError(
            f"{setting} is not a plain LoRA adapter; see {obstacles[0]}. Merge it with peft, and name the result."
        )
    return config


def _read_chat_template(folder: Path) -> str | dict[str, str] | None:
    """Return the folder's chat template, or its several templates by name, or None."""
    jinja_file = folder / "chat_template.jinja"
    if jinja_file.is_file():
        return jinja_file.read_text(encoding="utf-8")
    for name in ("chat_template.json", "tokenizer_config.json"):
        template = read_json(folder / name).get("chat_template")
        if not template:
            continue
        if isinstance(template, str):
            return template
        return {entry["name"]: entry["template"] for entry in template}
    return None
