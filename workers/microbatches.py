"""Cut a rank's rows into forward passes by token budget."""

from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple


class Budget(NamedTuple):
    """The tokens of a pass."""

    tokens: int
    most: int  # of one that has a long prompt


def plan(
    groups: Mapping[Hashable, list[int]],
    prompt_tokens: Mapping[Hashable, int],
    response_tokens: Sequence[int],
    *,
    budget: Budget,
    shared: bool,
    whole_groups: bool,
) -> list[dict[Hashable, list[int]]]:
    """For each pass, its rows by group. A group is split only if it alone is over budget and the loss allows that."""

    def cost(batch: Mapping[Hashable, list[int]]) -> int:
        if shared:
            return sum(prompt_tokens[uid] + sum(response_tokens[row] for row in rows) for uid, rows in batch.items())
        lengths = [prompt_tokens[uid] + response_tokens[row] for uid, rows in batch.items() for row in rows]
        return len(lengths) * max(lengths)

    batches: list[dict[Hashable, list[int]]] = []
    for uid, rows in groups.items():
        pieces: list[list[int]] = [[]]
        # Every piece pays for the prompt again, so a long prompt is not split over a few response tokens.
        limit = max(budget.tokens, min(budget.most, 2 * prompt_tokens[uid]) * shared)
        for row in rows:
            if pieces[-1] and not whole_groups and cost({uid: [*pieces[-1], row]}) > limit:
                pieces.append([])
            pieces[-1].append(row)
        for piece in pieces:
            if not batches or uid in batches[-1] or cost(batches[-1] | {uid: piece}) > budget.tokens:
                batches.append({})
            batches[-1][uid] = piece
    return batches
