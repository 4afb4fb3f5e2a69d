"""Where a conversation's earlier replies lie in its prompt, so that supervised steps can train on them too."""

from dataclasses import replace

import numpy as np

from orarl.data.settings import MediaLimits
from orarl.prompting.prompts import PromptBuilder
from orarl.types import Example


def earlier_turns(example: Example, prompts: PromptBuilder, media: MediaLimits) -> tuple[tuple[int, int], ...]:
    """The start and end of each, in the prompt's `tokens`. Only a prompt holds media, so they come after all of those.

    Templates rewrite earlier turns, so a turn starts where the tokens begin to change if it is replaced.
    """
    record, tokens, files = example.record, example.prompt.tokens, prompts.files
    assert isinstance(record.problem, list)
    ends = np.flatnonzero(np.isin(tokens, files.eos_ids)) + 1
    after_media = np.flatnonzero(np.isin(tokens, files.banned_ids)).max(initial=0)
    spans = []
    for place in record.ending.taught:
        turns = (
            [*record.problem[:place], {"role": "assistant", "content": text}, *record.problem[place + 1 :]]
            for text in "08"
        )
        others = prompts.build([replace(record, problem=problem) for problem in turns], media)
        start = min(_common_length(tokens, other.tokens) for other in others)
        if start > after_media and (ends > start).any():
            spans.append((start, int(ends[ends > start][0])))
    return tuple(spans)


def _common_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    return int(np.append(first[:length] != second[:length], True).argmax())
