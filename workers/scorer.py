"""Run a policy over a rank's rows, one micro-batch at a time. The actor and the frozen models are both scorers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch.distributed import ReduceOp

from orarl.batch import token_lists
from orarl.runtime.grouping import group_rows
from orarl.types import Prompt
from orarl.workers.microbatches import Budget, MicroBatch, plan_micro_batches, prefix_savings
from orarl.workers.model.head import Distribution, Entropy, Scores
from orarl.workers.model.packing import Segment
from orarl.workers.model.policy import ResponseGroup
from orarl.workers.model.transfer import to_device
from orarl.workers.weights import Weights

if TYPE_CHECKING:
    from verl import DataProto

# What a rank computes when it has no rows left, so that it still takes part in the other ranks' collectives.
DUMMY_GROUP = ResponseGroup(Prompt(np.zeros(1, dtype=np.int32)), [[0, 0]])


class Scorer:
    """A model that gives the log-probs of rows, as many at a time as its token budget allows."""

    def __init__(self, weights: Weights, distribution: Distribution, budget: Budget) -> None:
        self.weights = weights
        self.distribution = distribution
        self.budget = budget

    @torch.no_grad()
    def log_probs(self, data: DataProto, entropy: bool = False) -> Scores:  # each [B, R], on the host
        """Score all rows without gradients. The entropy is exact if it is asked for, and else the sample estimate."""
        result = Scores._make(torch.zeros(data.batch["responses"].shape) for _ in Scores._fields)
        for rows, scores in self.score_micro_batches(data, Entropy.EXACT if entropy else Entropy.SAMPLE):
            for column, values in zip(result, scores, strict=True):
                column[rows, : values.shape[1]] = values[: len(rows)].cpu()
        self.weights.release()
        return result

    def score_micro_batches(
        self,
        data: DataProto,
        entropy: Entropy,
        prefilled: Mapping[Prompt, Segment] | None = None,  # the prompts that are already prefilled
        whole_groups: bool = False,  # whether every group must stay in one micro-batch
        masked: bool = False,  # whether the scores of tokens outside `response_mask` may be left at 0
    ) -> Iterator[tuple[list[int], Scores]]:
        """Yield each micro-batch's rows, and their scores as [rows, longest response].

        All ranks yield equally often. A micro-batch that only keeps this rank in step has no rows, and dummy scores.
        """
        prefilled = prefilled or {}
        prompts = data.non_tensor_batch["prompt"]
        responses = token_lists(data)
        response_media = data.non_tensor_batch.get("response_media", [()] * len(data))
        score_masks = data.batch["response_mask" if masked else "attention_mask"].tolist()

        micro_batches = self._plan_micro_batches(data, responses, prefilled, whole_groups)
        for index, micro_batch in enumerate(micro_batches):
            self.weights.begin_micro_batch(is_last=index == len(micro_batches) - 1)
            # A group says which rows are compared. What rows share is up to their prompts, whatever their groups.
            rows_by_prompt: dict[Prompt, list[int]] = {}
            for rows in micro_batch.values():
                for row in rows:
                    rows_by_prompt.setdefault(prompts[row], []).append(row)

            groups = []
            scored_rows = []
            for prompt, rows in rows_by_prompt.items():
                group = ResponseGroup(
                    prompt,
                    responses=[responses[row] for row in rows],
                    prefill=prefilled.get(prompt),
                    media=[response_media[row] or () for row in rows],
                    score_masks=[score_masks[row][: len(responses[row])] for row in rows],
                )
                groups.append(group)
                scored_rows += rows
            yield scored_rows, self._score_as_rows(groups or [DUMMY_GROUP], entropy)

    def _plan_micro_batches(
        self,
        data: DataProto,
        responses: Sequence[Sequence[int]],
        prefilled: Mapping[Prompt, Segment],
        whole_groups: bool,
    ) -> list[MicroBatch]:
        """Cut the rows into micro-batches, and add empty ones until there are as many as on the busiest rank."""
        shares_prefix = self.weights.policy.shares_prefix
        prompts = data.non_tensor_batch["prompt"]
        uids = data.non_tensor_batch["uid"]
        # An agent's group has many prompts. Planned one by one, those that share a context end up side by side.
        groups = group_rows(uids if whole_groups else zip(uids, prompts, strict=True))
        first_prompts = [prompts[rows[0]] for rows in groups.values()]
        savings_by_prompt = prefix_savings([prompt for prompt in first_prompts if prompt not in prefilled], self.budget)

        prompt_tokens = {}
        savings_by_uid = {}
        for uid, rows in groups.items():
            group_prompts = set(prompts[rows])  # one, unless a stage has given some rows another prompt
            lengths = [prompt.length for prompt in group_prompts if prompt not in prefilled]
            prompt_tokens[uid] = sum(lengths) if shares_prefix else max(lengths)
            if len(group_prompts) == 1 and lengths:
                savings_by_uid[uid] = savings_by_prompt[prompts[rows[0]]]

        micro_batches = plan_micro_batches(
            groups,
            prompt_tokens,
            response_tokens=[len(response) for response in responses],
            budget=self.budget,
            shared=shares_prefix,
            whole_groups=whole_groups,
            savings_by_uid=savings_by_uid,
        )
        count_on_busiest_rank = int(self.weights.reduce(len(micro_batches), ReduceOp.MAX))
        while len(micro_batches) < count_on_busiest_rank:
            micro_batches.append({})
        return micro_batches

    def _score_as_rows(
        self, groups: Sequence[ResponseGroup], entropy: Entropy
    ) -> Scores:  # each [rows, longest response]
        """Run one forward pass, and lay its flat scores out as rows that are padded with 0."""
        policy = self.weights.policy
        lengths = torch.tensor([len(response) for group in groups for response in group.responses])
        is_token = torch.arange(int(lengths.max())) < lengths[:, None]
        cells = to_device(is_token.flatten().nonzero()[:, 0], policy.device)
        scores = policy.score(groups, self.distribution, entropy)
        return scores.map(
            lambda values: values.new_zeros(is_token.numel()).index_copy(0, cells, values).view(is_token.shape)
        )
