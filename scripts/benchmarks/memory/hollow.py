"""A GPU that holds no values: torch's meta device, on which a whole rank runs its real code at any size.

Blocks are not compiled. flash-linear-attention allocates as it would, and its kernels are counted and not run.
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

from orarl.workers.memory.planning import plan_dry_run
from orarl.workers.weights.loading import load_model

META, aten = torch.device("meta"), torch.ops.aten
READ = 4  # every value that the host reads. As a token it ends a reply


class Hollow(Tally):
    def run(self, operation: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        on_device = bool(args) and getattr(args[0], "is_meta", False)
        if on_device and operation is aten._local_scalar_dense.default:
            return READ
        if on_device and operation is aten._to_copy.default and kwargs.get("device") == torch.device("cpu"):
            return torch.full(args[0].shape, READ, dtype=args[0].dtype)
        if on_device and operation is aten.nonzero.default:
            return args[0].new_empty(0, args[0].ndim, dtype=torch.long)
        if operation is aten.copy_.default and not on_device and args[1].is_meta:
            return args[0]
        if operation is aten.zeros.default and len(args[0]) == 2 and kwargs.get("dtype") in (None, torch.float32):
            return operation((1, 1), **kwargs).expand(args[0])  # offloaded moments, which this host need not hold
        return operation(*args, **kwargs)


@contextmanager
def hollow_gpu(ranks: int = 0) -> Iterator[Tally]:
    """Workers that start inside plan for `memory.device_gb`. With `ranks`, they are the first of so many."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        import fla.ops  # noqa: F401
        from fla.modules import FusedRMSNormGated
    tally = Hollow("meta")

    def launch(*_: Any, **__: Any) -> None:
        tally.kernels += 1

    def fused_norm(size: int, eps: float) -> Any:
        return FusedRMSNormGated(size, eps=eps)

    def take_up_shard(parameter: Any, plain: Any = FSDPParam.reset_sharded_param) -> None:
        """On the meta device, FSDP2 would keep the placeholder that a shard replaces."""
        plain(parameter)
        if (shard := parameter.sharded_param._local_tensor).size() == parameter.padded_sharded_param_size:
            parameter._sharded_param_data = shard.view(-1)

    changes = {
        "orarl.workers.worker.choose_device": lambda: META,
        "orarl.workers.weights.choose_device": lambda: META,
        "orarl.workers.worker.plan_rank": lambda setup, *_: plan_dry_run(setup),
        "orarl.workers.weights.load_model": lambda *given, **_: load_model(*given, weights=False),
        "orarl.workers.flops.peak_flops": lambda *_: 1.0,
        "orarl.workers.model.decoding.GROWTH": 10**9,  # lanes start at the length that they could reach
        "transformers.models.qwen3_5.modeling_qwen3_5.Qwen3_5RMSNormGated": fused_norm,
        "torch.distributed.fsdp._fully_shard._fsdp_param_group.FSDPParamGroup._validate_no_meta_params": lambda _: None,
    }
    with ExitStack() as stack:
        for target, value in changes.items():
            stack.enter_context(patch(target, value))
        stack.enter_context(patch.object(KernelInterface, "__getitem__", lambda *_: launch))
        stack.enter_context(patch.object(FSDPParam, "reset_sharded_param", take_up_shard))
        stack.enter_context(patch.dict("orarl.workers.worker.ENGINES", vllm=MagicMock(is_actor=False)))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        if ranks:
            streams = SimpleNamespace(
                **vars(torch.cpu) | {"current_device": lambda: None, "is_initialized": lambda: True}
            )
            stack.enter_context(patch.object(torch, "meta", streams, create=True))
            dist.init_process_group("cpu:fake,meta:fake", store=FakeStore(), rank=0, world_size=ranks)
            stack.callback(dist.destroy_process_group)
        yield stack.enter_context(tally.watching())
