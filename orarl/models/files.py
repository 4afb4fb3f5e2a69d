"""Load a model's config, tokenizer and processor. No weights are read here."""

import json
import math
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from orarl.errors import InputError
from orarl.models import find_family
from orarl.models.adapters import adapter_tokenizer, has_chat_template
from orarl.models.settings import ModelConfig
from orarl.models.template import ChatTemplate
from orarl.models.text import TextCodec
from orarl.models.tool_calls import CallFormat
from orarl.models.turns import TurnFormat


class ModelFiles:
    """A model's config, tokenizer and family: all that is known of it without its weights."""

    def __init__(self, folder: str, settings: ModelConfig, key: str = "model.path") -> None:
        """`key` is the setting that names the model, for messages."""
        from transformers import AutoConfig
        from transformers.utils import logging

        logging.disable_progress_bar()
        self.folder = folder
        self.adapter = settings.adapter
        setting = f"{key}={settings.path}"
        try:
            self.config = AutoConfig.from_pretrained(folder, trust_remote_code=settings.trust_remote_code)
            self.tokenizer = self._load_tokenizer(settings.trust_remote_code)
            self.generation_config = self._load_generation_config()
        except Exception as error:
            if "trust_remote_code" in str(error):
                raise InputError(
                    f"{setting} comes with its own Python code. If you trust it, set model.trust_remote_code=true."
                ) from error
            raise InputError(f"{setting}: cannot read its config or tokenizer: {error}") from error

        text_config = self.config.get_text_config()
        if any(getattr(config, "quantization_config", None) for config in (self.config, text_config)):
            raise InputError(
                f"{setting} is stored quantised, and such weights can be neither trained nor exported. "
                "Use the model that it was made from. To save memory, set model.lora_rank=16 model.quantize=nf4."
            )
        self.family = find_family(self.config, settings.family)
        self.vision = self._load_vision_format(settings, setting)
        self.codec = TextCodec(self.tokenizer)
        self.vocabulary: int = text_config.vocab_size  # the number of rows of the embedding
        if not self._declared_eos or not self.tokenizer.encode("a", add_special_tokens=False):
            raise InputError(f"{setting} has no tokenizer with an EOS token. Save one beside it.")

    def turn_format(self, template_kwargs: Mapping[str, Any], date: str | None = None) -> TurnFormat:
        """Return how the model writes a turn with these arguments of its chat template."""
        call_format = self.family.calls or CallFormat()
        template = ChatTemplate(
            self.vision.processor if self.vision else self.tokenizer,
            call_format.write,
            template_kwargs,
            date=date,
            wants_parts=self.vision is not None,
        )
        return TurnFormat(template, self.codec, eos_tokens=self._declared_eos, default_tags=self.family.thinking)

    @cached_property
    def turns(self) -> TurnFormat:
        """The format for reading responses. Thinking is on, so that it fits those with a thought and those without."""
        return self.turn_format({"enable_thinking": True})

    @property
    def generation_eos_ids(self) -> list[int | None]:
        """The ids at which transformers' `generate` stops. The tokenizer's EOS token need not be among them."""
        declared = getattr(self.generation_config, "eos_token_id", None)
        return declared if isinstance(declared, list) else [declared]

    @cached_property
    def eos_ids(self) -> tuple[int, ...]:
        """Every id that ends a response: those that the model declares, and its template's if that is none of them."""
        declared = tuple(self._declared_eos.values())
        if self.turns.eos_token:
            return declared
        for token_id in self.tokenizer.encode(self.turns.after_response, add_special_tokens=False):
            if token_id in self.codec.control_tokens and token_id < self.vocabulary:
                return (*declared, token_id)
        return declared

    @cached_property
    def end_of_turn(self) -> int:
        """The id that ends an oracle. A base model has not learned its template's, and does not declare it."""
        if self.turns.eos_token:
            return self._declared_eos[self.turns.eos_token]
        return self.eos_ids[0]

    @cached_property
    def banned_ids(self) -> tuple[int, ...]:
        """The ids that no response may use: media placeholders, and the rows that pad the head past the tokenizer."""
        placeholders = self.tokenizer.convert_tokens_to_ids(list(self.vision.feature_tokens)) if self.vision else []
        padding = range(len(self.tokenizer), self.vocabulary)
        return (*placeholders, *padding)

    @cached_property
    def context(self) -> float:
        """The most tokens that a prompt and its response may have together."""
        return getattr(self.config.get_text_config(), "max_position_embeddings", None) or math.inf

    def without_eos(self, ids: Sequence[int]) -> Sequence[int]:
        """Return a response's ids without its closing EOS token, if it has one."""
        return ids[:-1] if ids and ids[-1] in self.eos_ids else ids

    def decode(self, rows: list[list[int]]) -> list[str]:
        """Return responses as text, without their EOS token or other special tokens."""
        return [self.turns.read(self.without_eos(ids)) for ids in rows]

    @cached_property
    def _declared_eos(self) -> dict[str, int]:
        """Map each EOS token that the tokenizer or the generation config declares to its id."""
        tokens = {}
        for token_id in (self.tokenizer.eos_token_id, *self.generation_eos_ids):
            if token_id is not None and 0 <= token_id < len(self.tokenizer):
                tokens[self.tokenizer.convert_ids_to_tokens(token_id)] = token_id
        return tokens

    def _load_tokenizer(self, trust_remote_code: bool) -> Any:
        from transformers import AutoTokenizer

        tokenizer = AutoTokenizer.from_pretrained(self.folder, trust_remote_code=trust_remote_code)
        processor_template = Path(self.folder) / "chat_template.json"
        if not tokenizer.chat_template and processor_template.is_file():
            tokenizer.chat_template = json.loads(processor_template.read_bytes())["chat_template"]
        return adapter_tokenizer(tokenizer, self.adapter, self.config)

    def _load_generation_config(self) -> Any:
        from transformers import GenerationConfig

        if (Path(self.folder) / "generation_config.json").is_file():
            return GenerationConfig.from_pretrained(self.folder)
        return self.config.get_text_config()  # It has the special ids too.

    def _load_vision_format(self, settings: ModelConfig, setting: str) -> Any:
        """Return the `VisionFormat` of a model that takes images and video, and None for any other."""
        from transformers import AutoProcessor

        if self.family.vision is None:
            if settings.train_vision:
                raise InputError(f"model.train_vision: {settings.path} has no vision tower that we know. Unset it.")
            return None
        try:
            vision = self.family.vision(AutoProcessor.from_pretrained(self.folder))
        except ImportError as error:
            raise InputError(
                f'{settings.path} needs the video extra. In the checkout: pip install ".[video]"'
            ) from error
        except (OSError, ValueError, AttributeError) as error:
            raise InputError(f"{setting}: cannot read its processor: {error}") from error
        if has_chat_template(self.adapter):
            vision.processor.chat_template = self.tokenizer.chat_template
        return vision
