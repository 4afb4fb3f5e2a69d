"""Where a conversation's earlier replies lie in its prompt, so that supervised steps can train on them too."""

from dataclasses import replace
from itertools import dropwhile
from typing import Any

import numpy as np

from orarl.data.settings import MediaLimits
from orarl.prompts.builder import PromptBuilder
from orarl.prompts.messages import thought_of
from orarl.types import Example, Messages, Thinking, message_text


def earlier_turns(example: Example, prompts: PromptBuilder, media: MediaLimits) -> tuple[tuple[int, int], ...]:
    """The start and end of each, in the prompt's `tokens`. Only a prompt holds media, so they come after all of those.

    Templates rewrite earlier turns, so a turn starts where the tokens begin to change if it is replaced. Where the
    model thinks, a turn whose thought the template dropped is left out, as it would teach the model to skip thinking.
    """
    record, tokens, files = example.record, example.prompt.tokens, prompts.files
    assert isinstance(record.problem, list)
    ends = np.flatnonzero(np.isin(tokens, files.eos_ids)) + 1
    after_media = np.flatnonzero(np.isin(tokens, files.banned_ids)).max(initial=0)
    spans = []
    for place in record.ending.supervised_turns:
        others = prompts.build(
            [replace(record, problem=_replaced(record.problem, place, text)) for text in "08"], media
        )
        start = min(_common_length(tokens, other.tokens) for other in others)
        if start <= after_media or not (ends > start).any():
            continue
        end = int(ends[ends > start][0])
        if prompts.turns.around_thought and not _has_thought(
            record.problem[place], files.codec.decode(tokens[start:end].tolist())
        ):
            continue
        spans.append((start, end))
    return tuple(spans)


def _replaced(messages: Messages, place: int, text: str) -> Messages:
    """Put `text` in place of a turn. What follows from its calls goes too, as a result needs its call."""
    rest = messages[place + 1 :]
    if "tool_calls" in messages[place]:
        rest = list(dropwhile(lambda message: message["role"] in ("tool", "assistant"), rest))
    return [*messages[:place], {"role": "assistant", "content": text}, *rest]


def _has_thought(message: dict[str, Any], written: str) -> bool:
    """Return whether the text of a turn has the message's thought, or the message has none."""
    thought = thought_of(message) or Thinking().split(message_text(message))[0] or ""
    return "".join(thought.split()) in "".join(written.split())


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())
