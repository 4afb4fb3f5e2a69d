"""Write an export's small files, which are all but its weights.

They are copies of the source model's, and not saved by transformers, so that they open wherever the source's did.
"""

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
from orarl.models.hub import read_json
from orarl.redaction import hide

logger = logging.getLogger(__name__)

# Only the files that are named here are copied. A user's folder may hold anything, such as a trainer's state or a key.
CONFIGS = (
    "config.json",
    "generation_config.json",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json")
VOCABULARY_FILES = (
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "tiktoken.model",
    "qwen.tiktoken",
    "tekken.json",
)
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
NAMED_TEMPLATES_FOLDER = "additional_chat_templates"
_LICENCE = re.compile(r"(licen[sc]e([-_](model|code|apache|mit))?|notice|use_policy|usage_policy)(\.md|\.txt)?", re.I)
_OUR_DEFAULT_LINE = re.compile(r"^\{% set .*\{# orarl #\}\n", re.M)


def is_small_file(name: str) -> bool:
    """Say whether transformers may read a file of this name when it opens a model's folder."""
    if name in (*CONFIGS, *TOKENIZER_FILES, *VOCABULARY_FILES, *TEMPLATE_FILES):
        return True
    return re.fullmatch(rf"{NAMED_TEMPLATES_FOLDER}/[^/]+\.jinja", name) is not None


def small_files(folder: Path, other_vocabularies: tuple[str, ...] = ()) -> dict[str, Path]:
    """Map the name of each of a model's small files to its path. A link to a file of another name is refused."""
    extra_names = {*other_vocabularies, *_find_code_files(folder)}
    paths = {}
    for path in sorted((*folder.iterdir(), *folder.glob(f"{NAMED_TEMPLATES_FOLDER}/*"))):
        name = path.relative_to(folder).as_posix()
        is_licence = _LICENCE.fullmatch(name) is not None
        if not path.is_file() or not (is_small_file(name) or is_licence or name in extra_names):
            continue
        if not is_foreign_link(path):
            paths[name] = path
            continue
        is_spare_vocabulary = name in VOCABULARY_FILES and (folder / "tokenizer.json").is_file()
        if not is_licence and not is_spare_vocabulary:
            raise InputError(
                f"{path} is a link to {path.resolve()}, which an export would publish. If that file belongs to the "
                "model, put a copy of it in place of the link."
            )
        logger.warning("%s is a link to another file, and is left out of the export.", path)
    return paths


def is_foreign_link(path: Path) -> bool:
    """Say whether a link leads to a file of another name. The links that make up the hub's cache do not count."""
    if not path.is_symlink():
        return False
    for folder in path.parent.resolve().parents:
        if folder.name == "snapshots" and folder.parent.name.startswith("models--"):
            return False
    target = path.parent / path.readlink()
    return target.name != path.name or not target.exists() or is_foreign_link(target)


def source_files(files: ModelFiles, adapter: str | None) -> dict[str, Path]:
    """Return the base model's small files, with those that the starting adapter has in their place."""
    paths = small_files(Path(files.folder), tuple(files.tokenizer.vocab_files_names.values()))
    if not adapters.has_chat_template(adapter):
        return paths
    replaced = set(TEMPLATE_FILES)
    replaced.update(name for name in paths if name.startswith(f"{NAMED_TEMPLATES_FOLDER}/"))
    if adapters.has_tokenizer(adapter):
        replaced.update(TOKENIZER_FILES)
    kept = {name: path for name, path in paths.items() if name not in replaced}
    return kept | _adapter_tokenizer_files(adapter)


def copy_small_files(files: ModelFiles, folder: Path, dtype: str, template_kwargs: Mapping[str, Any]) -> None:
    """Copy the small files into `folder`, unchanged but for the dtype, the EOS ids and the chat template's defaults."""
    _copy(source_files(files, files.adapter), folder)
    _write_adapter_template(files, folder)
    _edit_json(folder / "config.json", lambda config: _with_dtype(config, dtype))
    _declare_eos_ids(files, folder)

    for path in (*folder.glob("chat_template.jinja"), *folder.glob(f"{NAMED_TEMPLATES_FOLDER}/*.jinja")):
        template = path.read_bytes().decode()  # Reading bytes keeps the line endings.
        path.write_bytes(_with_defaults(template, template_kwargs).encode())
    for name in ("chat_template.json", "tokenizer_config.json", "processor_config.json"):
        _edit_json(folder / name, lambda config: _config_with_defaults(config, template_kwargs))


def copy_adapters_files(files: ModelFiles, folder: Path) -> None:
    """Give a new adapter in `folder` the chat template and the tokenizer that the starting adapter came with."""
    _copy(_adapter_tokenizer_files(files.adapter), folder)
    _write_adapter_template(files, folder)


def _find_code_files(folder: Path) -> set[str]:
    """Return the modules that the model's configs name under `auto_map`, and those that they import."""
    from transformers.dynamic_module_utils import get_relative_imports

    modules = []
    for name in (*CONFIGS, "tokenizer_config.json"):
        config = read_json(folder / name)
        auto_map = config.get("auto_map") if isinstance(config, dict) else None
        modules += re.findall(r'"(\w+)\.\w+"', json.dumps(auto_map))  # Each entry is "module.Class".
    names: set[str] = set()
    while modules:
        name = f"{modules.pop()}.py"
        if name not in names and (folder / name).is_file():
            names.add(name)
            modules += get_relative_imports(folder / name)
    return names


def _adapter_tokenizer_files(adapter: str | None) -> dict[str, Path]:
    if adapter is None or not adapters.has_chat_template(adapter):
        return {}
    paths = small_files(Path(adapter))  # This also refuses a template that is a foreign link.
    if not adapters.has_tokenizer(adapter):
        return {}
    return {name: path for name, path in paths.items() if name in (*TOKENIZER_FILES, *VOCABULARY_FILES)}


def _write_adapter_template(files: ModelFiles, folder: Path) -> None:
    if not adapters.has_chat_template(files.adapter):
        return
    templates = files.tokenizer.chat_template
    if isinstance(templates, str):
        templates = {"default": templates}
    for name, template in templates.items():
        if name == "default":
            path = folder / "chat_template.jinja"
        else:
            path = folder / NAMED_TEMPLATES_FOLDER / f"{Path(name).name}.jinja"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(template, encoding="utf-8")


def _declare_eos_ids(files: ModelFiles, folder: Path) -> None:
    """Make transformers' `generate` stop at every id that ended a response in training."""
    if set(files.eos_ids).issubset(files.generation_eos_ids):
        return
    other_ids = {}  # A new generation_config.json hides those that config.json has.
    for name in ("bos_token_id", "pad_token_id"):
        token_id = getattr(files.generation_config, name, None)
        if token_id is not None:
            other_ids[name] = token_id
    eos_ids = {"eos_token_id": list(files.eos_ids)}
    _edit_json(folder / "generation_config.json", lambda config: other_ids | config | eos_ids)


def _copy(sources: Mapping[str, Path], folder: Path) -> None:
    for name, path in sources.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / name)


def _edit_json(path: Path, edit: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    """Rewrite a JSON object only if `edit` changes it. A missing file counts as an empty object."""
    config = read_json(path)
    if not isinstance(config, dict):
        return
    edited = edit(config)
    if edited != config:
        path.write_text(json.dumps(edited, indent=2) + "\n")


def _with_dtype(config: dict[str, Any], dtype: str, is_nested: bool = False) -> dict[str, Any]:
    """Set the dtype under the keys that the config has for it, and likewise in the configs of the model's parts."""
    edited = dict(config)
    for key, value in config.items():
        if isinstance(value, dict):
            edited[key] = _with_dtype(value, dtype, is_nested=True)
    dtype_keys = [key for key in ("dtype", "torch_dtype") if config.get(key)]
    if not dtype_keys and not is_nested:
        dtype_keys = ["torch_dtype"]
    return edited | dict.fromkeys(dtype_keys, dtype)


def _config_with_defaults(config: dict[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Apply `_with_defaults` to the chat template, or the list of named ones, that a config holds."""
    template = config.get("chat_template")
    if not template:
        return config
    if isinstance(template, list):
        named = [entry | {"template": _with_defaults(entry["template"], defaults)} for entry in template]
        return config | {"chat_template": named}
    return config | {"chat_template": _with_defaults(template, defaults)}


def _with_defaults(template: str, defaults: Mapping[str, Any]) -> str:
    """Make the run's template arguments the template's defaults, so that a server prompts the model as training did."""
    template = _OUR_DEFAULT_LINE.sub("", template)  # The source may be the export of an earlier run.
    lines = []
    for name, value in defaults.items():
        if name.isidentifier() and name in template:
            lines.append(f"{{% set {name} = {name} | default({hide(value)!r}) %}}{{# orarl #}}\n")
    return "".join(lines) + template
