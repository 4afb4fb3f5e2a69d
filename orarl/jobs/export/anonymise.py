"""Prepare an export for upload: it may name files and code, but neither their folders nor any server."""

import json
import re
from dataclasses import replace
from pathlib import Path, PurePath
from typing import Any

from orarl.models.copying import CONFIGS
from orarl.models.hub import ADAPTER_CONFIG
from orarl.options import changed
from orarl.redaction import HIDDEN
from orarl.trainer.run.protocol import Protocol, names_code


def anonymise_export(folder: Path) -> None:
    """Rewrite the export in place. Whoever evaluates it must give the hidden values again."""
    protocol = Protocol.read(folder)
    assert protocol is not None
    _public_protocol(protocol).write(folder)

    for name in (*CONFIGS, "tokenizer_config.json", ADAPTER_CONFIG):
        path = folder / name
        if not path.is_file():
            continue
        config = json.loads(path.read_bytes())
        public_config = _without_local_paths(config)
        if public_config != config:
            path.write_text(json.dumps(public_config, indent=2) + "\n")


def _public_protocol(protocol: Protocol) -> Protocol:
    settings = {key: _hide_location(value) for key, value in protocol.settings().items() if names_code(key)}
    # Any text may be a host's name, so only numbers, booleans and None are sent.
    settings["reward.kwargs"] = {
        name: value if isinstance(value, int | float | None) else HIDDEN
        for name, value in protocol.reward.kwargs.items()
    }
    fields = protocol.data.fields
    if "database" in fields:
        settings["data.fields"] = fields | {"database": _hide_location(fields["database"])}

    sources = {}
    for name, source in protocol.sources.items():
        hidden = {key: _hide_location(source[key]) for key in ("task", "reward") if key in source}
        sources[name] = source | hidden
    return replace(changed(protocol, settings), sources=sources)


def _hide_location(value: Any) -> Any:
    """Hide a URL, and the folder of an absolute path. "model:/home/me/judge" becomes "model:<hidden>/judge"."""
    if isinstance(value, list):
        return [_hide_location(item) for item in value]
    if not isinstance(value, str):
        return value
    if "://" in value:
        return HIDDEN
    return re.sub(r"^(\w+:)?/(.*/)?", rf"\1{HIDDEN}/", value)


def _without_local_paths(config: Any) -> Any:
    """Unset the paths that a model was loaded from. Their last part alone could be taken for a name on the hub."""
    if not isinstance(config, dict):
        return config
    public: dict[str, Any] = {}
    for key, value in config.items():
        is_local_path = isinstance(value, str) and PurePath(value).is_absolute()
        if is_local_path and key.endswith("name_or_path"):
            public[key] = ""
        elif is_local_path and key.endswith("_file"):
            public[key] = None
        else:
            public[key] = _without_local_paths(value)
    return public
