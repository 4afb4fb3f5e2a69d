"""The actor: one optimiser step on a rank's rows."""

from __future__ import annotations

import math
from collections import Counter
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from orarl.algorithm.importance import Importance
from orarl.algorithm.losses import token_kl
from orarl.algorithm.objective import LossInputs, LossOutputs, Objective
from orarl.batch import Metrics, is_per_token, oracle_rows, sampled_tokens
from orarl.workers.model.head import Distribution, Entropy, Scores
from orarl.workers.prefills import PrefillCache
from orarl.workers.scorer import Scorer
from orarl.workers.settings import ActorConfig
from orarl.workers.weights import Weights
from orarl.workers.weights.optimizer import Optimizer

if TYPE_CHECKING:
    from verl import DataProto

IMPORTANCE_CAP = 2.0


class Actor(Scorer):
    """The policy that trains. `other_sampler` says that its rows come from another engine, or from older weights."""

    def __init__(
        self,
        weights: Weights,
        distribution: Distribution,
        settings: ActorConfig,
        objective: Objective,
        prefills: PrefillCache,
        *,
        exact_entropy: bool,
        other_sampler: bool,
    ) -> None:
        super().__init__(weights, distribution, settings.micro_batch_tokens)
        self.optimizer, self.prefills = Optimizer(weights, settings), prefills
        self.logged_entropy = Entropy.EXACT if exact_entropy else Entropy.SAMPLE
        cap, bounds = settings.importance_cap, settings.importance_bounds
        if cap is None:
            differs = other_sampler or weights.dtype != torch.float32
            cap = IMPORTANCE_CAP if differs and objective.importance_weighted else 0.0
        self.importance = Importance(cap, bounds) if cap or bounds else None
        self.log_vocabulary = math.log(weights.policy.vocabulary - len(distribution.banned))
        self.aim(objective)

    def aim(self, objective: Objective) -> None:
        """Minimise this from now on."""
        self.objective = objective
        self.entropy = Entropy.TRAINED if "entropy" in objective.columns else self.logged_entropy

    def update(self, data: DataProto, lr: float) -> Metrics:
        """One optimiser step. All metrics but the gradient norm are this rank's share of a sum."""
        metrics = self.backward(data)
        return metrics | {"actor/grad_norm": self.optimizer.step(lr)}

    def backward(self, data: DataProto) -> Metrics:
        """Gather the gradient. It flows into the kept prefills last, once for each of their passes."""
        prefills = self.prefills.take()
        leaves = {prompt: segment.detached() for prefill in prefills for prompt, segment in prefill.items()}
        sums: Counter[str] = Counter()
        sampled = sampled_tokens(data)
        for rows, scores in self._passes(data, self.entropy, leaves, self.objective.whole_groups):
            loss, metrics = self._loss(data, rows, scores, sampled) if rows else (scores.log_probs.sum() * 0, {})
            loss.backward()
            sums.update({name: torch.as_tensor(value).detach() for name, value in metrics.items()})
        for prefill in prefills:
            outputs = [tensor for segment in prefill.values() for tensor in segment.tensors()]
            grads = [tensor.grad for prompt in prefill for tensor in leaves[prompt].tensors()]
            if used := [(output, grad) for output, grad in zip(outputs, grads, strict=True) if grad is not None]:
                torch.autograd.backward([output for output, _ in used], [grad for _, grad in used])
        return {name: float(value) for name, value in sums.items()}

    def _loss(self, data: DataProto, rows: list[int], scores: Scores, sampled: Tensor) -> LossOutputs:
        inputs = self._inputs(data, rows, scores)
        columns, sampled = inputs.columns, sampled[rows, : scores.log_probs.shape[1]].to(scores.log_probs.device)

        def sampled_mean(values: Tensor) -> Tensor:
            return values.where(sampled, 0).sum() / max(1, inputs.meta["total_policy_tokens"])

        entropy, importance = inputs.token_mean(scores.entropy), None
        metrics = {"actor/entropy": entropy, "actor/entropy_norm": entropy / self.log_vocabulary}
        if "ref_log_probs" in columns:
            metrics["actor/kl"] = sampled_mean(token_kl(scores.log_probs.detach(), columns["ref_log_probs"]))
        if "rollout_log_probs" in columns:
            gap = columns.get("old_top_p_log_probs", scores.top_p_log_probs) - columns["rollout_log_probs"]
            metrics["rollout/logprob_gap"] = sampled_mean(gap.abs())
            if self.importance:
                importance = self.importance(gap).where(sampled, 1)
                metrics["rollout/importance_weight"] = sampled_mean(importance)
                metrics["rollout/importance_masked_share"] = sampled_mean((importance == 0).float())
        loss, reported = self.objective(inputs, importance)
        return loss, metrics | {"actor/loss": loss} | reported

    def _inputs(self, data: DataProto, rows: list[int], scores: Scores) -> LossInputs:
        device, width, meta = scores.log_probs.device, scores.log_probs.shape[1], data.meta_info
        columns = {
            name: (column[rows, :width] if is_per_token(column, data.batch["responses"]) else column[rows]).to(device)
            for name, column in data.batch.items()
        }
        return LossInputs(
            log_probs=scores.log_probs,
            old_log_probs=columns.get("old_log_probs", scores.log_probs.detach()),
            advantages=columns.get("advantages", torch.zeros_like(scores.log_probs)),
            response_mask=columns["response_mask"].bool(),
            is_oracle=torch.from_numpy(oracle_rows(data)[rows]).to(device),
            group=torch.from_numpy(np.unique(data.non_tensor_batch["uid"][rows], return_inverse=True)[1]).to(device),
            columns=columns | {"entropy": scores.entropy} if self.entropy is Entropy.TRAINED else columns,
            total_tokens=meta["total_tokens"],
            total_rows=meta["total_rows"],
            total_groups=meta["total_groups"],
            meta=meta,
        )
