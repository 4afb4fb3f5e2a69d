"""The actor: log-probs of a rank's rows, and one optimiser step on them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.distributed import ReduceOp

from orarl.algorithm.groups import group_rows
from orarl.algorithm.losses import ROW_WISE_LOSSES, LossInputs, build_loss, token_kl
from orarl.batch import Metrics, oracle_rows, token_lists
from orarl.config.schema import Config
from orarl.data.types import Prompt
from orarl.workers import microbatches
from orarl.workers.model.head import Distribution, Entropy, Scores
from orarl.workers.model.optimizer import Optimizer
from orarl.workers.model.packing import Segment
from orarl.workers.model.policy import Group
from orarl.workers.model.weights import Weights

if TYPE_CHECKING:
    from verl import DataProto

IMPORTANCE_CAP = 2.0
FILLER = Group(Prompt(np.zeros(1, dtype=np.int32)), [[0, 0]])


class Scorer:
    """Runs a policy over a rank's rows, in as many passes as the busiest rank makes."""

    def __init__(self, weights: Weights, config: Config, distribution: Distribution) -> None:
        self.weights, self.config, self.distribution = weights, config, distribution

    @torch.no_grad()
    def log_probs(self, data: DataProto, entropy: bool = False) -> Scores:  # each [B, R], on the host
        result = Scores(*(torch.zeros(data.batch["responses"].shape) for _ in Scores._fields))
        for rows, scores in self._passes(data, Entropy.EXACT if entropy else Entropy.SAMPLE):
            for column, values in zip(result, scores, strict=True):
                column[rows, : values.shape[1]] = values[: len(rows)].cpu()
        self.weights.release()
        return result

    def _passes(
        self, data: DataProto, entropy: Entropy, encoded: Mapping[Hashable, Segment] | None = None, whole: bool = False
    ) -> Iterator[tuple[list[int], Scores]]:
        """Each pass's rows and their scores [rows, longest]. A pass that only keeps ranks in step has no rows."""
        policy, encoded = self.weights.policy, encoded or {}
        groups, responses = group_rows(data.non_tensor_batch["uid"]), token_lists(data)
        prompts = {uid: data.non_tensor_batch["prompt"][rows[0]] for uid, rows in groups.items()}
        passes = microbatches.plan(
            groups,
            {uid: 0 if uid in encoded else prompt.length for uid, prompt in prompts.items()},
            [len(response) for response in responses],
            budget=self.config.actor.micro_batch_tokens,
            shared=policy.shares_prefix,
            whole_groups=whole,
        )
        passes += [{}] * (int(self.weights.reduce(len(passes), ReduceOp.MAX)) - len(passes))
        for batch in passes:
            work = [Group(prompts[u], [responses[row] for row in rows], encoded.get(u)) for u, rows in batch.items()]
            work = work or [FILLER]
            lengths = torch.tensor([len(response) for group in work for response in group.responses])
            real = (torch.arange(int(lengths.max())) < lengths[:, None]).to(policy.device)
            flat = policy.score(work, self.distribution, entropy)
            padded = (values.new_zeros(real.shape).masked_scatter(real, values) for values in flat)
            yield [row for rows in batch.values() for row in rows], Scores(*padded)


class Actor(Scorer):
    def __init__(self, weights: Weights, config: Config, distribution: Distribution) -> None:
        super().__init__(weights, config, distribution)
        self.optimizer = Optimizer(weights, config.actor)
        self.loss = build_loss(config)
        self.importance_cap = config.actor.importance_cap
        if self.importance_cap is None:
            differs = config.rollout.name == "vllm" or config.workers.sampler_ranks or weights.dtype != torch.float32
            self.importance_cap = IMPORTANCE_CAP if differs else 0.0
        self.log_vocabulary = math.log(weights.policy.vocabulary - len(distribution.banned))

    def update(self, data: DataProto, lr: float, prefills: Sequence[Mapping[Hashable, Segment]] = ()) -> Metrics:
        """One optimiser step. All metrics but the gradient norm are this rank's share of a sum."""
        metrics = self.backward(data, prefills)
        return metrics | {"actor/grad_norm": self.optimizer.step(lr)}

    def backward(self, data: DataProto, prefills: Sequence[Mapping[Hashable, Segment]] = ()) -> Metrics:
        """Gather the gradient. Each of `prefills` is one sampling pass that kept its graph, and serves again here."""
        leaves = {uid: segment.detached() for prefill in prefills for uid, segment in prefill.items()}
        exact = self.config.entropy.mode == "exact" or self.config.entropy.loss_coef > 0
        entropy = Entropy.EXACT if exact else Entropy.SAMPLE
        entropy = Entropy.TRAINED if data.meta_info.get("entropy_coef") else entropy
        whole = self.config.algorithm.loss not in ROW_WISE_LOSSES
        sums: Counter[str] = Counter()
        for rows, scores in self._passes(data, entropy, leaves, whole):
            loss, metrics = self._objective(data, rows, scores) if rows else (scores.log_probs.sum() * 0, {})
            loss.backward()
            sums.update({name: torch.as_tensor(value).detach() for name, value in metrics.items()})
        for prefill in prefills:
            pairs = [
                pair for uid in prefill for pair in zip(prefill[uid].tensors(), leaves[uid].tensors(), strict=True)
            ]
            if used := [(output, leaf.grad) for output, leaf in pairs if leaf.grad is not None]:
                torch.autograd.backward([output for output, _ in used], [grad for _, grad in used])
        return {name: float(value) for name, value in sums.items()}

    def _objective(self, data: DataProto, rows: list[int], scores: Scores) -> tuple[Tensor, dict[str, Any]]:
        device, width, meta = scores.log_probs.device, scores.log_probs.shape[1], data.meta_info
        shape = data.batch["responses"].shape
        columns = {
            name: (column[rows, :width] if column.shape == shape else column[rows]).to(device)
            for name, column in data.batch.items()
        }
        mask, is_oracle = columns["response_mask"].bool(), torch.from_numpy(oracle_rows(data)[rows]).to(device)
        sampled = mask & ~is_oracle[:, None]

        def sampled_mean(values: Tensor) -> Tensor:
            return values.where(sampled, 0).sum() / max(1, meta["total_policy_tokens"])

        advantages, metrics = columns.get("advantages", torch.zeros_like(scores.log_probs)), {}
        if "rollout_log_probs" in columns:
            gap = columns.get("old_top_p_log_probs", scores.top_p_log_probs) - columns["rollout_log_probs"]
            metrics["rollout/logprob_gap"] = sampled_mean(gap.abs())
            if cap := self.importance_cap:
                importance = gap.clamp(-20, 20).exp().clamp(max=cap).where(sampled, 1)
                advantages = advantages * importance  # the same as weighting each token's loss
                metrics["rollout/importance_weight"] = sampled_mean(importance)

        inputs = LossInputs(
            log_probs=scores.log_probs,
            old_log_probs=columns.get("old_log_probs", scores.log_probs.detach()),
            advantages=advantages,
            response_mask=mask,
            is_oracle=is_oracle,
            group=torch.from_numpy(np.unique(data.non_tensor_batch["uid"][rows], return_inverse=True)[1]).to(device),
            columns=columns,
            total_tokens=meta["total_tokens"],
            total_rows=meta["total_rows"],
            total_groups=meta["total_groups"],
        )
        result = self.loss(inputs)
        loss, reported = result if isinstance(result, tuple) else (result, {})
        loss = loss * meta.get("loss_scale", 1.0)  # for rows that were left out, as they add nothing to it

        if "ref_log_probs" in columns:
            kl = token_kl(scores.log_probs, columns["ref_log_probs"])
            metrics["actor/kl"] = sampled_mean(kl)
            if coef := meta.get("kl_coef"):
                loss = loss + coef * inputs.token_mean(kl)
        entropy = inputs.token_mean(scores.entropy)
        if coef := meta.get("entropy_coef"):
            loss = loss - coef * entropy / self.log_vocabulary
        metrics |= {"actor/loss": loss, "actor/entropy": entropy, "actor/entropy_norm": entropy / self.log_vocabulary}
        return loss, metrics | reported
