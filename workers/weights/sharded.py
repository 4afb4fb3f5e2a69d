"""Weights that FSDP2 shards over the ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from orarl.workers.model.building import decoder_layers
from orarl.workers.model.policy import Policy
from orarl.workers.weights.local import Weights, local


class ShardedWeights(Weights):
    """FSDP2. Only rank 0 brings real weights; the others bring shapes, and receive their shards from it.

    Each run of `shards` neighbouring ranks holds one copy, so only gradients have to cross from node to node.
    """

    sharded = True

    def __init__(
        self, policy: Policy, device: torch.device, dtype: torch.dtype, shards: int, cpu_offload: bool
    ) -> None:
        self.policy, self.dtype, self._copies = policy, dtype, []
        self.rank, self.replicas = dist.get_rank(), dist.get_world_size() // shards
        policy.device = device
        model = policy.model
        source = {name: p.detach() for name, p in model.named_parameters()}
        _replace_parameters_by_shapes(model, dtype)
        for name, buffer in list(model.named_buffers(remove_duplicate=False)):
            received = buffer.to(device) if self.rank == 0 else torch.empty_like(buffer, device=device)
            dist.broadcast(received, src=0)
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, received)

        sizes = {"replicate": self.replicas, "shard": shards} if self.replicas > 1 else {"shard": shards}
        mesh = init_device_mesh(device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        precision = MixedPrecisionPolicy(param_dtype=dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        offload = CPUOffloadPolicy(pin_memory=device.type == "cuda") if cpu_offload else OffloadPolicy()
        # Embedding and head are both left to the root, which keeps a tie between them.
        self._units: list[FSDPModule] = [
            fully_shard(module, mesh=mesh, mp_policy=precision, offload_policy=offload)
            for module in (*decoder_layers(model), policy)
        ]
        for unit in self._units:  # losses are already divided by global counts, so gradients are summed
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)

        self.masters = dict(model.named_parameters())
        for name, parameter in self.masters.items():
            whole = source.pop(name)
            whole = (whole.to(device) if self.rank == 0 else torch.empty_like(whole, device=device)).to(parameter.dtype)
            shard = distribute_tensor(whole, mesh, parameter.placements, src_data_rank=0)  # type: ignore[attr-defined]
            own = shard.to("cpu" if cpu_offload else device, copy=True)
            torch.utils.swap_tensors(parameter, nn.Parameter(own, parameter.requires_grad))
        with torch.no_grad():
            policy(lambda: None)  # FSDP2 finishes its set-up in the root's first pass
        self.release()
        self.masters = dict(model.named_parameters())

    @contextmanager
    def gathered(self) -> Iterator[None]:
        for unit in self._units:
            unit.set_reshard_after_forward(False, recurse=False)
            unit.unshard()
        try:
            yield
        finally:
            for unit in self._units[:-1]:
                unit.set_reshard_after_forward(True, recurse=False)
            self.release()

    def release(self) -> None:
        for unit in self._units:
            unit.reshard()

    def reduce(self, value: float, operation: Any = dist.ReduceOp.SUM) -> float:
        total = torch.tensor(value, dtype=torch.float64, device=self.policy.device)
        dist.all_reduce(total, operation)
        return total.item()

    def keep_shard(self, name: str, whole: Tensor) -> None:
        """Take this rank's part of a tensor that every rank has."""
        master = self.masters[name]
        assert isinstance(master, DTensor)
        local(master).copy_(local(distribute_tensor(whole, master.device_mesh, master.placements, src_data_rank=None)))

    def full(self, name: str) -> Tensor:
        shard = self.masters[name].detach().to(self.policy.device)
        assert isinstance(shard, DTensor)
        return shard.full_tensor()


def _replace_parameters_by_shapes(model: nn.Module, frozen_dtype: torch.dtype) -> None:
    """Move parameters to the meta device. Unlike `model.to`, this keeps tied ones tied."""
    shapes: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            dtype = torch.float32 if parameter.requires_grad else frozen_dtype
            empty = nn.Parameter(parameter.detach().to("meta", dtype), parameter.requires_grad)
            setattr(module, name, shapes.setdefault(parameter, empty))
