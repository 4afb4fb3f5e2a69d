"""Broadcast trained weights from the ranks that train to those that only sample, one tensor at a time."""

from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from orarl.workers.collectives import Rendezvous, side_group
from orarl.workers.weights.local import Weights
from orarl.workers.weights.sharded import ShardedWeights

SENDER = 0  # the rank of the first training rank in the side group. The samplers follow it.


class WeightSync:
    """One rank's end of the broadcast. Only the first training rank sends; the others just help it to gather."""

    def __init__(
        self, weights: Weights, rendezvous: Rendezvous, *, sampler_ranks: int, sends: bool, timeout: timedelta
    ) -> None:
        assert isinstance(weights, ShardedWeights)
        self.weights = weights
        self.device = weights.policy.device
        self.group: dist.ProcessGroup | None = None
        if sends and weights.rank > 0:
            return
        rank = SENDER if sends else 1 + weights.rank
        self.group = side_group(rendezvous, rank, 1 + sampler_ranks, self.device, timeout)

    def send(self, names: Sequence[str]) -> None:
        """Gather each of these weights, and broadcast it in the compute dtype. All training ranks must call this."""
        for name in names:
            tensor = self.weights.full(name).to(self.weights.dtype).contiguous()
            if self.group is not None:
                self.group.broadcast(tensor, SENDER).wait()

    def receive(self, names: Sequence[str]) -> None:
        """Receive each of these weights whole, and keep this rank's shard of it."""
        assert self.group is not None
        with self.weights.changing():
            for name in names:
                tensor = torch.empty(self.weights.masters[name].shape, dtype=self.weights.dtype, device=self.device)
                self.group.broadcast(tensor, SENDER).wait()
                self.weights.keep_shard(name, tensor)
