"""Trained weights go from the ranks that train to those that only sample by a collective, a tensor at a time."""

from collections.abc import Sequence
from datetime import timedelta

import torch
import torch.distributed as dist

from orarl.workers.distributed.collectives import Rendezvous, side_group
from orarl.workers.weights.local import Weights
from orarl.workers.weights.sharded import ShardedWeights


class WeightSync:
    """One rank's end. The first rank that trains is number 0 in it, and the `samplers` follow."""

    def __init__(self, weights: Weights, meeting: Rendezvous, samplers: int, sends: bool, timeout: timedelta) -> None:
        assert isinstance(weights, ShardedWeights)
        self.weights, self.device = weights, weights.policy.device
        self.group: dist.ProcessGroup | None = None
        if not sends or weights.rank == 0:
            self.group = side_group(meeting, 0 if sends else 1 + weights.rank, 1 + samplers, self.device, timeout)

    def names(self) -> list[str]:
        """What changes in training. Under LoRA that is the adapters alone."""
        return list(self.weights.trainable)

    def send(self, names: Sequence[str]) -> None:
        for name in names:
            whole = self.weights.full(name).to(self.weights.dtype).contiguous()
            if self.group is not None:
                self.group.broadcast(whole, 0).wait()

    def receive(self, names: Sequence[str]) -> None:
        assert self.group is not None
        with self.weights.changing():
            for name in names:
                whole = torch.empty(self.weights.masters[name].shape, dtype=self.weights.dtype, device=self.device)
                self.group.broadcast(whole, 0).wait()
                self.weights.keep_shard(name, whole)
