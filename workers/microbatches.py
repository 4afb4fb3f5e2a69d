"""Cut a rank's rows into forward passes by token budget."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from orarl.algorithm.prefix_groups import families
from orarl.types import Prompt


class Budget(NamedTuple):
    """The tokens of a pass."""

    tokens: int
    most: int  # of one that has a long prompt
    copy: float = 1.0  # what a token of a stem costs each further prompt, which holds only its keys and values


def savings(prompts: Iterable[Prompt], budget: Budget) -> dict[Prompt, tuple[int, int]]:
    """Each prompt's family by number, and the tokens that it saves beside another of that. Kin follow each other."""
    found = enumerate(families(prompts))
    return {prompt: (number, int(stem * (1 - budget.copy))) for number, (members, stem) in found for prompt in members}


def plan(
    groups: Mapping[Hashable, list[int]],
    prompt_tokens: Mapping[Hashable, int],
    response_tokens: Sequence[int],
    *,
    budget: Budget,
    shared: bool,
    whole_groups: bool,
    kin: Mapping[Hashable, tuple[int, int]] | None = None,
) -> list[dict[Hashable, list[int]]]:
    """For each pass, its rows by group. A group is split only if it alone is over budget and the loss allows that.

    `kin` has the `savings` of the groups whose prompts are computed in the pass.
    """
    kin = kin or {}

    def cost(batch: Mapping[Hashable, list[int]]) -> int:
        if shared:
            related = [kin[uid] for uid in batch if uid in kin]
            saved = sum(tokens for _, tokens in related) - sum(dict(related).values())
            own = (prompt_tokens[uid] + sum(response_tokens[row] for row in rows) for uid, rows in batch.items())
            return sum(own) - saved
        lengths = [prompt_tokens[uid] + response_tokens[row] for uid, rows in batch.items() for row in rows]
        return len(lengths) * max(lengths)

    batches: list[dict[Hashable, list[int]]] = []
    for uid, rows in sorted(groups.items(), key=lambda pair: kin.get(pair[0], (-1,))[0]):
        pieces: list[list[int]] = [[]]
        # Every piece pays for the prompt again, so a long prompt is not split over a few response tokens.
        limit = max(budget.tokens, min(budget.most, 2 * prompt_tokens[uid]) * shared)
        for row in rows:
            if pieces[-1] and not whole_groups and cost({uid: [*pieces[-1], row]}) > limit:
                pieces.append([])
            pieces[-1].append(row)
        for piece in pieces:
            among_kin = batches and uid in kin and all(kin.get(other) == kin[uid] for other in batches[-1])
            if (
                not batches
                or uid in batches[-1]
                or cost(batches[-1] | {uid: piece}) > (limit if among_kin else budget.tokens)
            ):
                batches.append({})
            batches[-1][uid] = piece
    return batches
