"""`orarl.json`, in which an exported model says how it was prompted and scored in validation."""

import hashlib
import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

from orarl import atomic
from orarl.config.kept import get, put
from orarl.config.schema import Config
from orarl.data.media_plan import cache_folder
from orarl.errors import InputError
from orarl.redaction import hide
from orarl.tasks import CUSTOM, TASKS
from orarl.tools.functions import tools_by_name

SETTINGS, TEMPLATE, FORMAT = "orarl.json", "orarl_prompt.jinja", 2
PLAIN_KEYS = (
    *("data.task", "rollout.stop", "rollout.temperature", "rollout.top_p"),
    *("tools.max_turns", "tools.max_turn_tokens", "tools.max_output_tokens"),
)
# Settings that name code, each with those that go with it.
CODE_KEYS = {"tools.functions": (), "reward.function": ("reward.weights", "reward.kwargs", "reward.verdict")}


def write(folder: Path, config: Config, step: int, limits: Mapping[str, int], media: bool) -> None:
    keys = (*PLAIN_KEYS, *CODE_KEYS, *CODE_KEYS["reward.function"])
    saved = {
        "format": FORMAT,
        "step": step,
        "max_new_tokens": max(limits.values()),
        "max_new_tokens_by_task": dict(limits),
        "chat_template_kwargs": hide(config.data.template_kwargs),
        "media": asdict(config.media_limits(validation=True)) if media else None,
        "tools": [tool.schema for tool in tools_by_name(tuple(config.tools.functions)).values()],
        "merged_adapter": config.model.lora_rank > 0,
        "settings": {key: hide(get(config, key)) for key in keys},
    }
    atomic.write_text(folder / SETTINGS, atomic.to_json(saved, indent=1))
    if config.data.format_prompt is not None:
        shutil.copyfile(config.data.format_prompt, folder / TEMPLATE)
    with suppress(OSError):  # then an evaluation asks for the code's names, as it does of anyone else's export
        atomic.write_text(_receipt(read(folder)), "")


def read(folder: Path) -> dict[str, Any]:
    """In today's format. Empty if the folder is no export."""
    if not (folder / SETTINGS).is_file():
        return {}
    saved = json.loads((folder / SETTINGS).read_bytes())
    if saved["format"] > FORMAT:
        raise InputError(f"{folder / SETTINGS} has format {saved['format']}, from a later orarl. Upgrade to open it.")
    format_1 = {"max_new_tokens_by_task": dict.fromkeys((*TASKS, CUSTOM), saved["max_new_tokens"]), "tools": []}
    return format_1 | {"merged_adapter": False, "settings": {}} | saved


def adopt_prompting(config: Config, saved: Mapping[str, Any]) -> None:
    """Give `config` the export's settings, except where the user has set their own."""
    settings = {key: value for key, value in saved["settings"].items() if key in PLAIN_KEYS}
    settings |= {
        f"media.{name}": value for name, value in (saved["media"] or {}).items() if hasattr(config.media, name)
    }
    if (template := Path(config.model.path) / TEMPLATE).is_file():
        settings["data.format_prompt"] = str(template)
    if saved["merged_adapter"]:
        settings["model.dtype"] = "float32"
    for key in settings.keys() - config.given:
        put(config, key, settings[key])
    config.data.chat_template_kwargs = saved["chat_template_kwargs"] | config.data.chat_template_kwargs


def adopt_code(config: Config, saved: Mapping[str, Any]) -> None:
    """The tools and the reward too. A model from elsewhere must not choose what code runs here."""
    for key, companions in CODE_KEYS.items():
        names = saved["settings"].get(key, get(config, key))
        if key in config.given and names != get(config, key):
            continue
        if names != get(config, key) and not (config.model.trust_remote_code or _receipt(saved).exists()):
            raise InputError(
                f"model.path={config.model.path} was validated with {key}={names}, and was not exported here, so that "
                f"code is not run unasked. Set {key} yourself, or model.trust_remote_code=true."
            )
        put(config, key, names)
        if config.model.trust_remote_code or _receipt(saved).exists():
            for other in (other for other in companions if other in saved["settings"]):
                own, theirs = get(config, other), saved["settings"][other]
                put(config, other, theirs | own if isinstance(own, dict) else own if other in config.given else theirs)


def _receipt(saved: Mapping[str, Any]) -> Path:
    """A file that says that this user has run the code that these settings name."""
    return (
        cache_folder() / "exports" / hashlib.sha256(json.dumps(saved["settings"], sort_keys=True).encode()).hexdigest()
    )
