"""Weights that FSDP2 shards over the ranks."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import CPUOffloadPolicy, FSDPModule, MixedPrecisionPolicy, OffloadPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from orarl.workers.model.building import decoder_layers
from orarl.workers.model.policy import Policy
from orarl.workers.model.transfer import to_device
from orarl.workers.weights.local import Weights, local_shard


class ShardedWeights(Weights):
    """A policy's weights under FSDP2. The masters are the shards, which FSDP2 casts as it gathers them.

    Each run of `shards` neighbouring ranks holds one copy (HSDP), so only gradients have to cross from node to node.
    Where each rank holds a copy, FSDP2 manages only the weights that train, and the frozen ones are plain tensors.
    """

    sharded = True

    def __init__(
        self, policy: Policy, device: torch.device, dtype: torch.dtype, *, shards: int, cpu_offload: bool
    ) -> None:
        """Only rank 0's policy has values. The others have shapes, and receive their shards from it."""
        self.policy = policy
        self.dtype = dtype
        self.rank = dist.get_rank()
        self.replicas = dist.get_world_size() // shards
        self._rounded_copies = {}
        self._delays_all_reduce = self.replicas > 1 and not cpu_offload  # until then, the sums stay on the device
        policy.device = device
        model = policy.model

        # FSDP2 wraps an empty model, which is then filled one tensor at a time. So no device ever holds all of it.
        loaded = {name: parameter.detach() for name, parameter in model.named_parameters()}
        _move_parameters_to_meta(model, frozen_dtype=dtype)
        self._broadcast_buffers()
        mesh = self._make_mesh(shards)
        whole = set()
        if shards == 1 and not cpu_offload:
            whole = {parameter for parameter in model.parameters() if not parameter.requires_grad}
        self._fill_whole_parameters(whole, loaded)
        self._units = self._wrap(mesh, cpu_offload, ignored=whole)
        self._scatter_parameters(loaded, mesh, cpu_offload)

        with torch.no_grad():
            policy(lambda: None)  # FSDP2 finishes its set-up in the root's first forward pass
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
            for block in self._units[:-1]:  # the root stays gathered after a forward pass, as by default
                block.set_reshard_after_forward(True, recurse=False)
            self.release()

    def release(self) -> None:
        for unit in self._units:
            unit.reshard()

    def begin_micro_batch(self, is_last: bool) -> None:
        if self._delays_all_reduce:
            for unit in self._units:
                unit.set_requires_all_reduce(is_last, recurse=False)

    def reduce(self, value: float, operation: Any = dist.ReduceOp.SUM) -> float:
        total = to_device(torch.tensor(value, dtype=torch.float64), self.policy.device)
        dist.all_reduce(total, operation)
        return total.item()

    def full(self, name: str) -> Tensor:
        shard = self.masters[name].detach().to(self.policy.device)
        return shard.full_tensor() if isinstance(shard, DTensor) else shard

    def keep_shard(self, name: str, whole: Tensor) -> None:
        """Overwrite a master with this rank's part of a tensor that every rank has whole."""
        master = self.masters[name]
        values = whole
        if isinstance(master, DTensor):  # a rank that only samples holds its weights whole, where they fit
            values = distribute_tensor(whole, master.device_mesh, master.placements, src_data_rank=None)
        local_shard(master).copy_(local_shard(values))

    def _make_mesh(self, shards: int) -> DeviceMesh:
        device_type = self.policy.device.type
        if self.replicas > 1:
            return init_device_mesh(device_type, (self.replicas, shards), mesh_dim_names=("replicate", "shard"))
        return init_device_mesh(device_type, (shards,), mesh_dim_names=("shard",))

    def _wrap(self, mesh: DeviceMesh, cpu_offload: bool, ignored: set[nn.Parameter]) -> list[FSDPModule]:
        """Make an FSDP2 unit of each block, and last of the root. That holds embedding and head, so a tie stays."""
        precision = MixedPrecisionPolicy(param_dtype=self.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        offload = CPUOffloadPolicy(pin_memory=self.policy.device.type == "cuda") if cpu_offload else OffloadPolicy()
        modules = [*decoder_layers(self.policy.model), self.policy]
        shard = partial(fully_shard, mesh=mesh, mp_policy=precision, offload_policy=offload, ignored_params=ignored)
        units = [shard(module) for module in modules]
        for unit in units:  # losses are already divided by global counts, so gradients are summed and not averaged
            unit.set_gradient_divide_factor(1.0)
            unit.set_force_sum_reduction_for_comms(True)
        return units

    def _broadcast_buffers(self) -> None:
        model = self.policy.model
        for name, buffer in list(model.named_buffers(remove_duplicate=False)):
            received = self._on_device(buffer)
            dist.broadcast(received, src=0)
            module_name, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(module_name), attribute, received)

    def _fill_whole_parameters(self, whole: set[nn.Parameter], loaded: dict[str, Tensor]) -> None:
        """Give every rank rank 0's values of these parameters, each of which leaves `loaded` and is freed."""
        for name, parameter in self.policy.model.named_parameters():
            if parameter in whole:
                received = self._on_device(loaded.pop(name)).to(parameter.dtype)
                dist.broadcast(received, src=0)
                torch.utils.swap_tensors(parameter, nn.Parameter(received, requires_grad=False))

    def _scatter_parameters(self, loaded: dict[str, Tensor], mesh: DeviceMesh, cpu_offload: bool) -> None:
        """Fill the empty shards from rank 0's tensors, each of which leaves `loaded` and is freed."""
        shard_device = "cpu" if cpu_offload else self.policy.device
        parameters: dict[str, Any] = dict(self.policy.model.named_parameters())
        for name in list(loaded):
            parameter = parameters[name]
            whole = self._on_device(loaded.pop(name)).to(parameter.dtype)
            shard = distribute_tensor(whole, mesh, parameter.placements, src_data_rank=0)
            filled = nn.Parameter(shard.to(shard_device, copy=True), parameter.requires_grad)
            torch.utils.swap_tensors(parameter, filled)

    def _on_device(self, tensor: Tensor) -> Tensor:
        """Return the tensor on the device on rank 0, and elsewhere a buffer to receive it in."""
        if self.rank == 0:
            return tensor.to(self.policy.device)
        return torch.empty_like(tensor, device=self.policy.device)


def _move_parameters_to_meta(model: nn.Module, frozen_dtype: torch.dtype) -> None:
    """Replace each parameter with an empty one, in float32 if it trains. Unlike `model.to`, this keeps ties."""
    replacements: dict[Tensor, nn.Parameter] = {}
    for module in model.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter not in replacements:
                dtype = torch.float32 if parameter.requires_grad else frozen_dtype
                replacements[parameter] = nn.Parameter(parameter.detach().to("meta", dtype), parameter.requires_grad)
            setattr(module, name, replacements[parameter])
