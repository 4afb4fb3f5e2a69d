"""A label's text as the turn that follows its prompt, in the model's own template."""

from collections import Counter
from typing import Any

import jinja2

from orarl.models.tool_calls import as_call
from orarl.models.turns import with_thought
from orarl.prompts.builder import PromptBuilder
from orarl.prompts.messages import thought_of, without_thought
from orarl.types import THINK, Example, Record, Thinking, message_text


class ReplyWriter:
    """Its texts come and go escaped. It raises `ValueError` if the user must say what becomes of a thought."""

    def __init__(self, prompts: PromptBuilder) -> None:
        self.turns, self.codec, self.dialogue = prompts.turns, prompts.files.codec, prompts.dialogue
        self.thinking_is_chosen = "enable_thinking" in prompts.config.chat_template_kwargs
        self.thoughts_left_out = 0

    def turn(self, example: Example, text: str, thought: str | None = None) -> str:
        """Up to the token that ends it."""
        record, turns = example.record, self.turns
        inline, answer = Thinking().split(text) if THINK[1] in text else (None, text)
        if record.ending.assistant_prefill:
            return self._continued(record, text) + turns.ending
        if record.thinking.opened and not turns.opened:  # by a preformatted prompt
            return f"{inline or thought or ''}\n{turns.tags[1]}\n\n{answer}{turns.ending}"
        asked = example.prompt.is_multi_turn or THINK[0] in record.asked or not turns.thinks_when_asked
        if inline is None or turns.around_thought or not asked:  # else the model writes the tags as any other text
            text, thought = answer, self._placed(inline or thought)
        return turns.write(text, thought) + turns.ending

    def acted(self, example: Example, message: dict[str, Any]) -> str:
        """A turn of an episode, with any calls in the model's own form."""
        text, calls = message_text(message), list(map(as_call, message.get("tool_calls", ())))
        if not (calls and self.dialogue.template_calls):
            return self.turn(example, text + "".join(map(self.dialogue.calls.write, calls)), thought_of(message))
        try:
            return self.call(message)
        except jinja2.TemplateError as error:
            raise ValueError(f"the chat template refuses one of its turns: {error}") from error

    def call(self, message: dict[str, Any]) -> str:
        thought, bare = self._placed(thought_of(message)), without_thought(message) | {"content": message_text(message)}
        text = self.turns.write_message(with_thought(bare, thought) if thought else bare)
        names = Counter(as_call(call).name for call in message["tool_calls"])
        if any(text.count(name) < count for name, count in names.items()):
            raise ValueError("the chat template leaves out one of its calls. Give each call a turn of its own")
        return text

    def _placed(self, thought: str | None) -> str | None:
        if not thought or self.turns.around_thought:
            return thought
        if self.turns.thinks_when_asked and not self.thinking_is_chosen:
            raise ValueError(
                "it has reasoning, and thinking is off. Set data.chat_template_kwargs.enable_thinking to true, or to "
                "false to leave the reasoning out"
            )
        self.thoughts_left_out += 1
        return None

    def _continued(self, record: Record, text: str) -> str:
        """What is left of a label after the start that the record gives."""
        begun = self.codec.escape(record.ending.assistant_prefill)
        if text.startswith(begun):
            return text[len(begun) :]
        if record.thinking.opened:
            thought, answer = Thinking().split(text)
            closing = self.turns.around_thought[1] if self.turns.around_thought else self.turns.tags[1]
            return f"{thought or ''}{closing}{answer}"
        return text if begun[-1].isspace() else f" {text}"
