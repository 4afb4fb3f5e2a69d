"""Find a conversation's earlier assistant turns in its prompt, so that supervised steps can train on them too."""

from dataclasses import replace
from itertools import dropwhile
from typing import Any

import numpy as np

from orarl.algorithm.prefix_groups import common_prefix_length
from orarl.data.settings import MediaLimits
from orarl.prompts.builder import PromptBuilder
from orarl.prompts.messages import thought_of
from orarl.types import Example, Messages, Thinking, message_text

# A turn may begin with either of these by chance, but not with both.
STAND_IN_TEXTS = ("0", "8")


def earlier_turns(example: Example, prompts: PromptBuilder, media: MediaLimits) -> tuple[tuple[int, int], ...]:
    """Return the start and end, in the prompt's `tokens`, of each earlier turn that carries loss.

    Chat templates rewrite earlier turns, so a turn's text cannot be searched for. It starts where the tokens begin to
    change if the turn is replaced, and it ends with the next EOS token.

    Two kinds of turn are left out. One precedes an image or a video, which only a prompt can hold. The other had a
    thought that the template dropped, so it would teach a model that thinks to skip thinking.
    """
    record = example.record
    tokens = example.prompt.tokens
    files = prompts.files
    assert isinstance(record.problem, list)
    turn_ends = np.flatnonzero(np.isin(tokens, files.eos_ids)) + 1
    last_media_token = np.flatnonzero(np.isin(tokens, files.banned_ids)).max(initial=0)

    spans = []
    for index in record.ending.supervised_turns:
        variants = [replace(record, problem=_replace_turn(record.problem, index, text)) for text in STAND_IN_TEXTS]
        variant_ids = [prompt.tokens for prompt in prompts.build(variants, media)]
        start = common_prefix_length([tokens, *variant_ids])
        later_ends = turn_ends[turn_ends > start]
        if start <= last_media_token or len(later_ends) == 0:
            continue
        end = int(later_ends[0])
        if prompts.turns.around_thought:
            rendered_turn = files.codec.decode(tokens[start:end].tolist())
            if _drops_thought(record.problem[index], rendered_turn):
                continue
        spans.append((start, end))
    return tuple(spans)


def _replace_turn(messages: Messages, index: int, text: str) -> Messages:
    """Put `text` in place of a turn. What follows from its calls goes too, since a result needs its call."""
    later = messages[index + 1 :]
    if "tool_calls" in messages[index]:
        later = list(dropwhile(lambda message: message["role"] in ("tool", "assistant"), later))
    return [*messages[:index], {"role": "assistant", "content": text}, *later]


def _drops_thought(message: dict[str, Any], rendered_turn: str) -> bool:
    """Say whether the message has a thought that its rendered text lacks, apart from white space."""
    inline_thought, _ = Thinking().split(message_text(message))
    thought = thought_of(message) or inline_thought or ""
    return "".join(thought.split()) not in "".join(rendered_turn.split())
