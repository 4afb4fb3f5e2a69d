r"""Find out how a model writes its turn: what precedes its text, where a thought goes, and what ends it.

No file of a model lists these. They are read off what its chat template makes of a few made-up conversations. For
Qwen3 with thinking off, the template writes a question and its response as these four pieces:

    the question's text
    <|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n      before_response
    the response's text
    <|im_end|>\n                                                    after_response

Its generation prompt equals `before_response`, so the model writes only its text and the EOS token. With thinking on,
the generation prompt stops before `<think>`. A response without a thought must then start with the empty block, which
is its `response_prefix`.
"""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from orarl.algorithm.prefix_groups import common_prefix_length
from orarl.models.template import PROBE_QUESTION, QUESTION_MESSAGE, ChatTemplate
from orarl.models.text import TextCodec
from orarl.types import THINK, Messages, Thinking

THOUGHT_KEYS = ("reasoning_content", "reasoning", "thinking")  # Templates differ in where they look for a thought.
PROBE_RESPONSE = "an-answer-goes-here"
PROBE_THOUGHT = "a-thought-goes-here"
RESPONSE_MESSAGE = {"role": "assistant", "content": PROBE_RESPONSE}
_TAG = r"<\|?[\w:]+\|?>|\[[A-Z_]+\]"  # as in <think>, <|channel> and [THINK]


def with_thought(message: dict[str, Any], thought: str) -> dict[str, Any]:
    """Return the message with its thought under each key that a template may read."""
    return message | dict.fromkeys(THOUGHT_KEYS, thought)


def _closing_tag(tag: str) -> str:
    if re.fullmatch(r"<\|\w+>", tag):  # Gemma 4 closes <|name> with <name|>.
        return f"<{tag[2:-1]}|>"
    return f"{tag[0]}/{tag[1:]}"


class TurnFormat:
    """The text around a response. A model without a chat template has none, and `default_tags` around its thoughts."""

    def __init__(
        self, template: ChatTemplate, codec: TextCodec, eos_tokens: Iterable[str], default_tags: tuple[str, str]
    ) -> None:
        self.template = template
        self.codec = codec
        self.eos_tokens = list(eos_tokens)
        # Why the model cannot be trained with this template, if it cannot.
        self.defect: str | None = None

        # What lies between the question's text and the first token that the model samples.
        self.prompt = self._probe_after_question([], add_generation_prompt=True)
        # What lies between the question's text and that of a finished response, and what follows the response.
        finished_turn = self._probe_after_question([RESPONSE_MESSAGE])
        self.before_response, found, self.after_response = finished_turn.partition(PROBE_RESPONSE)
        if template.source and not found:
            self.defect = "its chat template does not write a response's text"

        # The two tags around a thought, as the model writes them.
        self.tags = self._find_thinking_tags() or default_tags
        # Whether the generation prompt has already opened a thought.
        self.opened = self._leaves_thought_open(self.prompt)
        # What a response has before its thought, and between that and its text. None if it has no place for a thought.
        self.around_thought = self._find_text_around_thought(self.prompt)
        # What a response without a thought has before its text.
        self.response_prefix = self._find_response_prefix()

        # The EOS token that the template ends a response with, and what lies between the response's text and it.
        written_eos_tokens = [token for token in self.eos_tokens if token in self.after_response]
        self.eos_token = min(written_eos_tokens, key=self.after_response.index, default=None)
        self.ending = self.after_response.partition(self.eos_token)[0] if self.eos_token else ""

    @cached_property
    def thinks_when_asked(self) -> bool:
        """Whether a response has a place for a thought with `enable_thinking`."""
        if self._leaves_thought_open(self._thinking_prompt):
            return True
        return self._find_text_around_thought(self._thinking_prompt, enable_thinking=True) is not None

    @cached_property
    def header(self) -> str:
        """The markers between a question and its response, up to any thinking tag."""
        markers = min(self.prompt, self.before_response, key=len)
        any_tag = "|".join(map(re.escape, self.tags))
        return re.split(any_tag, markers)[0].strip()

    @cached_property
    def decoded_tags(self) -> tuple[str, str]:
        """The thinking tags in a decoded response. Decoding would drop control tokens, so those read as `<think>`."""
        return THINK if self.codec.pattern.search("".join(self.tags)) else self.tags

    def thinking(self, preceding_text: str) -> Thinking:
        """Return how to find the thought in a response that goes on from this text."""
        opening, closing = self.decoded_tags
        return Thinking(opening, closing, opened=self._leaves_thought_open(preceding_text))

    def write(self, text: str, thought: str | None = None) -> str:
        """Return a response up to the end of its text. The thought is left out if the template has no place for one."""
        if thought and self.around_thought:
            before, after = self.around_thought
            return before + thought + after + text
        return self.response_prefix + text

    def write_message(self, message: dict[str, Any]) -> str:
        """Return a response with tool calls, which only the template can write, through its EOS token if it has one."""
        conversation = self.template.render([QUESTION_MESSAGE, message], add_generation_prompt=False)
        text = conversation.partition(PROBE_QUESTION)[2]

        # The user's turn may end with an EOS token too, so the search starts after the markers.
        start = common_prefix_length([text, self.before_response])
        ends = [text.index(token, start) + len(token) for token in self.eos_tokens if token in text[start:]]
        text = text[: min(ends)] if ends else text.removesuffix(self.after_response)
        if text.startswith(self.prompt):
            return text.removeprefix(self.prompt)

        # The template opens a finished turn in another way than a sampled one. Keep only what follows the thought.
        markers = self.before_response if self.before_response in text else self.header
        _, calls = self.thinking("").split(text.partition(markers)[2])
        return self.write(calls.lstrip(), message.get("reasoning_content"))

    def read(self, ids: Sequence[int]) -> str:
        """Decode a response whose EOS token is gone. The text has no special tokens, and nothing that `write` adds."""
        wrapping = "".join([self.response_prefix, self.ending, *self.tags])
        if not self.codec.pattern.search(wrapping):
            return self.unwrap(self.codec.decode(ids))
        # The wrapping has control tokens, so these can be dropped only after it is found.
        text = self.unwrap(self.codec.decode_all(ids))
        return self.codec.pattern.sub("", text)

    def unwrap(self, text: str) -> str:
        """Remove what the template puts around a response's text, and spell the thinking tags as `decoded_tags`."""
        opening, closing = self.tags
        prefix_is_empty_thought = closing in self.response_prefix and opening in self.prompt + self.response_prefix
        if not prefix_is_empty_thought:  # An empty thought stays, like any other thought.
            text = text.removeprefix(self.response_prefix)
        text = text.removesuffix(self.ending)
        return text.replace(opening, self.decoded_tags[0]).replace(closing, self.decoded_tags[1])

    def _probe_after_question(
        self, turns: Messages, add_generation_prompt: bool = False, **template_kwargs: Any
    ) -> str:
        """Return what the template writes after the text of a question that these turns follow."""
        text = self.template.probe([QUESTION_MESSAGE, *turns], add_generation_prompt, **template_kwargs)
        return text.partition(PROBE_QUESTION)[2]

    @cached_property
    def _thinking_prompt(self) -> str:
        return self._probe_after_question([], add_generation_prompt=True, enable_thinking=True)

    def _leaves_thought_open(self, text: str) -> bool:
        opening, closing = self.tags
        return text.rfind(opening) > text.rfind(closing)

    def _find_text_around_thought(self, generation_prompt: str, **template_kwargs: Any) -> tuple[str, str] | None:
        message = with_thought(RESPONSE_MESSAGE, PROBE_THOUGHT)
        before_text = self._probe_after_question([message], **template_kwargs).partition(PROBE_RESPONSE)[0]
        before_thought, found, after_thought = before_text.partition(PROBE_THOUGHT)
        if not found or not before_thought.startswith(generation_prompt):
            return None
        return before_thought.removeprefix(generation_prompt), after_thought

    def _find_thinking_tags(self) -> tuple[str, str] | None:
        """Find the tags in one of the three ways in which a template may show them."""
        match = re.search(rf"({_TAG})\s*$", self._thinking_prompt)
        last_prompt_tag = match[1] if match else None

        # It writes a message's thought between them. The generation prompt may hold the first.
        around = self._find_text_around_thought(self._thinking_prompt, enable_thinking=True)
        if around:
            opening = around[0].strip() or last_prompt_tag
            closing = around[1].strip()
            if opening and closing:
                return opening, closing

        # Its generation prompt opens a block that a finished turn lacks. A tag like <|assistant|> is a role's.
        if last_prompt_tag and last_prompt_tag not in self.before_response and not last_prompt_tag.endswith("|>"):
            return last_prompt_tag, _closing_tag(last_prompt_tag)

        # It cuts the block out of earlier turns.
        for tag in dict.fromkeys(re.findall(_TAG, self.template.source)):
            closing = _closing_tag(tag)
            if closing not in self.template.source:
                continue
            earlier_turn = {"role": "assistant", "content": tag + PROBE_THOUGHT + closing + PROBE_RESPONSE}
            text = self._probe_after_question([earlier_turn, QUESTION_MESSAGE], add_generation_prompt=True)
            if PROBE_RESPONSE in text and PROBE_THOUGHT not in text:
                return tag, closing
        return None

    def _find_response_prefix(self) -> str:
        """Return what a response without a thought starts with. This may also set `around_thought` or `defect`."""
        closing = self.tags[1]
        closes_any_thought = not self.opened or closing in self.before_response
        if self.before_response.startswith(self.prompt) and closes_any_thought:
            return self.before_response.removeprefix(self.prompt)

        if self.opened and not self.around_thought:
            # The template opens a thought, but never writes one. Close it with the white space that opened it.
            space = self.prompt[len(self.prompt.rstrip()) :]
            self.around_thought = ("", space + closing + space + space)
        if self.around_thought:
            return "".join(self.around_thought)

        if not self.prompt.startswith(self.before_response.rstrip()):
            self.defect = (
                f"its chat template asks for a response with {self.prompt!r}, but writes one after "
                f"{self.before_response!r}"
            )
        return ""
