"""A model's small files: what its config and tokenizer say. No weights are read here."""

import json
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from orarl.errors import InputError
from orarl.models import find_family
from orarl.models.adapters import has_chat_template, with_adapters_template
from orarl.models.settings import ModelConfig
from orarl.models.template import ChatTemplate
from orarl.models.text import TextCodec
from orarl.models.tool_calls import CallFormat
from orarl.models.turns import TurnFormat


class ModelFiles:
    """A model's config, tokenizer and family: all that is known of it without its weights."""

    def __init__(self, folder: str, settings: ModelConfig, key: str = "model.path") -> None:
        from transformers import AutoConfig, AutoTokenizer, GenerationConfig
        from transformers.utils import logging

        logging.disable_progress_bar()
        self.folder, self.adapter = folder, settings.adapter
        try:
            self.config = AutoConfig.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
            self.tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
            if not self.tokenizer.chat_template and (path := Path(folder) / "chat_template.json").is_file():
                self.tokenizer.chat_template = json.loads(path.read_bytes())["chat_template"]  # its processor's
            self.tokenizer = with_adapters_template(self.tokenizer, self.adapter, self.config)
            saved = (Path(folder) / "generation_config.json").is_file()
            self.generation = GenerationConfig.from_pretrained(folder) if saved else self.config.get_text_config()
        except Exception as error:
            if "trust_remote_code" in str(error):
                raise InputError(
                    f"{key}={settings.path} comes with its own Python code. If you trust it, set "
                    "model.trust_remote_code=true."
                ) from error
            raise InputError(f"{key}={settings.path}: cannot read its config or tokenizer: {error}") from error
        if any(getattr(part, "quantization_config", None) for part in (self.config, self.config.get_text_config())):
            raise InputError(
                f"{key}={settings.path} is stored quantised, and such weights can be neither trained nor exported. "
                "Use the model that it was made from. To save memory, set model.lora_rank=16 model.quantize=nf4."
            )
        self.family = find_family(self.config, settings.family)
        self.vision, self.codec = self._vision(settings, key), TextCodec(self.tokenizer)
        if self.vision and has_chat_template(self.adapter):
            self.vision.processor.chat_template = self.tokenizer.chat_template
        self.vocabulary: int = self.config.get_text_config().vocab_size  # the embedding's rows
        if not self._declared_ends or not self.tokenizer.encode("a", add_special_tokens=False):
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

    def turn_format(self, options: Mapping[str, Any], date: str | None = None) -> TurnFormat:
        """With these arguments of the chat template."""
        owner = self.vision.processor if self.vision else self.tokenizer
        template = ChatTemplate(
            owner, (self.family.calls or CallFormat()).write, options, date, parts=self.vision is not None
        )
        return TurnFormat(template, self.codec, self._declared_ends, self.family.thinking)

    @cached_property
    def turns(self) -> TurnFormat:
        """For reading replies, with or without a thought."""
        return self.turn_format({"enable_thinking": True})

    @cached_property
    def _declared_ends(self) -> dict[str, int]:
        declared = getattr(self.generation, "eos_token_id", None)
        ids = [self.tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
        known = (id for id in ids if id is not None and 0 <= id < len(self.tokenizer))
        return {self.tokenizer.convert_ids_to_tokens(id): id for id in known}

    @cached_property
    def eos_ids(self) -> tuple[int, ...]:
        """Every id that ends a reply: those that the model declares, and its template's if that is none of them."""
        closing = [] if self.turns.end else self.tokenizer.encode(self.turns.after, add_special_tokens=False)
        own = [id for id in closing if id in self.codec.controls and id < self.vocabulary]
        return (*self._declared_ends.values(), *own[:1])

    @cached_property
    def end_of_turn(self) -> int:
        """The id that ends an oracle. A base model has not learned its template's, and does not declare it."""
        return self._declared_ends.get(self.turns.end or "", self.eos_ids[0])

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
        return list(map(self.turns.read, trimmed))
