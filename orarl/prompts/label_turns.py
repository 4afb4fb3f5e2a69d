"""Write a label as the assistant turn that follows its prompt, as the model's chat template would."""

from collections import Counter
from typing import Any

import jinja2

from orarl.models.tool_calls import as_call
from orarl.models.turns import with_thought
from orarl.prompts.builder import PromptBuilder
from orarl.prompts.messages import thought_of, without_thought
from orarl.types import THINK, Example, Record, Thinking, message_text


class TurnWriter:
    """Writes the text of an oracle's turns. What it takes and what it returns is escaped text.

    Its methods raise `ValueError` if a turn cannot be written, as when the user must say what becomes of a thought.
    """

    def __init__(self, prompts: PromptBuilder) -> None:
        self.turns = prompts.turns
        self.codec = prompts.files.codec
        self.dialogue = prompts.dialogue
        self.thinking_is_configured = "enable_thinking" in prompts.config.chat_template_kwargs
        self.thoughts_left_out = 0

    def write_turn(self, example: Example, text: str, thought: str | None = None) -> str:
        """Return a turn up to its EOS token. A thought may be given beside `text`, or in `<think>` tags inside it."""
        record = example.record
        turns = self.turns
        if record.ending.assistant_prefill:
            return self._after_prefill(record, text) + turns.ending

        inline_thought = None
        final_text = text
        if THINK[1] in text:
            inline_thought, final_text = Thinking().split(text)
        if record.thinking.opened and not turns.opened:  # A preformatted prompt has opened the thought.
            thought = inline_thought or thought or ""
            return f"{thought}\n{turns.tags[1]}\n\n{final_text}{turns.ending}"

        if inline_thought is not None and self._writes_tags_as_text(example):
            return turns.write(text, thought) + turns.ending
        return turns.write(final_text, self._keep_thought(inline_thought or thought)) + turns.ending

    def write_episode_turn(self, example: Example, message: dict[str, Any]) -> str:
        """Return a turn of an episode, with any calls in the model's call format."""
        calls = [as_call(call) for call in message.get("tool_calls", ())]
        if calls and self.dialogue.template_calls:
            try:
                return self.call(message)
            except jinja2.TemplateError as error:
                raise ValueError(f"the chat template refuses one of its turns: {error}") from error
        written_calls = "".join(map(self.dialogue.calls.write, calls))
        return self.write_turn(example, message_text(message) + written_calls, thought_of(message))

    def call(self, message: dict[str, Any]) -> str:
        """Return a turn with calls as the chat template writes it, through its EOS token if it has one."""
        thought = self._keep_thought(thought_of(message))
        message = without_thought(message) | {"content": message_text(message)}
        if thought:
            message = with_thought(message, thought)
        text = self.turns.write_message(message)
        call_counts = Counter(as_call(call).name for call in message["tool_calls"])
        if any(text.count(name) < count for name, count in call_counts.items()):
            raise ValueError("the chat template leaves out one of its calls. Give each call a turn of its own")
        return text

    def _writes_tags_as_text(self, example: Example) -> bool:
        """Say whether the model writes `<think>` like any other text, since the template has no place for a thought."""
        if self.turns.around_thought:
            return False
        prompt_asks_for_tags = example.prompt.is_multi_turn or THINK[0] in example.record.prompt_text
        return prompt_asks_for_tags or not self.turns.thinks_when_asked

    def _keep_thought(self, thought: str | None) -> str | None:
        """Return the thought if the template has a place for it. Otherwise count it as left out."""
        if not thought or self.turns.around_thought:
            return thought
        if self.turns.thinks_when_asked and not self.thinking_is_configured:
            raise ValueError(
                "it has reasoning, and thinking is off. Set data.chat_template_kwargs.enable_thinking to true, or to "
                "false to leave the reasoning out"
            )
        self.thoughts_left_out += 1
        return None

    def _after_prefill(self, record: Record, text: str) -> str:
        """Return what the model must still write of a label, after the record's assistant prefill."""
        prefill = self.codec.escape(record.ending.assistant_prefill)
        if text.startswith(prefill):
            return text.removeprefix(prefill)
        if record.thinking.opened:
            thought, final_text = Thinking().split(text)
            closing = self.turns.around_thought[1] if self.turns.around_thought else self.turns.tags[1]
            return f"{thought or ''}{closing}{final_text}"
        return text if prefill[-1].isspace() else f" {text}"
