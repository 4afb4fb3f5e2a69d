"""Run a policy over a rank's rows, in as many passes as the busiest rank makes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch.distributed import ReduceOp

from orarl.algorithm.groups import group_rows
from orarl.batch import token_lists
from orarl.types import Prompt
from orarl.workers import microbatches
from orarl.workers.model.head import Distribution, Entropy, Scores
from orarl.workers.model.packing import Segment
from orarl.workers.model.policy import Replies
from orarl.workers.weights import Weights

if TYPE_CHECKING:
    from verl import DataProto

FILLER = Replies(Prompt(np.zeros(1, dtype=np.int32)), [[0, 0]])


class Scorer:
    """A model that gives the log-probs of rows, as many at a time as its budget allows."""

    def __init__(self, weights: Weights, distribution: Distribution, budget: microbatches.Budget) -> None:
        self.weights, self.distribution, self.budget = weights, distribution, budget

    @torch.no_grad()
    def log_probs(self, data: DataProto, entropy: bool = False) -> Scores:  # each [B, R], on the host
        result = Scores(*(torch.zeros(data.batch["responses"].shape) for _ in Scores._fields))
        for rows, scores in self._passes(data, Entropy.EXACT if entropy else Entropy.SAMPLE):
            for column, values in zip(result, scores, strict=True):
                column[rows, : values.shape[1]] = values[: len(rows)].cpu()
        self.weights.release()
        return result

    def _passes(
        self,
        data: DataProto,
        entropy: Entropy,
        encoded: Mapping[Prompt, Segment] | None = None,
        whole: bool = False,
        masked: bool = False,
    ) -> Iterator[tuple[list[int], Scores]]:
        """Each pass's rows and their scores [rows, longest]. A pass that only keeps ranks in step has no rows.

        If `masked`, tokens that carry no loss may be left at 0.
        """
        policy, encoded = self.weights.policy, encoded or {}
        prompts, responses = data.non_tensor_batch["prompt"], token_lists(data)
        media = [own or () for own in data.non_tensor_batch.get("response_media", [()] * len(data))]
        wanted = data.batch["response_mask" if masked else "attention_mask"].tolist()
        groups = group_rows(data.non_tensor_batch["uid"])

        def prompt_tokens(rows: list[int]) -> int:
            lengths = [prompt.length for prompt in set(prompts[rows]) if prompt not in encoded]
            return sum(lengths) if policy.shares_prefix else max(lengths)

        fresh = {uid: prompts[rows[0]] for uid, rows in groups.items() if prompts[rows[0]] not in encoded}
        saved = microbatches.savings(fresh.values(), self.budget)
        passes = microbatches.plan(
            groups,
            {uid: prompt_tokens(rows) for uid, rows in groups.items()},
            [len(response) for response in responses],
            budget=self.budget,
            shared=policy.shares_prefix,
            whole_groups=whole,
            kin={uid: saved[prompt] for uid, prompt in fresh.items() if len(set(prompts[groups[uid]])) == 1},
        )
        passes += [{}] * (int(self.weights.reduce(len(passes), ReduceOp.MAX)) - len(passes))
        for batch in passes:
            # A group says which rows are compared. What they share is up to their prompts, whatever their groups.
            by_prompt: dict[Prompt, list[int]] = {}
            for row in (row for rows in batch.values() for row in rows):
                by_prompt.setdefault(prompts[row], []).append(row)
            work = [
                Replies(
                    prompt,
                    [responses[row] for row in rows],
                    encoded.get(prompt),
                    [media[row] for row in rows],
                    [wanted[row][: len(responses[row])] for row in rows],
                )
                for prompt, rows in by_prompt.items()
            ] or [FILLER]
            lengths = torch.tensor([len(response) for replies in work for response in replies.responses])
            real = (torch.arange(int(lengths.max())) < lengths[:, None]).to(policy.device)
            flat = policy.score(work, self.distribution, entropy)
            padded = (values.new_zeros(real.shape).masked_scatter(real, values) for values in flat)
            yield [row for rows in by_prompt.values() for row in rows], Scores(*padded)
