"""Cut a rank's rows into micro-batches by a token budget, for gradient accumulation."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from orarl.algorithm.prefix_groups import find_prefix_groups
from orarl.types import Prompt

MicroBatch = dict[Hashable, list[int]]  # rows, by the id of their group


class Budget(NamedTuple):
    """How many tokens a micro-batch may have."""

    tokens: int  # the usual limit
    max_tokens: int  # the limit for a micro-batch with a long prompt
    shared_prefix_cost: float = (
        1.0  # the cost of a shared prefix's token to each further prompt, which holds only its KV cache
    )

    def limit_for(self, prompt_tokens: int) -> int:
        """Return the limit for a packed micro-batch with a prompt of this length.

        Each part of a split group pays for the prompt again. So a long prompt gets room for as many response tokens as
        it has itself, and is not computed twice for the sake of a few.
        """
        return max(self.tokens, min(self.max_tokens, 2 * prompt_tokens))


class PrefixSaving(NamedTuple):
    """What a prompt saves in a micro-batch that already has another prompt of its prefix group."""

    prefix_group: int  # the group's index
    tokens: int


def prefix_savings(prompts: Iterable[Prompt], budget: Budget) -> dict[Prompt, PrefixSaving]:
    """Map each prompt to its prefix group and the tokens that it saves there. Members of a group are adjacent."""
    result = {}
    for index, group in enumerate(find_prefix_groups(prompts)):
        saved_tokens = int(group.prefix_length * (1 - budget.shared_prefix_cost))
        for prompt in group.prompts:
            result[prompt] = PrefixSaving(index, saved_tokens)
    return result


def plan_micro_batches(
    groups: Mapping[Hashable, list[int]],
    prompt_tokens: Mapping[Hashable, int],
    response_tokens: Sequence[int],
    *,
    budget: Budget,
    shared: bool,
    whole_groups: bool,
    savings_by_uid: Mapping[Hashable, PrefixSaving] | None = None,
) -> list[MicroBatch]:
    """Fill micro-batches greedily, and return them. Every row is in exactly one.

    `groups` has each group's rows, `prompt_tokens` each group's prompt length, and `response_tokens` each row's length.
    Rows are counted as packed if they share prefixes, and else as padded. A group is split only if it alone is over
    budget, and never with `whole_groups`. `savings_by_uid` covers the groups whose prompts must be computed.
    """
    costs = _Costs(prompt_tokens, response_tokens, savings_by_uid=savings_by_uid or {}, packed=shared)
    micro_batches: list[MicroBatch] = []
    for uid in sorted(groups, key=costs.prefix_group_of):
        group_limit = budget.limit_for(prompt_tokens[uid]) if shared else budget.tokens
        parts = [list(groups[uid])] if whole_groups else _split_group(uid, groups[uid], costs, group_limit)
        for rows in parts:
            if micro_batches and uid not in micro_batches[-1]:
                last = micro_batches[-1]
                # Questions on one long document get the same room as the responses to one long prompt.
                limit = group_limit if costs.shares_prefix_with_all(uid, last) else budget.tokens
                if costs.count_tokens(last | {uid: rows}) <= limit:
                    last[uid] = rows
                    continue
            micro_batches.append({uid: rows})
    return micro_batches


@dataclass(frozen=True)
class _Costs:
    """The lengths from which a micro-batch's tokens are counted."""

    prompt_tokens: Mapping[Hashable, int]
    response_tokens: Sequence[int]
    savings_by_uid: Mapping[Hashable, PrefixSaving]
    packed: bool

    def prefix_group_of(self, uid: Hashable) -> int:
        """Return the index of a group's prefix group, or -1 if it has none."""
        saving = self.savings_by_uid.get(uid)
        return -1 if saving is None else saving.prefix_group

    def shares_prefix_with_all(self, uid: Hashable, micro_batch: MicroBatch) -> bool:
        """Return whether a group is of the same prefix group as every group in the micro-batch."""
        if uid not in self.savings_by_uid:
            return False
        return all(self.prefix_group_of(other) == self.prefix_group_of(uid) for other in micro_batch)

    def count_tokens(self, micro_batch: MicroBatch) -> int:
        """Return the tokens that a forward pass over the micro-batch holds."""
        return self._count_packed(micro_batch) if self.packed else self._count_padded(micro_batch)

    def _count_packed(self, micro_batch: MicroBatch) -> int:
        total = 0
        prefix_groups_seen = set()
        for uid, rows in micro_batch.items():
            total += self.prompt_tokens[uid] + sum(self.response_tokens[row] for row in rows)
            saving = self.savings_by_uid.get(uid)
            if saving is not None:
                if saving.prefix_group in prefix_groups_seen:
                    total -= saving.tokens
                prefix_groups_seen.add(saving.prefix_group)
        return total

    def _count_padded(self, micro_batch: MicroBatch) -> int:
        lengths = []
        for uid, rows in micro_batch.items():
            lengths += [self.prompt_tokens[uid] + self.response_tokens[row] for row in rows]
        return len(lengths) * max(lengths)


def _split_group(uid: Hashable, rows: list[int], costs: _Costs, limit: int) -> list[list[int]]:
    """Cut a group's rows into parts of at most `limit` tokens. A row that alone is over the limit is its own part."""
    parts: list[list[int]] = [[]]
    for row in rows:
        if parts[-1] and costs.count_tokens({uid: [*parts[-1], row]}) > limit:
            parts.append([])
        parts[-1].append(row)
    return parts
