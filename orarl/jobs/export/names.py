"""Make an export fit to send: it names files and code, and neither their folders nor any server."""

import json
import re
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from orarl.models.copying import CONFIGS
from orarl.models.hub import ADAPTER_CONFIG
from orarl.options import changed
from orarl.runtime.redaction import HIDDEN
from orarl.trainer.run.protocol import Protocol, names_code


def keep_names_only(folder: Path) -> None:
    """Rewrite the export in place. What is withheld must be given again by whoever evaluates it."""
    protocol = Protocol.read(folder)
    assert protocol is not None
    _public(protocol).write(folder)
    for name in (*CONFIGS, "tokenizer_config.json", ADAPTER_CONFIG):
        if (folder / name).is_file():
            config = json.loads((folder / name).read_bytes())
            if (public := _without_paths(config)) != config:
                (folder / name).write_text(json.dumps(public, indent=2) + "\n")


def _public(protocol: Protocol) -> Protocol:
    settings = {key: _name(value) for key, value in protocol.settings().items() if names_code(key)}
    # Any text may be a host's name, so only numbers and booleans are sent.
    kwargs = protocol.reward.kwargs.items()
    settings["reward.kwargs"] = {name: v if isinstance(v, int | float | None) else HIDDEN for name, v in kwargs}
    if "database" in protocol.data.fields:
        settings["data.fields"] = protocol.data.fields | {"database": _name(protocol.data.fields["database"])}
    sources = {
        name: source | {key: _name(source[key]) for key in ("task", "reward") if key in source}
        for name, source in protocol.sources.items()
    }
    return replace(changed(protocol, settings), sources=sources)


def _name(value: Any) -> Any:
    """Hide an address, and the folder of a path, which may follow a prefix such as `model:`."""
    if isinstance(value, list):
        return list(map(_name, value))
    if not isinstance(value, str):
        return value
    if "://" in value:
        return HIDDEN
    return re.sub(r"^(\w+:)?/(.*/)?", rf"\1{HIDDEN}/", value)


def _without_paths(config: Any) -> Any:
    """Unset where a model was loaded from. Its bare name could be taken for another model's on the hub."""
    if not isinstance(config, dict):
        return config
    public = {}
    for key, value in config.items():
        if isinstance(value, str) and key.endswith(("name_or_path", "_file")) and PurePath(value).is_absolute():
            value = "" if key.endswith("name_or_path") else None
        public[key] = _without_paths(value)
    return public
