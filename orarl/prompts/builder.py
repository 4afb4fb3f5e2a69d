"""The one way from a record to prompt ids."""

import re
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from orarl.data.media.plan import MediaPlanner
from orarl.data.settings import DataConfig, MediaLimits
from orarl.data.teacher import teacher_calls
from orarl.envs.pool import describe
from orarl.envs.settings import EnvConfig
from orarl.errors import InputError, brief
from orarl.models import FAMILIES
from orarl.models.completeness import CompletenessCheck
from orarl.models.dialogue import Dialogue
from orarl.models.files import ModelFiles
from orarl.models.template import QUESTION, SOUGHT
from orarl.models.text import unescaped
from orarl.prompts.conversation import conversation, described_tools
from orarl.prompts.demonstration import with_demonstration
from orarl.prompts.format_prompt import FormatPrompt
from orarl.runtime.refusals import refuse
from orarl.tasks import task_of
from orarl.tools.functions import schemas_of
from orarl.types import EnvReset, Example, Media, Messages, Prompt, Record, message_text


class PromptBuilder:
    """Writes a record in the model's chat template, with its instruction, tools and media, and tokenises it."""

    def __init__(
        self,
        files: ModelFiles,
        config: DataConfig,
        tools: Sequence[str] = (),
        env: EnvConfig | None = None,
        described: Sequence[Any] = (),
    ) -> None:
        """`tools` are references to functions. `described` are the schemas of further tools, which are not run here."""
        self.files, self.tokenizer, self.config = files, files.tokenizer, config
        self.offered, self.env, self.environment = tools, env, env and describe(env)
        self.described = [*described, *(self.environment.schemas if self.environment else ())]
        if twice := {schema["name"] for schema in schemas_of(tools)} & {schema["name"] for schema in self.described}:
            raise InputError(f"tools.functions and the environment both have a tool {twice.pop()}. Rename one.")
        self.turns = files.turn_format(config.template_kwargs, config.date)
        self.template, self.dialogue = self.turns.template, Dialogue(files, self.turns)
        self.completeness = CompletenessCheck(self.template, self.turns.tags[1])
        paths = config.format_prompt, *(own.format_prompt for own in config.source_settings("train", "val"))
        self.format_prompts = {path: FormatPrompt(path) if path else None for path in paths}
        if self.turns.problem:
            raise InputError(f"model.path cannot be trained, as {self.turns.problem}. Mend its chat_template.jinja.")

    def tools(self, record: Record) -> tuple[str, ...]:
        return tuple(dict.fromkeys((*task_of(record).tools, *self.offered)))

    def messages(self, record: Record) -> Messages:
        template = self.format_prompts[record.source_settings.format_prompt or self.config.format_prompt]
        return conversation(record, self.files.codec, template, self.config.instruction, self.config.system_prompt)

    def render(self, record: Record) -> str:
        """The prompt as text, with one placeholder for each image or video."""
        return self._rendered(record)[0]

    def examples(self, records: Sequence[Record], media_limits: MediaLimits) -> list[Example]:
        """Their records also say what the prompt added to them, and whether it ends in a block of thought."""
        rendered = list(map(self._rendered, records))
        prompts = self._tokenised(records, [text for text, _ in rendered], media_limits)
        examples = [Example(record, prompt) for (_, record), prompt in zip(rendered, prompts, strict=True)]
        return list(map(self._with_scene, examples)) if self.environment else examples

    def _with_scene(self, example: Example) -> Example:
        record, prompt, codec = example.record, example.prompt, self.files.codec
        assert self.env and self.environment
        said = record.problem if isinstance(record.problem, str) else message_text(record.problem[-1])
        written = unescaped(self.messages(record)[-1]["content"])
        as_in_trl = not written or (self.env.factory and said and written.endswith(said))  # with nothing in between
        recorded = record.ending.demonstration or teacher_calls(record) is not None
        seed = record.fields.get("seed", 0 if recorded else None)
        if seed is not None and not re.fullmatch(r"\d{1,18}(\.0)?", str(seed).strip()):
            raise InputError(f"{record.where}: its seed is {brief(seed)}. Use a whole number from 0.")
        row = {name: value for name, value in record.fields.items() if name != "demonstration"} | {
            "prompt": record.problem
        }
        scene = EnvReset(
            self.environment.schemas,
            row,
            None if seed is None else int(str(seed).strip().removesuffix(".0")),
            said,
            "" if as_in_trl else "\n\n",
        )
        held = self.tokenizer.decode(last := prompt.tokens[-1:].tolist())
        if last[0] not in codec.controls and codec.encode([held])[0].tolist() == last:
            repeats = None if prompt.repeats is None else prompt.repeats[:-1]
            prompt, scene = replace(prompt, tokens=prompt.tokens[:-1], repeats=repeats), scene._replace(held=held)
        return Example(record, replace(prompt, env_reset=scene))

    def build(self, records: Sequence[Record], media_limits: MediaLimits) -> list[Prompt]:
        return [example.prompt for example in self.examples(records, media_limits)]

    def _rendered(self, record: Record) -> tuple[str, Record]:
        if self.environment or self.tools(record):
            record = with_demonstration(record, bool(self.environment))
        if self._is_preformatted(record):
            text, added = record.text, ""
            tail = text.rpartition(self.turns.header or text)[2]
        else:
            messages, begun = self.messages(record), self._begun(record)
            text = (
                self._unfinished(messages, record) if self.environment else self._in_template(messages, record) + begun
            )
            added = unescaped("\n".join(message["content"] for message in messages)).replace(record.text, "", 1)
            tail = self.turns.prompt + begun
        return text, replace(record, added=sys.intern(added), thinking=self.turns.thinking(tail))

    def _unfinished(self, messages: Messages, record: Record) -> str:
        """Up to where an environment's first observation joins the user's turn."""
        *earlier, last = messages
        text, _, rest = self._in_template([*earlier, last | {"content": last["content"] + SOUGHT}], record).rpartition(
            SOUGHT
        )
        if last["role"] != "user" or record.ending.assistant_prefill or rest != self.turns.prompt:
            raise InputError(
                f"{record.where} does not end with the user's turn, which the environment adds to. End it there."
            )
        return text

    def _in_template(self, messages: Messages, record: Record) -> str:
        run = [*schemas_of(self.tools(record)), *self.described]
        shown = [schema for schema in described_tools(record) if schema["name"] not in {s["name"] for s in run}]
        if run or (shown and not self.template.takes_calls):
            self.dialogue.checked  # noqa: B018
        elif not self.template.source:
            if len(messages) > 1:
                raise InputError(
                    f"{record.where} has several messages, but the model has no chat template. Write text."
                )
            return str(messages[0]["content"])
        messages, options = self.dialogue.offer(messages, run, self.files.codec.escape(shown))
        try:
            text = self.template.render(messages, [file.kind for file in record.media], **options)
            lost = self.completeness.lost(messages, text, options)
        except Exception as error:  # Jinja's own, and those of the operations that a template applies to a message
            raise InputError(f"{record.where} cannot be written in the chat template: {error}.") from error
        if lost:
            refuse(
                f"{record.where}: the model's chat template leaves out {unescaped(lost)}. Move that to a turn which "
                "the template writes, or remove it. The usual roles are system (first), user, assistant and tool."
            )
        return text

    def _begun(self, record: Record) -> str:
        """The start of the reply that the record gives, as the template would have it."""
        if not (begun := self.files.codec.escape(record.ending.assistant_prefill)):
            return ""
        opening, around = self.turns.shown_tags[0], self.turns.around_thought
        if around and begun.lstrip().startswith(opening):
            return around[0] + begun.lstrip().removeprefix(opening).lstrip()
        return self.turns.write(begun)

    def _is_preformatted(self, record: Record) -> bool:
        if not isinstance(text := record.problem, str) or self.config.preformatted is False:
            return False
        if self.config.preformatted:
            if record.media or self.tools(record) or self.environment:
                raise InputError(f"{record.where} has media or tools, which data.preformatted cannot place. Unset it.")
            return True
        if text.lstrip().startswith(self._first_tokens) and self.turns.header and self.turns.header in text:
            raise InputError(
                f"{record.where}: its prompt {brief(text)} is already in the model's chat template. Set "
                "data.preformatted=true to pass such text as it is, or false to have it read as a user's words."
            )
        return False

    @cached_property
    def _first_tokens(self) -> tuple[str, ...]:
        """With which a text in the template starts, with or without its BOS."""
        ids = self.tokenizer.encode(self.template.probe([QUESTION]), add_special_tokens=False)
        words = [word for id in ids[:9] if (word := self.tokenizer.decode([id]).strip())]
        return tuple(words[: 2 if ids[:1] == [self.tokenizer.bos_token_id] else 1])

    def _tokenised(self, records: Sequence[Record], texts: Sequence[str], media_limits: MediaLimits) -> list[Prompt]:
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
        expanded = list(map(self._expand, records, texts, planned))
        # A chat template writes its own BOS; raw text gets the tokenizer's.
        rows = self.encode([text for text, _ in expanded], records, special=not self.template.source)
        prompts = []
        for record, tokens, media, (_, runs) in zip(records, rows, planned, expanded, strict=True):
            repeats = np.ones_like(tokens) if media else None
            if repeats is not None:
                repeats[np.isin(tokens, self.files.banned_ids)] = runs
            prompts.append(Prompt(tokens, media, repeats, self.tools(record)))
        return prompts

    def _expand(self, record: Record, text: str, media: Sequence[Media]) -> tuple[str, list[int]]:
        """The text with its media written out, each run of feature tokens as one; and the lengths of those runs."""
        if not media:
            return text, []
        vision = self.files.vision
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

    def encode_replies(self, texts: Sequence[str], records: Sequence[Record]) -> list[np.ndarray]:
        """As they are tokenised after a prompt. Alone, some tokenizers would put a space before each."""
        (lead,) = self.files.codec.encode([self.turns.prompt])
        distinct: dict[str, Record] = {}  # each text, and the first record that has it
        for text, record in zip(texts, records, strict=True):
            distinct.setdefault(text, record)
        rows = self.encode([self.turns.prompt + text for text in distinct], list(distinct.values()))
        encoded = {
            text: ids[len(lead) :] if np.array_equal(ids[: len(lead)], lead) else self.files.codec.encode([text])[0]
            for text, ids in zip(distinct, rows, strict=True)
        }
        return [encoded[text] for text in texts]
