"""Find the prompts that are mostly the same: several questions on one document or clip. What they share is a stem."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from orarl.types import Prompt

LEAST_STEM = 32
LONGEST_BRANCH = 4096  # masks grow with the square of what follows a stem


class Family(NamedTuple):
    """Prompts that open with the same `stem` tokens, and so with all their media. One that is alone has none."""

    prompts: list[Prompt]
    stem: int = 0


def common_length(prompts: Sequence[Prompt]) -> int:
    first = prompts[0].ids
    for ids in (prompt.ids for prompt in prompts[1:]):
        differ = np.flatnonzero(first[: len(ids)] != ids[: len(first)])
        first = first[: differ[0] if len(differ) else len(ids)]
    return len(first)


def families(prompts: Iterable[Prompt], ignored: int = 0) -> list[Family]:
    """In the order of their first members. A stem is at least half of each prompt, past its `ignored` first tokens."""
    places = {prompt: place for place, prompt in enumerate(dict.fromkeys(prompts))}
    media = {own: number for number, own in enumerate(dict.fromkeys(prompt.media for prompt in places))}
    found: list[Family] = []
    longest = 0
    for prompt in sorted(places, key=lambda prompt: (media[prompt.media], prompt.ids.astype(">i4").tobytes())):
        last = found[-1].prompts[-1] if found else None
        stem = common_length([last, prompt]) if last and last.media == prompt.media else 0
        stem, longest = min(stem, (found[-1].stem or stem) if found else 0), max(longest, prompt.length)
        if (
            stem - ignored >= max(LEAST_STEM, longest - stem)
            and longest - stem <= LONGEST_BRANCH
            and stem >= _past_media(prompt)
        ):
            found[-1].prompts.append(prompt)
            found[-1] = found[-1]._replace(stem=stem)
        else:
            found.append(Family([prompt]))
            longest = prompt.length
    return sorted(found, key=lambda family: min(map(places.__getitem__, family.prompts)))


def _past_media(prompt: Prompt) -> int:
    """Where its last run of feature tokens ends. If that cannot be told, its length."""
    if not prompt.media:
        return 0
    if prompt.repeats is None or not len(runs := np.flatnonzero(prompt.repeats > 1)):
        return prompt.length
    return int(prompt.repeats[: np.flatnonzero(prompt.tokens == prompt.tokens[runs[-1]])[-1] + 1].sum())
