"""The one way from a record to prompt ids."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2
import numpy as np
from jinja2.sandbox import SandboxedEnvironment

from orarl.data import limits
from orarl.data.media_plan import MediaPlanner
from orarl.data.settings import DataConfig, MediaLimits
from orarl.errors import InputError
from orarl.models import FAMILIES
from orarl.models.dialogue import Dialogue
from orarl.models.files import ModelFiles
from orarl.tasks import task_of
from orarl.tools.functions import schemas_of
from orarl.types import Media, Messages, Prompt, Record

MARKERS = "<image>", "<video>"  # where a prompt places its media


def compile_template(source: str, **options: Any) -> jinja2.Template:
    return SandboxedEnvironment(undefined=jinja2.StrictUndefined, **options).from_string(source)


class PromptBuilder:
    """Writes a record in the model's chat template, with its instruction, tools and media, and tokenises it."""

    def __init__(
        self, files: ModelFiles, config: DataConfig, tools: Sequence[str] = (), described: Sequence[Any] = ()
    ) -> None:
        """`tools` are references to functions. `described` are the schemas of further tools, which are not run here."""
        self.described = described
        self.files, self.tokenizer = files, files.tokenizer
        self.template_kwargs = config.template_kwargs
        self.dialogue = Dialogue(files, self.template_kwargs)
        self.offered = tools
        self.templated = bool(files.vision or self.tokenizer.chat_template)
        self.format_prompt = None
        if config.format_prompt is not None:
            try:
                source = Path(config.format_prompt).read_text(encoding="utf-8-sig")
                self.format_prompt = compile_template(source)
            except (OSError, UnicodeError, jinja2.TemplateError) as error:
                raise InputError(f"data.format_prompt={config.format_prompt} is not a Jinja file: {error}") from error

    def tools(self, record: Record) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*task_of(record).tools, *self.offered)))

    def messages(self, record: Record) -> Messages:
        """Chat messages pass as they are; text becomes one user turn, with the task's instruction. Both are escaped."""
        if not isinstance(record.problem, str):
            return self._escape(record.problem, record)
        if self.format_prompt is not None:
            content = self.format_prompt.render(self._escape({**record.fields, "content": record.problem}, record))
        else:
            content = self._escape(task_of(record).prompt(record), record)
        limits.check_text(record.where, "prompt", content)
        return [{"role": "user", "content": content}]

    def _escape(self, value: Any, record: Record) -> Any:
        return self.files.codec.escape(value, MARKERS if record.media else ())

    def render(self, record: Record) -> str:
        """The prompt as text, with one placeholder for each image or video."""
        if not self.templated and not isinstance(record.problem, str) and len(record.problem) > 1:
            raise InputError(f"{record.where} has several messages, but the model has no chat template. Write text.")
        try:
            messages, options = self.messages(record), self.template_kwargs
            if tools := [*schemas_of(self.tools(record)), *self.described]:
                self.dialogue.check()
                messages, offered = self.dialogue.offer(messages, tools)
                options = options | offered
            if self.files.vision is not None:
                return self.files.vision.processor.apply_chat_template(
                    _with_parts(messages, record), tokenize=False, add_generation_prompt=True, **options
                )
            if not self.templated:
                return str(messages[0]["content"])
            return self.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **options)
        except (jinja2.TemplateError, TypeError) as error:
            raise InputError(f"{record.where}: the chat template or data.format_prompt fails on it: {error}") from error

    def build(self, records: Sequence[Record], media_limits: MediaLimits) -> list[Prompt]:
        vision, with_media = self.files.vision, [record for record in records if record.media]
        if with_media and vision is None:
            raise InputError(
                f"{with_media[0].where} has media, but model.path is a {self.files.config.model_type} model. "
                f"Use one of type {', '.join(kind for kind, known in FAMILIES.items() if known.vision)}."
            )
        planned = (
            MediaPlanner(media_limits, vision.factor, vision.temporal_patch)(records)
            if with_media
            else [()] * len(records)
        )
        expanded = [self._expand(record, media) for record, media in zip(records, planned, strict=True)]
        # A chat template writes its own BOS; raw text gets the tokenizer's.
        rows = self.encode([text for text, _ in expanded], records, special=not self.templated)
        prompts = []
        for record, tokens, media, (_, runs) in zip(records, rows, planned, expanded, strict=True):
            repeats = np.ones_like(tokens) if media else None
            if repeats is not None:
                repeats[np.isin(tokens, self.files.banned_ids)] = runs
            prompts.append(Prompt(tokens, media, repeats, self.tools(record)))
        return prompts

    def _expand(self, record: Record, media: Sequence[Media]) -> tuple[str, list[int]]:
        """The text with its media written out, each run of feature tokens as one; and the lengths of those runs."""
        text, vision = self.render(record), self.files.vision
        if not media:
            return text, []
        pieces = text.split(vision.placeholder(media[0].kind))
        if len(pieces) != len(media) + 1 or any(token in piece for piece in pieces for token in vision.feature_tokens):
            raise InputError(f"{record.where}: data.format_prompt holds the model's own media tokens. Remove them.")
        text = pieces[0] + "".join(vision.expand(item) + piece for item, piece in zip(media, pieces[1:], strict=True))
        run = re.compile(f"({'|'.join(map(re.escape, vision.feature_tokens))})\\1*")
        return run.sub(r"\1", text), [len(match[0]) // len(match[1]) for match in run.finditer(text)]

    def encode(self, texts: Sequence[str], records: Sequence[Record], special: bool = False) -> list[np.ndarray]:
        for text, record in zip(texts, records, strict=True):
            try:
                text.encode()
            except UnicodeError as error:
                raise InputError(f"{record.where} holds half of a character ({error}). Remove it.") from error
        rows = self.files.codec.encode(texts, special)
        for ids, record in zip(rows, records, strict=True):
            if (highest := int(ids.max(initial=self.files.end_of_turn))) >= self.files.vocabulary:
                raise InputError(
                    f"{record.where} needs the token {self.tokenizer.convert_ids_to_tokens(highest)!r}, which the "
                    f"tokenizer has and the model's embedding lacks. On the model, call "
                    f"resize_token_embeddings({len(self.tokenizer)}), and save it."
                )
        return rows


def _with_parts(messages: Messages, record: Record) -> Messages:
    """Every content as a list of parts. Markers become media parts; with no marker, the media go first."""
    kind = record.media[0].kind if record.media else None
    result = []
    for message in messages:
        content, parts = message.get("content") or "", []
        for part in [{"type": "text", "text": content}] if isinstance(content, str) else content:
            if kind and "text" in part:  # in a row without media, markers are text
                pieces = filter(None, re.split("(<image>|<video>)", part["text"]))
                parts += [{"type": p[1:-1]} if p in MARKERS else {"type": "text", "text": p} for p in pieces]
            else:
                parts.append(part if "text" in part else {"type": part.get("type")})
        result.append({**message, "content": parts})
    marked = [part["type"] for message in result for part in message["content"] if "text" not in part]
    if not marked:
        next(m for m in result if m["role"] == "user")["content"][:0] = [{"type": kind}] * len(record.media)
    elif marked != [kind] * len(record.media):
        raise InputError(
            f"{record.where} has {len(record.media)} {kind or 'media'} files, but its prompt marks {marked}. "
            "Give each file one marker, or use none."
        )
    return result
