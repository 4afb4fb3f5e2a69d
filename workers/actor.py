"""The actor: one optimiser step on a rank's rows."""

from __future__ import annotations

import logging
import math
from collections import Counter
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from orarl.algorithm.groups import group_rows
from orarl.algorithm.importance import Importance
from orarl.algorithm.losses import token_kl
from orarl.algorithm.objective import LossInputs, LossOutputs, Objective
from orarl.batch import Metrics, is_per_token, oracle_rows, sampled_tokens
from orarl.runtime.process import release_memory
from orarl.workers.flops import FlopsCounter
from orarl.workers.memory.plan import MemoryPlan
from orarl.workers.microbatches import Budget
from orarl.workers.model.head import Distribution, Entropy, Scores
from orarl.workers.prefills import PrefillCache
from orarl.workers.scorer import Scorer
from orarl.workers.settings import ActorConfig
from orarl.workers.weights import Weights
from orarl.workers.weights.optimizer import Optimizer

if TYPE_CHECKING:
    from verl import DataProto

logger = logging.getLogger(__name__)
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
        meter: FlopsCounter,
        memory: MemoryPlan,
        *,
        exact_entropy: bool,
        other_sampler: bool,
    ) -> None:
        super().__init__(weights, distribution, memory.budget)
        self.optimizer = Optimizer(weights, settings, on_host=memory.estimate.offload and not weights.sharded)
        self.prefills, self.meter = prefills, meter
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
        while (metrics := self._backward_if_it_fits(data)) is None:
            self.weights.clear_gradients()
            release_memory()
        return metrics | {"actor/grad_norm": self.optimizer.step(lr)}

    def _backward_if_it_fits(self, data: DataProto) -> Metrics | None:
        """Otherwise halve the passes, for good. Ranks cannot, as the others would be waiting in a collective."""
        kept = bool(self.prefills.passes)
        try:
            return self.backward(data)
        except torch.OutOfMemoryError:
            prompts = np.array([prompt.length for prompt in data.non_tensor_batch["prompt"]])
            rows = prompts + data.batch["attention_mask"].sum(1).numpy()
            longest = min(max(self.budget.tokens, min(self.budget.most, 2 * prompts.max())), rows.sum())
            if self.weights.sharded or not (kept or longest > rows.max()):
                raise
        tokens = int(max(longest // 2, rows.max()))
        self.budget, self.prefills.budget_tokens = Budget(tokens, tokens), 0
        logger.warning("The update ran out of memory. It is made again, in passes of %d tokens.", tokens)
        return None

    def backward(self, data: DataProto) -> Metrics:
        """Gather the gradient. It flows into the kept prefills last, once for each of their passes."""
        prefills = self.prefills.take()
        leaves = {prompt: segment.detached() for prefill in prefills for prompt, segment in prefill.items()}
        sums: Counter[str] = Counter()
        sampled = sampled_tokens(data)
        for rows, scores in self._passes(
            data, self.entropy, leaves, self.objective.whole_groups, self.objective.masked
        ):
            loss, metrics = self._loss(data, rows, scores, sampled) if rows else (scores.log_probs.sum() * 0, {})
            loss.backward()
            sums.update({name: torch.as_tensor(value).detach() for name, value in metrics.items()})
        for prefill in prefills:
            outputs = [tensor for segment in prefill.values() for tensor in segment.tensors()]
            grads = [tensor.grad for prompt in prefill for tensor in leaves[prompt].tensors()]
            if used := [(output, grad) for output, grad in zip(outputs, grads, strict=True) if grad is not None]:
                torch.autograd.backward([output for output, _ in used], [grad for _, grad in used])
        prompts, lengths = data.non_tensor_batch["prompt"], data.batch["attention_mask"].sum(1)
        for own in group_rows(prompts).values():
            prompt = prompts[own[0]]
            self.meter.count(prompt.length, lengths[own].tolist(), trained=True, prompt_is_kept=prompt in leaves)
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
        old, mask = columns.get("old_log_probs", scores.log_probs.detach()), columns["response_mask"].bool()
        return LossInputs(
            log_probs=scores.log_probs,
            old_log_probs=old.where(mask, scores.log_probs.detach()) if self.objective.masked else old,
            advantages=columns.get("advantages", torch.zeros_like(scores.log_probs)),
            response_mask=mask,
            is_oracle=torch.from_numpy(oracle_rows(data)[rows]).to(device),
            group=torch.from_numpy(np.unique(data.non_tensor_batch["uid"][rows], return_inverse=True)[1]).to(device),
            columns=columns | {"entropy": scores.entropy} if self.entropy is Entropy.TRAINED else columns,
            total_tokens=meta["total_tokens"],
            total_rows=meta["total_rows"],
            total_groups=meta["total_groups"],
            meta=meta,
        )
