"""An export's small files. They are copies of the source's, so that they open wherever those did."""

import json
import logging
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from orarl.errors import InputError
from orarl.models import adapters
from orarl.models.files import ModelFiles
from orarl.runtime.redaction import hide

logger = logging.getLogger(__name__)
# Only these are copied. A user's folder may hold anything else, such as a trainer's state or a key.
CONFIGS = (
    *("config.json", "generation_config.json", "processor_config.json", "preprocessor_config.json"),
    *("video_preprocessor_config.json", "audio_tokenizer_config.json"),
)
TOKENIZER = "tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"
VOCABULARIES = (
    *("vocab.json", "vocab.txt", "merges.txt", "tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
    *("tiktoken.model", "qwen.tiktoken", "tekken.json"),
)
TEMPLATES = "chat_template.jinja", "chat_template.json"
NAMED_TEMPLATES = "additional_chat_templates"
LICENCE = re.compile(r"(licen[sc]e([-_](model|code|apache|mit))?|notice|use_policy|usage_policy)(\.md|\.txt)?", re.I)
_DEFAULTS = re.compile(r"^\{% set .*\{# orarl #\}\n", re.M)


def is_small_file(name: str) -> bool:
    """Whether transformers may read a file of this name when it opens a model's folder."""
    named_template = re.fullmatch(rf"{NAMED_TEMPLATES}/[^/]+\.jinja", name)
    return name in (*CONFIGS, *TOKENIZER, *VOCABULARIES, *TEMPLATES) or bool(named_template)


def small_files(folder: Path, vocabularies: tuple[str, ...] = ()) -> dict[str, Path]:
    """List a model's files but its weights, by name. `vocabularies` are further ones that its tokenizer reads."""
    found, code = {}, _code_files(folder)
    for path in sorted((*folder.iterdir(), *folder.glob(f"{NAMED_TEMPLATES}/*"))):
        name = path.relative_to(folder).as_posix()
        if not path.is_file() or not (is_small_file(name) or LICENCE.fullmatch(name) or name in (*vocabularies, *code)):
            continue
        if not is_foreign_link(path):
            found[name] = path
        elif LICENCE.fullmatch(name) or (name in VOCABULARIES and (folder / "tokenizer.json").is_file()):
            logger.warning("%s is a link to another file, and is left out of the export.", path)
        else:
            raise InputError(
                f"{path} is a link to {path.resolve()}, which an export would publish. If that file belongs to the "
                "model, put a copy of it in place of the link."
            )
    return found


def is_foreign_link(path: Path) -> bool:
    """Tell whether a link leads to a file of another name. The links that make up the hub's cache do not count."""
    if not path.is_symlink():
        return False
    folders = path.parent.resolve().parents
    if any(folder.name == "snapshots" and folder.parent.name.startswith("models--") for folder in folders):
        return False
    target = path.parent / path.readlink()
    return target.name != path.name or not target.exists() or is_foreign_link(target)


def _code_files(folder: Path) -> set[str]:
    """The modules that the model's configs name under `auto_map`, and those that they import."""
    from transformers.dynamic_module_utils import get_relative_imports

    waiting = []
    for name in (*CONFIGS, "tokenizer_config.json"):
        config = _read(folder / name)
        auto_map = config.get("auto_map") if isinstance(config, dict) else None
        waiting += re.findall(r'"(\w+)\.\w+"', json.dumps(auto_map))
    found: set[str] = set()
    while waiting:
        name = f"{waiting.pop()}.py"
        if name not in found and (folder / name).is_file():
            found.add(name)
            waiting += get_relative_imports(folder / name)
    return found


def source_files(files: ModelFiles, adapter: str | None) -> dict[str, Path]:
    """List the base model's small files, with those that the starting adapter has in their place."""
    found = small_files(Path(files.folder), tuple(files.tokenizer.vocab_files_names.values()))
    if adapters.has_chat_template(adapter):
        replaced = (*TEMPLATES, *TOKENIZER) if adapters.has_tokenizer(adapter) else TEMPLATES
        found = {name: path for name, path in found.items() if name not in replaced and "/" not in name}
    return found | _adapters_files(adapter)


def _adapters_files(adapter: str | None) -> dict[str, Path]:
    if adapter is None or not adapters.has_chat_template(adapter):
        return {}
    wanted = (*TOKENIZER, *VOCABULARIES) if adapters.has_tokenizer(adapter) else ()
    return {name: path for name, path in small_files(Path(adapter)).items() if name in wanted}


def copy_small_files(files: ModelFiles, folder: Path, dtype: str, template_kwargs: Mapping[str, Any]) -> None:
    """Copy them unchanged, but for the weights' type, the ids that end a response, and the chat template's defaults."""
    _copy(source_files(files, files.adapter), folder)
    _write_adapters_template(files, folder)
    _edit(folder / "config.json", lambda config: _with_dtype(config, dtype, top=True))
    declared = getattr(files.generation, "eos_token_id", None)  # `generate` stops at these, and not at the tokenizer's
    if not set(files.eos_ids) <= set(declared if isinstance(declared, list) else [declared]):
        ids = {name: getattr(files.generation, name, None) for name in ("bos_token_id", "pad_token_id")}
        known = {name: value for name, value in ids.items() if value is not None}
        _edit(folder / "generation_config.json", lambda given: known | given | {"eos_token_id": [*files.eos_ids]})
    for path in (*folder.glob("chat_template.jinja"), *folder.glob(f"{NAMED_TEMPLATES}/*.jinja")):
        path.write_bytes(_with_defaults(path.read_bytes().decode(), template_kwargs).encode())
    for name in ("chat_template.json", "tokenizer_config.json", "processor_config.json"):
        _edit(folder / name, lambda given: _in_config(given, template_kwargs))


def copy_adapters_files(files: ModelFiles, folder: Path) -> None:
    """Give a new adapter the chat template and tokenizer that the starting adapter came with."""
    _copy(_adapters_files(files.adapter), folder)
    _write_adapters_template(files, folder)


def _write_adapters_template(files: ModelFiles, folder: Path) -> None:
    if not adapters.has_chat_template(files.adapter):
        return
    template = files.tokenizer.chat_template
    for name, text in ({"default": template} if isinstance(template, str) else template).items():
        path = folder / ("chat_template.jinja" if name == "default" else f"{NAMED_TEMPLATES}/{Path(name).name}.jinja")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")


def _copy(sources: Mapping[str, Path], folder: Path) -> None:
    for name, path in sources.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)


def _read(path: Path) -> Any:
    return json.loads(path.read_bytes()) if path.is_file() else {}


def _edit(path: Path, change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    given = _read(path)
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
