"""A model's small files: finding its folder, and what its config and tokenizer say. No weights are read here."""

import json
import os
import re
from functools import cached_property
from pathlib import Path
from typing import Any

from orarl.errors import InputError
from orarl.models import find_family
from orarl.models.settings import ModelConfig
from orarl.models.text import TextCodec
from orarl.redaction import hide

SMALL_FILES = ["*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "*.py"]
_DEFAULTS = re.compile(r"^\{% set .*\{# orarl #\}\n", re.M)
OTHER_FORMATS = ["onnx/*", "original/*", "runs/*", "coreml/*", "consolidated*"]


def locate(path: str, key: str = "model.path", weights: bool = True, tokenizer: bool = True) -> str:
    """The folder that holds the model. A hub model is downloaded, unless the cache already has all of it."""
    if Path(path).is_dir():
        if not (Path(path) / "config.json").is_file():
            inside = f" Did you mean {Path(path) / 'model'}?" if (Path(path) / "model").is_dir() else ""
            raise InputError(f"{key}={path} has no config.json, so it is not a transformers model.{inside}")
        return path
    if Path(path).is_absolute() or path.startswith(".") or path.count("/") > 1:
        raise InputError(f"{key}={path}: there is no such folder. Check the path.")

    from huggingface_hub import constants, snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError

    patterns: dict[str, Any] = {
        "allow_patterns": SMALL_FILES + ["*.safetensors"] * weights,
        "ignore_patterns": OTHER_FORMATS,
    }
    try:  # the cache first: a run must not change models because the hub's copy did
        folder = snapshot_download(path, local_files_only=True, **patterns)
        if _is_complete(Path(folder), weights, tokenizer):
            return folder
    except (LocalEntryNotFoundError, ValueError, OSError):
        pass
    if constants.HF_HUB_OFFLINE:
        raise InputError(
            f"{key}={path} is not a folder and is not in the cache, and this job is offline. On a machine with "
            f"internet that shares the cache, run: python -m orarl.fetch {key}={path}"
        )
    try:
        folder = snapshot_download(path, **patterns)
    except Exception as error:  # the hub's client raises its own, httpx's and the system's
        raise InputError(
            f"{key}={path} is not a folder, and cannot be downloaded ({str(error).strip()[:200]!r}). Check the "
            f"name. Without internet, first run this where there is: python -m orarl.fetch {key}={path}"
        ) from error
    if not _is_complete(Path(folder), weights, tokenizer):
        raise InputError(f"{key}={path} has no config, tokenizer or safetensors weights. Use a model that has.")
    return folder


def _is_complete(folder: Path, weights: bool, tokenizer: bool) -> bool:
    needed, index = ["config.json"] + ["tokenizer_config.json"] * tokenizer, folder / "model.safetensors.index.json"
    if weights:
        needed += json.loads(index.read_bytes())["weight_map"].values() if index.exists() else ["model.safetensors"]
    return all(os.path.exists(folder / name) for name in needed)


class ModelFiles:
    """A model's config, tokenizer and family: all that is known of it without its weights."""

    def __init__(self, folder: str, settings: ModelConfig, key: str = "model.path") -> None:
        from transformers import AutoConfig, AutoTokenizer, GenerationConfig
        from transformers.utils import logging

        logging.disable_progress_bar()
        self.folder = folder
        try:
            self.config = AutoConfig.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
            self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
            saved = (Path(folder) / "generation_config.json").is_file()
            self.generation = GenerationConfig.from_pretrained(folder) if saved else self.config.get_text_config()
        except Exception as error:
            if "trust_remote_code" in str(error):
                raise InputError(
                    f"{key}={settings.path} comes with its own Python code. If you trust it, set "
                    "model.trust_remote_code=true."
                ) from error
            raise InputError(f"{key}={settings.path}: cannot read its config or tokenizer: {error}") from error
        self.family = find_family(self.config, settings.family)
        self.vision, self.codec = self._vision(settings, key), TextCodec(self.tokenizer)
        self.vocabulary: int = self.config.get_text_config().vocab_size  # the embedding's rows
        if not self.eos_ids or not self.tokenizer.encode("a", add_special_tokens=False):
            raise InputError(f"{key}={settings.path} has no tokenizer with an EOS token. Save one beside it.")

    def _vision(self, settings: ModelConfig, key: str) -> Any:
        """The `VisionFormat` of a model that takes images and video; None for any other."""
        from transformers import AutoProcessor

        if self.family.vision is None:
            if settings.train_vision:
                raise InputError(f"model.train_vision: {settings.path} has no vision tower that we know. Unset it.")
            return None
        try:
            return self.family.vision(AutoProcessor.from_pretrained(self.folder))
        except ImportError as error:
            raise InputError(
                f'{settings.path} needs the video extra. In the checkout: pip install ".[video]"'
            ) from error
        except (OSError, ValueError, AttributeError) as error:
            raise InputError(f"{key}={settings.path}: cannot read its processor: {error}") from error

    @cached_property
    def eos_ids(self) -> tuple[int, ...]:
        """Every id that ends a reply."""
        declared = getattr(self.generation, "eos_token_id", None)
        ids = [self.tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
        return tuple(dict.fromkeys(token for token in ids if token is not None and token < len(self.tokenizer)))

    @cached_property
    def end_of_turn(self) -> int:
        """The EOS id that the chat template puts after a reply, which is what an oracle must end with."""
        closing: list[int] = []
        if self.tokenizer.chat_template and len(self.eos_ids) > 1:
            chat = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "REPLY"}]
            text = self.tokenizer.apply_chat_template(chat, tokenize=False)
            closing = self.tokenizer.encode(text.rpartition("REPLY")[2], add_special_tokens=False)
        return next((token for token in closing if token in self.eos_ids), self.eos_ids[0])

    @cached_property
    def banned_ids(self) -> tuple[int, ...]:
        """Ids that no reply may use: media placeholders, and the rows that pad the head past the vocabulary."""
        placeholders = self.tokenizer.convert_tokens_to_ids(list(self.vision.feature_tokens)) if self.vision else []
        return (*placeholders, *range(len(self.tokenizer), self.vocabulary))

    @cached_property
    def context(self) -> float:
        """The most tokens that a row may have."""
        return getattr(self.config.get_text_config(), "max_position_embeddings", None) or float("inf")

    def decode(self, rows: list[list[int]]) -> list[str]:
        """Replies as text, without their EOS or other special tokens."""
        trimmed = [ids[:-1] if ids and ids[-1] in self.eos_ids else ids for ids in rows]
        return list(map(self.codec.decode, trimmed))

    def save(self, folder: Path, template_kwargs: dict[str, Any]) -> None:
        """With the chat template's arguments as its defaults, so that any server prompts the model as training did."""
        (self.vision.processor if self.vision else self.tokenizer).save_pretrained(folder)
        for path in (*folder.glob("chat_template.jinja"), *folder.glob("additional_chat_templates/*.jinja")):
            template = _DEFAULTS.sub("", path.read_text(encoding="utf-8"))  # those of an earlier run
            used = {name: value for name, value in template_kwargs.items() if name.isidentifier() and name in template}
            lines = [
                f"{{% set {name} = {name} | default({hide(value)!r}) %}}{{# orarl #}}\n" for name, value in used.items()
            ]
            path.write_text("".join(lines) + template, encoding="utf-8")
