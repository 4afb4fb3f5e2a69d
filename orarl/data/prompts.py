"""The one way from a record to prompt ids."""

from collections.abc import Sequence
from pathlib import Path

import jinja2
import numpy as np
from jinja2.sandbox import SandboxedEnvironment

from orarl.config.schema import DataConfig
from orarl.data.model_files import ModelFiles
from orarl.data.types import Messages, Prompt, Record
from orarl.errors import InputError
from orarl.tasks import get_task


class PromptBuilder:
    def __init__(self, files: ModelFiles, config: DataConfig) -> None:
        self.files, self.tokenizer = files, files.tokenizer
        self.template_kwargs = {"enable_thinking": False, **config.chat_template_kwargs}
        self.format_prompt = None
        if config.format_prompt is not None:
            try:
                source = Path(config.format_prompt).read_text(encoding=config.encoding)
                self.format_prompt = SandboxedEnvironment(undefined=jinja2.StrictUndefined).from_string(source)
            except (OSError, UnicodeError, jinja2.TemplateError) as error:
                raise InputError(f"data.format_prompt={config.format_prompt} is not a Jinja file: {error}") from error

    def messages(self, record: Record) -> Messages:
        """Chat messages pass unchanged; text becomes one user turn, with the task's instruction."""
        if not isinstance(record.problem, str):
            return record.problem
        if self.format_prompt is not None:
            content = self.format_prompt.render({**record.fields, "content": record.problem})
        else:
            content = get_task(record.task).prompt(record)
        return [{"role": "user", "content": content}]

    def render(self, record: Record) -> str:
        if not self.tokenizer.chat_template and not isinstance(record.problem, str) and len(record.problem) > 1:
            raise InputError(f"{record.where} has several messages, but the model has no chat template. Write text.")
        try:
            messages = self.messages(record)
            if not self.tokenizer.chat_template:
                return str(messages[0]["content"])
            return self.tokenizer.apply_chat_template(
                messages, tokenize=False, add_generation_prompt=True, **self.template_kwargs
            )
        except (jinja2.TemplateError, TypeError) as error:
            raise InputError(f"{record.where}: the chat template or data.format_prompt fails on it: {error}") from error

    def build(self, records: Sequence[Record]) -> list[Prompt]:
        # A chat template writes its own BOS; raw text gets the tokenizer's.
        texts = [self.render(record) for record in records]
        return [Prompt(ids) for ids in self.encode(texts, records, special=not self.tokenizer.chat_template)]

    def encode(self, texts: Sequence[str], records: Sequence[Record], special: bool = False) -> list[np.ndarray]:
        for text, record in zip(texts, records, strict=True):
            try:
                text.encode()
            except UnicodeError as error:
                raise InputError(f"{record.where} holds half of a character ({error}). Remove it.") from error
        rows = self.tokenizer(list(texts), add_special_tokens=special, return_attention_mask=False) if texts else {}
        return [np.array(ids, dtype=np.int32) for ids in rows.get("input_ids", [])]
