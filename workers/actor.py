"""The actor: from a rank's rows to a loss, a gradient and one optimiser step."""

from __future__ import annotations

import logging
import math
from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from orarl.algorithm.importance import Importance
from orarl.algorithm.losses import token_kl
from orarl.algorithm.objective import LossInputs, LossOutputs, Objective
from orarl.batch import Metrics, is_per_token, oracle_rows, sampled_tokens
from orarl.runtime.heap import release_memory
from orarl.types import Prompt
from orarl.workers.flops import FlopsCounter
from orarl.workers.memory.plan import MemoryPlan
from orarl.workers.microbatches import Budget
from orarl.workers.model.head import Distribution, Entropy, Scores
from orarl.workers.model.packing import Segment
from orarl.workers.model.transfer import to_device
from orarl.workers.prefills import PrefillCache
from orarl.workers.scorer import Scorer
from orarl.workers.settings import ActorConfig
from orarl.workers.weights import Weights
from orarl.workers.weights.optimizer import Optimizer

if TYPE_CHECKING:
    from verl import DataProto

logger = logging.getLogger(__name__)

DEFAULT_IMPORTANCE_CAP = 2.0


class Actor(Scorer):
    """The policy that trains. `Scorer` cuts its rows into micro-batches, and runs the model on each."""

    def __init__(
        self,
        *,
        weights: Weights,
        distribution: Distribution,
        settings: ActorConfig,
        objective: Objective,
        prefills: PrefillCache,
        flops: FlopsCounter,
        memory: MemoryPlan,
        exact_entropy: bool,
        samples_itself: bool,
    ) -> None:
        """`samples_itself` is false if the rows come from another engine, such as vLLM, or from older weights."""
        super().__init__(weights, distribution, memory.budget)
        # Under FSDP2, offloading moves the shards to the host, and the moments are made beside them.
        self.optimizer = Optimizer(weights, settings, on_host=memory.estimate.offload and not weights.sharded)
        self.prefills = prefills
        self.flops = flops
        self.logged_entropy = Entropy.EXACT if exact_entropy else Entropy.SAMPLE
        self.max_entropy = math.log(weights.policy.vocabulary - len(distribution.banned))
        matches_sampler = samples_itself and weights.dtype == torch.float32
        self.importance = _choose_importance(settings, objective, matches_sampler)
        self.set_objective(objective)

    def set_objective(self, objective: Objective) -> None:
        """Minimise this objective in all later updates."""
        self.objective = objective
        self.entropy = Entropy.TRAINED if "entropy" in objective.columns else self.logged_entropy

    def update(self, data: DataProto, lr: float) -> Metrics:
        """Take one optimiser step. Every metric but the gradient norm is this rank's share of a sum over ranks."""
        metrics = self._backward_with_retries(data)
        metrics["actor/grad_norm"] = self.optimizer.step(lr)
        if self.optimizer.loss_scale.enabled and self.weights.rank == 0:
            metrics["actor/loss_scale"] = self.optimizer.loss_scale.value
        return metrics

    @torch.enable_grad()
    def backward(self, data: DataProto) -> Metrics:
        """Accumulate the gradient of the objective over all micro-batches, and return the summed metrics.

        The rollout may have kept the autograd graph of some prompts' prefill, so that they need no second forward
        pass. Micro-batches read a detached copy of such a prompt's keys and values, which collects their gradients.
        At the end, those gradients go through the prefill's graph once. `prefills.py` has a worked example.
        """
        prefills = self.prefills.take()
        detached: dict[Prompt, Segment] = {}
        for prefill in prefills:
            detached.update({prompt: segment.detached() for prompt, segment in prefill.items()})

        is_sampled = sampled_tokens(data)  # [B, R]
        sums: Counter[str] = Counter()
        micro_batches = self.score_micro_batches(
            data,
            self.entropy,
            prefilled=detached,
            whole_groups=self.objective.whole_groups,
            masked=self.objective.masked,
        )
        for rows, scores in micro_batches:
            if not rows:  # a filler, which keeps this rank in step with FSDP2's collectives on the others
                self.weights.backward([scores.log_probs.sum() * 0])
                continue
            loss, metrics = self._loss(data, rows, scores, is_sampled)
            self.weights.backward([loss * self.optimizer.loss_scale.value])
            sums.update({name: torch.as_tensor(value).detach() for name, value in metrics.items()})

        for prefill in prefills:
            _backward_through_prefill(self.weights, prefill, detached)
        response_lengths = data.batch["attention_mask"].sum(1).tolist()
        self.flops.count(list(data.non_tensor_batch["prompt"]), response_lengths, trained=True, kept=detached)
        return _as_numbers(sums, self.weights.policy.device)

    def _loss(self, data: DataProto, rows: list[int], scores: Scores, is_sampled: Tensor) -> LossOutputs:
        """Return one micro-batch's share of the loss, and of each metric."""
        inputs = self._loss_inputs(data, rows, scores)
        columns = inputs.columns
        width = scores.log_probs.shape[1]
        is_sampled = to_device(is_sampled[rows, :width], scores.log_probs.device)

        def mean_over_sampled(values: Tensor) -> Tensor:
            return values.where(is_sampled, 0).sum() / max(1, inputs.meta["total_policy_tokens"])

        entropy = inputs.token_mean(scores.entropy)
        metrics = {"actor/entropy": entropy, "actor/entropy_norm": entropy / self.max_entropy}
        if "ref_log_probs" in columns:
            metrics["actor/kl"] = mean_over_sampled(token_kl(scores.log_probs.detach(), columns["ref_log_probs"]))

        importance_weights = None
        if "rollout_log_probs" in columns:
            # The engine reports log-probs after top-p, so the actor's are compared after top-p too.
            gap = columns.get("old_top_p_log_probs", scores.top_p_log_probs) - columns["rollout_log_probs"]
            metrics["rollout/logprob_gap"] = mean_over_sampled(gap.abs())
            if self.importance:
                importance_weights = self.importance(gap).where(is_sampled, 1)
                metrics["rollout/importance_weight"] = mean_over_sampled(importance_weights)
                metrics["rollout/importance_masked_share"] = mean_over_sampled((importance_weights == 0).float())

        loss, objective_metrics = self.objective(inputs, importance_weights)
        return loss, metrics | {"actor/loss": loss} | objective_metrics

    def _loss_inputs(self, data: DataProto, rows: list[int], scores: Scores) -> LossInputs:
        """Cut the batch's columns to one micro-batch, and move them to the device."""
        log_probs = scores.log_probs  # [rows, width]
        device = log_probs.device
        width = log_probs.shape[1]
        columns = {}
        for name, column in data.batch.items():
            values = column[rows, :width] if is_per_token(column, data.batch["responses"]) else column[rows]
            columns[name] = to_device(values, device)
        if self.entropy is Entropy.TRAINED:
            columns["entropy"] = scores.entropy

        response_mask = columns["response_mask"].bool()
        # An on-policy update has no such column, as its old log-probs are the new ones.
        old_log_probs = columns.get("old_log_probs", log_probs.detach())
        if self.objective.masked:  # the model skipped the tokens outside the mask, so their ratio is set to 1
            old_log_probs = old_log_probs.where(response_mask, log_probs.detach())
        _, group_index = np.unique(data.non_tensor_batch["uid"][rows], return_inverse=True)

        return LossInputs(
            log_probs=log_probs,
            old_log_probs=old_log_probs,
            advantages=columns.get("advantages", torch.zeros_like(log_probs)),
            response_mask=response_mask,
            is_oracle=to_device(torch.from_numpy(oracle_rows(data)[rows]), device),
            group=to_device(torch.from_numpy(group_index), device),
            columns=columns,
            total_tokens=data.meta_info["total_tokens"],
            total_rows=data.meta_info["total_rows"],
            total_groups=data.meta_info["total_groups"],
            meta=data.meta_info,
        )

    def _backward_with_retries(self, data: DataProto) -> Metrics:
        """Call `backward`. If it runs out of memory, halve the micro-batches for the rest of the run, and try again."""
        while True:
            had_prefills = bool(self.prefills.micro_batches)
            try:
                return self.backward(data)
            except torch.OutOfMemoryError:
                largest_micro_batch, longest_row = self._largest_sizes(data)
                can_shrink = had_prefills or largest_micro_batch > longest_row
                # A sharded rank cannot start again, because the others are waiting for it in a collective.
                if self.weights.sharded or not can_shrink:
                    raise
            # This is outside the `except` block, whose traceback would keep the failed attempt's tensors alive.
            tokens = max(largest_micro_batch // 2, longest_row)
            self.budget = Budget(tokens, tokens)
            self.prefills.budget_tokens = 0
            logger.warning("The update ran out of memory. It is retried with micro-batches of %d tokens.", tokens)
            self.weights.clear_gradients()
            release_memory()

    def _largest_sizes(self, data: DataProto) -> tuple[int, int]:
        """Return the tokens of the largest micro-batch that these rows may make, and of the longest row."""
        prompt_lengths = np.array([prompt.length for prompt in data.non_tensor_batch["prompt"]])
        row_lengths = prompt_lengths + data.batch["attention_mask"].sum(1).numpy()
        limit = self.budget.limit_for(prompt_lengths.max())
        return int(min(limit, row_lengths.sum())), int(row_lengths.max())


def _as_numbers(sums: Mapping[str, Any], device: torch.device) -> Metrics:
    """Read all the metrics from the device at once, so that the host waits for it only once."""
    if not sums:
        return {}
    values = torch.stack([value.reshape(()).double().to(device, non_blocking=True) for value in sums.values()])
    return dict(zip(sums, values.tolist(), strict=True))


def _choose_importance(settings: ActorConfig, objective: Objective, matches_sampler: bool) -> Importance | None:
    """Return the correction for the gap between the sampler's and the actor's probabilities, if one is needed."""
    cap = settings.importance_cap
    if cap is None:
        cap = DEFAULT_IMPORTANCE_CAP if objective.importance_weighted and not matches_sampler else 0.0
    if cap or settings.importance_bounds:
        return Importance(cap, settings.importance_bounds)
    return None


def _backward_through_prefill(
    weights: Weights, prefill: Mapping[Prompt, Segment], detached: Mapping[Prompt, Segment]
) -> None:
    """Send the gradients that the detached copies have collected through the graph of one prefill."""
    outputs = []
    gradients = []
    for prompt, segment in prefill.items():
        for output, copy in zip(segment.tensors(), detached[prompt].tensors(), strict=True):
            if copy.grad is not None:
                outputs.append(output)
                gradients.append(copy.grad)
    if outputs:
        weights.backward(outputs, gradients)
