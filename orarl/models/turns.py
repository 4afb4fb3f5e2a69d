"""How a model writes its turn: what precedes the answer, the block of thought, and the ending.

None of it is listed anywhere. It is read off what the model's own template makes of a few made-up conversations.
"""

import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from os.path import commonprefix
from typing import Any

from orarl.models.template import ASKED, QUESTION, ChatTemplate
from orarl.models.text import TextCodec
from orarl.types import THINK, Thinking

ANSWER, THOUGHT = "an-answer-goes-here", "a-thought-goes-here"
REPLY = {"role": "assistant", "content": ANSWER}
_TAG = r"<\|?[\w:]+\|?>|\[[A-Z_]+\]"


def with_thought(message: dict[str, Any], thought: str) -> dict[str, Any]:
    """Under each name that templates know it by."""
    return message | dict.fromkeys(("reasoning_content", "reasoning", "thinking"), thought)


def _closing(tag: str) -> str:
    return f"<{tag[2:-1]}|>" if re.fullmatch(r"<\|\w+>", tag) else f"{tag[0]}/{tag[1:]}"


class TurnFormat:
    """The text around a reply. A model with no template has none, and the `usual` tags around its thoughts."""

    def __init__(self, template: ChatTemplate, codec: TextCodec, ends: Iterable[str], usual: tuple[str, str]) -> None:
        """`ends` are the tokens that end a reply."""
        self.template, self.codec, self.ends = template, codec, list(ends)
        self.prompt = self._after_question([], generate=True)  # from the question's end to the reply's start
        self.head, answered, self.after = self._after_question([REPLY]).partition(ANSWER)
        self.problem = None if answered or not template.source else "its chat template does not write a reply's text"
        self.tags = self._tags() or usual  # as the model writes them
        self.opened = self.leaves_open(self.prompt)
        self.around_thought = self._around_thought(self.prompt)
        self.opening = self._opening()  # of a reply that is only an answer
        self.end = min((token for token in self.ends if token in self.after), key=self.after.index, default=None)
        self.ending = self.after.partition(self.end)[0] if self.end else ""  # between the answer and that token

    def _after_question(self, turns: list[dict[str, Any]], generate: bool = False, **options: Any) -> str:
        return self.template.probe([QUESTION, *turns], generate, **options).partition(ASKED)[2]

    def _around_thought(self, prompt: str, **options: Any) -> tuple[str, str] | None:
        """What a reply to `prompt` has before a thought, and between that and the answer."""
        whole = self._after_question([with_thought(REPLY, THOUGHT)], **options).partition(ANSWER)[0]
        before, found, between = whole.partition(THOUGHT)
        return (before[len(prompt) :], between) if found and before.startswith(prompt) else None

    def _tags(self) -> tuple[str, str] | None:
        prompt = self._after_question([], generate=True, enable_thinking=True)
        last = re.search(rf"({_TAG})\s*$", prompt)
        around = self._around_thought(prompt, enable_thinking=True)
        if around and around[1].strip() and (opening := around[0].strip() or (last and last[1])):
            return opening, around[1].strip()
        if last and last[1] not in self.head and not last[1].endswith("|>"):  # a block that only the prompt opens
            return last[1], _closing(last[1])
        for tag in dict.fromkeys(re.findall(_TAG, self.template.source)):  # a block that it cuts out of earlier turns
            if _closing(tag) in self.template.source:
                thinker = {"role": "assistant", "content": tag + THOUGHT + _closing(tag) + ANSWER}
                if ANSWER in (text := self._after_question([thinker, QUESTION], True)) and THOUGHT not in text:
                    return tag, _closing(tag)
        return None

    def _opening(self) -> str:
        if self.head.startswith(self.prompt) and (self.tags[1] in self.head or not self.opened):
            return self.head[len(self.prompt) :]
        if self.opened and not self.around_thought:  # the template itself drops thoughts
            space = self.prompt[len(self.prompt.rstrip()) :]
            self.around_thought = "", space + self.tags[1] + 2 * space
        if self.around_thought:
            return "".join(self.around_thought)
        if not self.prompt.startswith(self.head.rstrip()):
            self.problem = (
                f"its chat template asks for a reply with {self.prompt!r}, but writes one after {self.head!r}"
            )
        return ""

    def leaves_open(self, text: str) -> bool:
        """Whether it ends inside a block of thought."""
        return text.rfind(self.tags[0]) > text.rfind(self.tags[1])

    @cached_property
    def thinks_when_asked(self) -> bool:
        """Whether a reply has a place for thought with `enable_thinking`."""
        prompt = self._after_question([], generate=True, enable_thinking=True)
        return self.leaves_open(prompt) or self._around_thought(prompt, enable_thinking=True) is not None

    @cached_property
    def header(self) -> str:
        """The markers between a question and its reply."""
        return re.split("|".join(map(re.escape, self.tags)), min(self.prompt, self.head, key=len))[0].strip()

    @cached_property
    def shown_tags(self) -> tuple[str, str]:
        """As a reply's text has them. Decoding would drop control tokens, so those read as `<think>`."""
        return THINK if self.codec.pattern.search("".join(self.tags)) else self.tags

    def thinking(self, begun: str) -> Thinking:
        """Of a reply that goes on from this text."""
        return Thinking(*self.shown_tags, self.leaves_open(begun))

    def write(self, answer: str, thought: str | None = None) -> str:
        """A reply up to its ending. A thought is left out where the template has no place for one."""
        if thought and self.around_thought:
            return thought.join(self.around_thought) + answer
        return self.opening + answer

    def write_message(self, message: dict[str, Any]) -> str:
        """The same for a message with calls, which only the template can write; through its end token, if any."""
        text = self.template.render([QUESTION, message], generate=False).partition(ASKED)[2]
        start = len(commonprefix([text, self.head]))
        ends = [place + len(end) for end in self.ends if (place := text.find(end, start)) >= 0]
        text = text[: min(ends)] if ends else text.removesuffix(self.after)
        if text.startswith(self.prompt):
            return text[len(self.prompt) :]
        rest = text.partition(self.head if self.head in text else self.header)[2]
        return self.write(self.thinking("").split(rest)[1].lstrip(), message.get("reasoning_content"))

    def read(self, ids: Sequence[int]) -> str:
        """A reply's text, from its ids less the last: without what `write` adds, and without special tokens."""
        if not self.codec.pattern.search("".join([self.opening, self.ending, *self.tags])):
            return self.unwrapped(self.codec.decode(ids))
        text = self.codec.tokenizer.decode(list(ids), skip_special_tokens=False, clean_up_tokenization_spaces=False)
        return self.codec.pattern.sub("", self.unwrapped(text))

    def unwrapped(self, text: str) -> str:
        empty_thought = self.tags[1] in self.opening and self.tags[0] in self.prompt + self.opening
        text = text.removeprefix("" if empty_thought else self.opening).removesuffix(self.ending)
        return text.replace(self.tags[0], self.shown_tags[0]).replace(self.tags[1], self.shown_tags[1])
