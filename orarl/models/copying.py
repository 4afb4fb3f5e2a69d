"""An export's small files. They are the source's own, so that they open wherever those did."""

import json
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from orarl.models.files import ModelFiles
from orarl.models.hub import LICENCES
from orarl.redaction import hide

# A user's folder may hold anything else, such as a trainer's state or a key.
KEPT = (
    *("config.json", "*_config.json", "tokenizer*", "vocab*", "merges.txt", "*_tokens.json", "*_tokens_map.json"),
    *("*.model", "*.tiktoken", "tekken.json", "chat_template*", "additional_chat_templates/*", *LICENCES),
)
_DEFAULTS = re.compile(r"^\{% set .*\{# orarl #\}\n", re.M)


def copy_small_files(files: ModelFiles, folder: Path, dtype: str, template_kwargs: Mapping[str, Any]) -> None:
    """But for the weights' type, the ids that end a reply, and the chat template's defaults, which training chose."""
    source = Path(files.folder)
    own_code = any(b'"auto_map"' in path.read_bytes() for path in source.glob("*config.json"))
    for pattern in (*KEPT, *files.tokenizer.vocab_files_names.values(), *["*.py"] * own_code):
        for path in source.glob(pattern):
            if path.is_file() and path.name != "adapter_config.json":
                (folder / path.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, folder / path.relative_to(source))

    _edit(folder / "config.json", lambda config: _with_dtype(config, dtype, top=True))
    declared = getattr(files.generation, "eos_token_id", None)
    if {*files.eos_ids} - {files.tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])}:
        _edit(folder / "generation_config.json", lambda given: given | {"eos_token_id": [*files.eos_ids]})
    for path in (*folder.glob("chat_template.jinja"), *folder.glob("additional_chat_templates/*.jinja")):
        path.write_bytes(_with_defaults(path.read_bytes().decode(), template_kwargs).encode())
    for path in (*folder.glob("chat_template.json"), *folder.glob("*_config.json")):
        _edit(path, lambda given: _in_config(given, template_kwargs))


def _edit(path: Path, change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    given = json.loads(path.read_bytes()) if path.exists() else {}
    if isinstance(given, dict) and (changed := change(given)) != given:
        path.write_text(json.dumps(changed, indent=2) + "\n")


def _with_dtype(config: dict[str, Any], dtype: str, top: bool = False) -> dict[str, Any]:
    """Under the names that the file has for it, also in the configs of its parts."""
    names = [name for name in ("dtype", "torch_dtype") if config.get(name)] or ["torch_dtype"] * top
    parts = {key: _with_dtype(part, dtype) for key, part in config.items() if isinstance(part, dict)}
    return config | parts | dict.fromkeys(names, dtype)


def _in_config(config: dict[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    template = config.get("chat_template")
    if isinstance(template, list):
        return config | {"chat_template": [t | {"template": _with_defaults(t["template"], defaults)} for t in template]}
    return config | {"chat_template": _with_defaults(template, defaults)} if template else config


def _with_defaults(template: str, defaults: Mapping[str, Any]) -> str:
    """So that any server prompts the model as training did."""
    template = _DEFAULTS.sub("", template)  # those of an earlier run
    used = {name: value for name, value in defaults.items() if name.isidentifier() and name in template}
    lines = (f"{{% set {name} = {name} | default({hide(value)!r}) %}}{{# orarl #}}\n" for name, value in used.items())
    return "".join(lines) + template
