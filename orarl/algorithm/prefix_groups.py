"""Find prompts that share a long prefix, such as several questions on one document or clip."""

from collections.abc import Iterable, Sequence
from os.path import commonprefix
from typing import Any, NamedTuple

import numpy as np

from orarl.types import Media, Prompt

MIN_PREFIX_TOKENS = 32
MAX_SUFFIX_TOKENS = 4096  # attention masks grow with the square of what follows a shared prefix


class PrefixGroup(NamedTuple):
    """Prompts that start with the same tokens. That prefix holds all of their media."""

    prompts: list[Prompt]
    prefix_length: int = 0  # the tokens of the shared prefix; 0 for a prompt that is alone


def common_prefix_length(sequences: Sequence[Any]) -> int:
    """Return how many leading items one or more strings, tuples, lists or 1-D arrays have in common."""
    first = sequences[0]
    if not isinstance(first, np.ndarray):
        return len(commonprefix(sequences))

    length = len(first)
    for other in sequences[1:]:
        length = min(length, len(other))
        differences = np.flatnonzero(first[:length] != other[:length])
        if len(differences):
            length = int(differences[0])
    return length


def find_prefix_groups(prompts: Iterable[Prompt], ignored_tokens: int = 0) -> list[PrefixGroup]:
    """Split the distinct prompts into prefix groups, in the order in which each group first appears.

    A shared prefix is at least half of every prompt of its group. The first `ignored_tokens` do not count toward
    that, so that a system prompt which all prompts have does not make them one group.
    """
    first_index = {prompt: index for index, prompt in enumerate(dict.fromkeys(prompts))}
    groups: list[PrefixGroup] = []
    longest = 0  # of the prompts in the last group
    # Sorting makes neighbours of the prompts that share the most, so each is compared with only the one before it.
    for prompt in _sort_by_content(list(first_index)):
        prefix_length = _prefix_length_with(groups[-1], prompt) if groups else 0
        longest = max(longest, prompt.length)
        suffix_length = longest - prefix_length
        if (
            prefix_length - ignored_tokens >= max(MIN_PREFIX_TOKENS, suffix_length)
            and suffix_length <= MAX_SUFFIX_TOKENS
            and prefix_length >= _end_of_media(prompt)
        ):
            members = groups[-1].prompts
            members.append(prompt)
            groups[-1] = PrefixGroup(members, prefix_length)
        else:
            groups.append(PrefixGroup([prompt]))
            longest = prompt.length
    return sorted(groups, key=lambda group: min(first_index[prompt] for prompt in group.prompts))


def _sort_by_content(prompts: Sequence[Prompt]) -> list[Prompt]:
    """Sort prompts by their media, and then by their tokens."""
    media_order: dict[tuple[Media, ...], int] = {}
    for prompt in prompts:
        media_order.setdefault(prompt.media, len(media_order))
    # Big-endian bytes sort as the ids do, and are much faster to compare than lists.
    return sorted(prompts, key=lambda prompt: (media_order[prompt.media], prompt.ids.astype(">i4").tobytes()))


def _prefix_length_with(group: PrefixGroup, prompt: Prompt) -> int:
    """Return how long the group's shared prefix would be if `prompt` joined it."""
    neighbour = group.prompts[-1]
    if neighbour.media != prompt.media:
        return 0
    length = common_prefix_length([neighbour.ids, prompt.ids])
    if len(group.prompts) == 1:
        return length
    return min(length, group.prefix_length)


def _end_of_media(prompt: Prompt) -> int:
    """Return where the prompt's last media placeholder ends, or the prompt's length if that cannot be told."""
    if not prompt.media:
        return 0
    if prompt.repeats is None:
        return prompt.length
    repeated = np.flatnonzero(prompt.repeats > 1)
    if not len(repeated):
        return prompt.length
    placeholder = prompt.tokens[repeated[-1]]
    last_placeholder = np.flatnonzero(prompt.tokens == placeholder)[-1]
    return int(prompt.repeats[: last_placeholder + 1].sum())
