"""Turn records into prompt token ids. Training, validation, prediction and serving all go through here."""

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
from orarl.models.template import PROBE_TEXT, QUESTION_MESSAGE
from orarl.models.text import unescaped
from orarl.prompts.conversation import build_conversation, read_tool_schemas
from orarl.prompts.demonstration import with_demonstration, with_logged_calls
from orarl.prompts.format_prompt import FormatPrompt
from orarl.runtime.refusals import refuse
from orarl.tasks import task_of
from orarl.tools.functions import schemas_of
from orarl.types import EnvReset, Example, Media, Messages, Prompt, Record, message_text

_SEED = re.compile(r"(\d{1,18})(\.0)?")  # A table may hold a whole number as a float.
_OPENING_TOKENS_SEARCHED = 9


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
        """`tools` are the import paths of functions. `described` are the JSON schemas of tools that run elsewhere."""
        self.files = files
        self.tokenizer = files.tokenizer
        self.config = config
        self.tool_paths = tools
        self.env = env
        self.environment = describe(env) if env else None
        self.is_for_agent = bool(self.environment and self.environment.writes_prompts)
        self.described = list(described)
        if self.environment:
            self.described += self.environment.schemas
        duplicates = _tool_names(schemas_of(tools)) & _tool_names(self.described)
        if duplicates:
            raise InputError(f"tools.functions and the environment both have a tool {duplicates.pop()}. Rename one.")

        self.turns = files.turn_format(config.template_kwargs, config.date)
        self.template = self.turns.template
        self.dialogue = Dialogue(files, self.turns)
        self.completeness = CompletenessCheck(self.template, end_of_thought=self.turns.tags[1])
        paths = [config.format_prompt, *(source.format_prompt for source in config.source_settings("train", "val"))]
        self.format_prompts = {path: FormatPrompt(path) for path in paths if path}
        if self.is_for_agent and not self.template.source:
            raise InputError("env.agent sends chat messages, and model.path has no chat template. Use a chat model.")
        if self.turns.defect:
            raise InputError(f"model.path cannot be trained, as {self.turns.defect}. Mend its chat_template.jinja.")

    def examples(self, records: Sequence[Record], media_limits: MediaLimits) -> list[Example]:
        """Return each record with its prompt. It gains `added_text` and `thinking`, which depend on that."""
        rendered = [self._render(record) for record in records]
        prompts = self._tokenise(records, [text for text, _ in rendered], media_limits)
        examples = [Example(record, prompt) for (_, record), prompt in zip(rendered, prompts, strict=True)]
        if self.is_for_agent:
            return [_with_agent_start(example) for example in examples]
        if self.environment:
            return [self._with_env_reset(example) for example in examples]
        return examples

    def build(self, records: Sequence[Record], media_limits: MediaLimits) -> list[Prompt]:
        """Return the prompt of each record."""
        return [example.prompt for example in self.examples(records, media_limits)]

    def render(self, record: Record) -> str:
        """Return the prompt as text, with one placeholder for each image or video."""
        text, _ = self._render(record)
        return text

    def messages(self, record: Record) -> Messages:
        """Return the messages of the prompt, before the chat template is applied."""
        path = record.source_settings.format_prompt or self.config.format_prompt
        return build_conversation(
            record,
            self.files.codec,
            template=self.format_prompts[path] if path else None,
            instruction=self.config.instruction,
            instruction_position=self.config.instruction_position,
            system_prompt=self.config.system_prompt,
        )

    def tools(self, record: Record) -> tuple[str, ...]:
        """Return the import paths of the functions that the record is offered: its task's, and the run's."""
        return tuple(dict.fromkeys((*task_of(record).tools, *self.tool_paths)))

    def encode(self, texts: Sequence[str], records: Sequence[Record], special: bool = False) -> list[np.ndarray]:
        """Tokenise one text for each record. With `special`, the tokenizer adds its BOS token."""
        for text, record in zip(texts, records, strict=True):
            try:
                text.encode()
            except UnicodeError as error:
                raise InputError(f"{record.where} holds half of a character ({error}). Remove it.") from error
        rows = self.files.codec.encode(texts, special)
        for ids, record in zip(rows, records, strict=True):
            highest_id = int(ids.max(initial=self.files.end_of_turn))
            if highest_id >= self.files.vocabulary:
                raise InputError(
                    f"{record.where} needs the token {self.tokenizer.convert_ids_to_tokens(highest_id)!r}, which the "
                    "tokenizer has and the model's embedding lacks. On the model, call "
                    f"resize_token_embeddings({len(self.tokenizer)}), and save it."
                )
        return rows

    def encode_responses(self, texts: Sequence[str], records: Sequence[Record]) -> list[np.ndarray]:
        """Tokenise responses as they are tokenised after a prompt. Alone, some tokenizers put a space before each."""
        codec = self.files.codec
        (prompt_ids,) = codec.encode([self.turns.prompt])
        first_records: dict[str, Record] = {}  # for each distinct text, the record that an error names
        for text, record in zip(texts, records, strict=True):
            first_records.setdefault(text, record)
        rows = self.encode([self.turns.prompt + text for text in first_records], list(first_records.values()))

        ids_by_text = {}
        for text, ids in zip(first_records, rows, strict=True):
            if np.array_equal(ids[: len(prompt_ids)], prompt_ids):
                ids_by_text[text] = ids[len(prompt_ids) :]
            else:  # The response's first token has merged with the prompt's last.
                ids_by_text[text] = codec.encode([text])[0]
        return [ids_by_text[text] for text in texts]

    def _render(self, record: Record) -> tuple[str, Record]:
        """Return the prompt's text, and the record with what that text decides."""
        if self.is_for_agent:
            record = with_logged_calls(record)
        elif self.environment or self.tools(record):
            record = with_demonstration(record, in_environment=bool(self.environment))
        if self._is_preformatted(record):
            text = record.text
            response_start = text.rpartition(self.turns.header)[2] if self.turns.header else ""
            return text, replace(record, added_text="", thinking=self.turns.thinking(response_start))

        messages = self.messages(record)
        prefill = self._render_prefill(record)
        if self.environment and not self.is_for_agent:
            text = self._render_open_user_turn(messages, record)
        else:
            text = self._apply_template(messages, record) + prefill
        contents = unescaped("\n".join(message["content"] for message in messages))
        added = sys.intern(contents.replace(record.text, "", 1))  # Most records add the same instruction.
        return text, replace(record, added_text=added, thinking=self.turns.thinking(self.turns.prompt + prefill))

    def _apply_template(self, messages: Messages, record: Record) -> str:
        callable_tools = [*schemas_of(self.tools(record)), *self.described]
        shown_tools = [tool for tool in read_tool_schemas(record) if tool["name"] not in _tool_names(callable_tools)]
        if callable_tools or (shown_tools and not self.template.takes_calls):
            self.dialogue.check_supports_tools()
        elif not self.template.source:
            if len(messages) > 1:
                raise InputError(
                    f"{record.where} has several messages, but the model has no chat template. Write text."
                )
            return str(messages[0]["content"])

        messages, template_kwargs = self.dialogue.offer_tools(
            messages, callable_tools, self.files.codec.escape(shown_tools)
        )
        try:
            text = self.template.render(messages, [file.kind for file in record.media], **template_kwargs)
            omission = self.completeness.find_omission(messages, text, template_kwargs)
        except Exception as error:  # Jinja's errors, and those of the operations that a template applies to a message
            raise InputError(f"{record.where} cannot be written in the chat template: {error}.") from error
        if omission:
            refuse(
                f"{record.where}: the model's chat template leaves out {unescaped(omission)}. Move that to a turn "
                "which the template writes, or remove it. The usual roles are system (first), user, assistant and tool."
            )
        return text

    def _render_prefill(self, record: Record) -> str:
        """Return the start of the response that the record gives, as the chat template would write it."""
        prefill = self.files.codec.escape(record.ending.assistant_prefill)
        if not prefill:
            return ""
        opening_tag = self.turns.decoded_tags[0]
        if self.turns.around_thought and prefill.lstrip().startswith(opening_tag):
            thought = prefill.lstrip().removeprefix(opening_tag).lstrip()
            return self.turns.around_thought[0] + thought
        return self.turns.write(prefill)

    def _render_open_user_turn(self, messages: Messages, record: Record) -> str:
        """Return the prompt up to the point in the user's turn where an environment's first observation joins it."""
        *earlier, last = messages
        marked = last | {"content": last["content"] + PROBE_TEXT}
        text, _, rest = self._apply_template([*earlier, marked], record).rpartition(PROBE_TEXT)
        if last["role"] != "user" or record.ending.assistant_prefill or rest != self.turns.prompt:
            raise InputError(
                f"{record.where} does not end with the user's turn, which the environment adds to. End it there."
            )
        return text

    def _with_env_reset(self, example: Example) -> Example:
        """Add to the prompt what a rollout worker needs to reset the environment and finish the user's turn."""
        assert self.env
        assert self.environment
        record = example.record
        prompt = example.prompt
        user_text = record.problem if isinstance(record.problem, str) else message_text(record.problem[-1])

        # As in TRL, a factory's observation follows the user's own words with nothing in between.
        user_turn = unescaped(self.messages(record)[-1]["content"])
        follows_user_text = self.env.factory and user_text and user_turn.endswith(user_text)
        gap = "" if follows_user_text or not user_turn else "\n\n"

        # The observation may merge with the prompt's last token, so that token is handed over as text.
        codec = self.files.codec
        last_ids = prompt.tokens[-1:].tolist()
        held = self.tokenizer.decode(last_ids)
        if last_ids[0] not in codec.control_tokens and codec.encode([held])[0].tolist() == last_ids:
            repeats = None if prompt.repeats is None else prompt.repeats[:-1]
            prompt = replace(prompt, tokens=prompt.tokens[:-1], repeats=repeats)
        else:
            held = ""

        env_reset = EnvReset(
            schemas=self.environment.schemas,
            row=_environment_row(record),
            seed=_read_seed(record),
            user_text=user_text,
            separator=gap,
            last_token_text=held,
        )
        return Example(record, replace(prompt, env_reset=env_reset))

    def _is_preformatted(self, record: Record) -> bool:
        """Say whether the problem is passed as it is. If that is not configured, refuse one that looks preformatted."""
        text = record.problem
        if not isinstance(text, str) or self.config.preformatted is False:
            return False
        if self.config.preformatted:
            if record.media or self.tools(record) or self.environment:
                raise InputError(f"{record.where} has media or tools, which data.preformatted cannot place. Unset it.")
            return True
        if text.lstrip().startswith(self._opening_tokens) and self.turns.header and self.turns.header in text:
            raise InputError(
                f"{record.where}: its prompt {brief(text)} is already in the model's chat template. Set "
                "data.preformatted=true to pass such text as it is, or false to have it read as a user's words."
            )
        return False

    @cached_property
    def _opening_tokens(self) -> tuple[str, ...]:
        """Return the tokens with which a text in the chat template starts, with its BOS token or without."""
        ids = self.tokenizer.encode(self.template.probe([QUESTION_MESSAGE]), add_special_tokens=False)
        texts = [self.tokenizer.decode([token_id]).strip() for token_id in ids[:_OPENING_TOKENS_SEARCHED]]
        visible = [text for text in texts if text]
        starts_with_bos = ids[:1] == [self.tokenizer.bos_token_id]
        return tuple(visible[:2] if starts_with_bos else visible[:1])

    def _tokenise(self, records: Sequence[Record], texts: Sequence[str], media_limits: MediaLimits) -> list[Prompt]:
        media_by_record = self._plan_media(records, media_limits)
        expanded = list(map(self._expand_media, records, texts, media_by_record))
        # A chat template writes the BOS token itself. Raw text gets it from the tokenizer.
        rows = self.encode([text for text, _ in expanded], records, special=not self.template.source)

        prompts = []
        for record, tokens, media, (_, run_lengths) in zip(records, rows, media_by_record, expanded, strict=True):
            repeats = None
            if media:
                repeats = np.ones_like(tokens)
                repeats[np.isin(tokens, self.files.banned_ids)] = run_lengths
            prompts.append(Prompt(tokens, media, repeats, self.tools(record)))
        return prompts

    def _plan_media(self, records: Sequence[Record], media_limits: MediaLimits) -> Sequence[tuple[Media, ...]]:
        """Choose the frames and the size of each record's images or videos."""
        first_with_media = next((record for record in records if record.media), None)
        if first_with_media is None:
            return [()] * len(records)
        vision = self.files.vision
        if vision is None:
            model_types = [model_type for model_type, family in FAMILIES.items() if family.vision]
            raise InputError(
                f"{first_with_media.where} has media, but model.path is a {self.files.config.model_type} model. "
                f"Use one of type {', '.join(model_types)}."
            )
        return MediaPlanner(media_limits, vision.factor, vision.temporal_patch)(records)

    def _expand_media(self, record: Record, text: str, media: Sequence[Media]) -> tuple[str, list[int]]:
        """Write out each media placeholder as the processor would, but with each run of feature tokens as one token.

        Return that text and the length of each run. A video is thousands of equal tokens, which would be slow to
        tokenise: "<start><pad><pad><pad><end>" is returned as "<start><pad><end>" and [3].
        """
        if not media:
            return text, []
        vision = self.files.vision
        pieces = text.split(vision.placeholder(media[0].kind))
        has_stray_tokens = any(token in piece for piece in pieces for token in vision.feature_tokens)
        if len(pieces) != len(media) + 1 or has_stray_tokens:
            raise InputError(f"{record.where}: data.format_prompt holds the model's own media tokens. Remove them.")
        expanded = vision.join(pieces, media)

        any_feature_token = "|".join(map(re.escape, vision.feature_tokens))
        run = re.compile(rf"({any_feature_token})\1*")
        run_lengths = [len(match[0]) // len(match[1]) for match in run.finditer(expanded)]
        return run.sub(r"\1", expanded), run_lengths


def _with_agent_start(example: Example) -> Example:
    """Add to the prompt the record that its agent gets. The prompt's own tokens only stand in for the agent's."""
    record = example.record
    start = EnvReset(schemas=(), row=_environment_row(record), seed=_read_seed(record), user_text="", separator="")
    return Example(record, replace(example.prompt, env_reset=start))


def _environment_row(record: Record) -> dict[str, Any]:
    fields = {name: value for name, value in record.fields.items() if name != "demonstration"}
    return fields | {"prompt": record.problem}


def _tool_names(schemas: Sequence[dict[str, Any]]) -> set[str]:
    return {schema["name"] for schema in schemas}


def _read_seed(record: Record) -> int | None:
    """Return the seed of the record's environment, or None for a new seed for each group."""
    is_recorded = record.ending.demonstration or teacher_calls(record) is not None
    seed = record.fields.get("seed", 0 if is_recorded else None)  # A recorded episode fits only one seed.
    if seed is None:
        return None
    match = _SEED.fullmatch(str(seed).strip())
    if match is None:
        raise InputError(f"{record.where}: its seed is {brief(seed)}. Use a whole number from 0.")
    return int(match[1])
