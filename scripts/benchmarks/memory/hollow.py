"""A GPU that holds no values: torch's meta device, on which a whole rank runs its real code at any size.

Blocks are not compiled. flash-linear-attention allocates as it would, and its kernels are counted but not run.
"""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from typing import Any
from unittest.mock import MagicMock, patch

import torch
import torch.distributed as dist
import torch.distributed._tools.fake_collectives
from tally import Tally
from torch.distributed.fsdp._fully_shard._fsdp_param import FSDPParam
from torch.testing._internal.distributed.fake_pg import FakeStore
from triton.runtime.jit import KernelInterface

from orarl.workers.planning import plan_dry_run
from orarl.workers.weights.loading import load_model

aten = torch.ops.aten

META = torch.device("meta")
HOST_READ_VALUE = 4  # every value that the host reads from the device. As a token, it ends a response


class HollowTally(Tally):
    """A tally that makes up the results which the meta device cannot give."""

    def run(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        on_device = bool(args) and getattr(args[0], "is_meta", False)
        if on_device and operation is aten._local_scalar_dense.default:
            return HOST_READ_VALUE
        if on_device and operation is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            return torch.full(args[0].shape, HOST_READ_VALUE, dtype=args[0].dtype)
        if on_device and operation is aten.nonzero.default:
            return args[0].new_empty(0, args[0].ndim, dtype=torch.long)
        if operation is aten.copy_.default and not on_device and args[1].is_meta:
            return args[0]
        if operation is aten.zeros.default and len(args[0]) == 2 and kwargs.get("dtype") in (None, torch.float32):
            return operation((1, 1), **kwargs).expand(args[0])  # offloaded moments, which this host need not hold
        return operation(*args, **kwargs)


@contextmanager
def hollow_gpu(ranks: int = 0) -> Iterator[Tally]:
    """Put workers that start inside on the meta device, with the plan for `memory.device_gb`.

    With `ranks`, a worker is the first rank of a fake process group of that size.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it finds no GPU
        import fla.ops  # noqa: F401
        from fla.modules import FusedRMSNormGated
    tally = HollowTally("meta")
    reset_sharded_param = FSDPParam.reset_sharded_param

    def count_triton_kernel(*_: Any, **__: Any) -> None:
        tally.kernels += 1

    def make_fused_norm(size: int, eps: float) -> Any:
        return FusedRMSNormGated(size, eps=eps)

    def adopt_shard(parameter: Any) -> None:
        """On the meta device, FSDP2 would keep the placeholder that a shard replaces."""
        reset_sharded_param(parameter)
        shard = parameter.sharded_param._local_tensor
        if shard.size() == parameter.padded_sharded_param_size:
            parameter._sharded_param_data = shard.view(-1)

    replacements = {
        "orarl.workers.worker.choose_device": lambda: META,
        "orarl.workers.weights.choose_device": lambda: META,
        "orarl.workers.worker.plan_rank": lambda config, *_: plan_dry_run(config),
        "orarl.workers.weights.load_model": lambda *args, **_: load_model(*args, weights=False),
        "orarl.workers.flops.peak_flops": lambda *_: 1.0,
        "orarl.workers.model.decoding.GROWTH": 10**9,  # the KV cache starts at the length that it could reach
        "transformers.models.qwen3_5.modeling_qwen3_5.Qwen3_5RMSNormGated": make_fused_norm,
        "torch.distributed.fsdp._fully_shard._fsdp_param_group.FSDPParamGroup._validate_no_meta_params": lambda _: None,
    }
    with ExitStack() as stack:
        for target, replacement in replacements.items():
            stack.enter_context(patch(target, replacement))
        stack.enter_context(patch.object(KernelInterface, "__getitem__", lambda *_: count_triton_kernel))
        stack.enter_context(patch.object(FSDPParam, "reset_sharded_param", adopt_shard))
        stack.enter_context(patch.dict("orarl.workers.worker.ENGINES", vllm=MagicMock(is_actor=False)))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        if ranks:
            # FSDP2 looks for streams in `torch.<device type>`, so `torch.meta` becomes a copy of `torch.cpu`.
            device_module = SimpleNamespace(**vars(torch.cpu))
            device_module.current_device = lambda: None
            device_module.is_initialized = lambda: True
            stack.enter_context(patch.object(torch, "meta", device_module, create=True))
            dist.init_process_group("cpu:fake,meta:fake", store=FakeStore(), rank=0, world_size=ranks)
            stack.callback(dist.destroy_process_group)
        yield stack.enter_context(tally.watching())
