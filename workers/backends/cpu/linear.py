"""Float32 linear layers on a CPU, through the faster of MKL and oneDNN, and with the operands in the faster order."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Both libraries repack their second operand on every call. For these numbers of input rows it is faster to put the
# input there, and not the weight. This was measured: with fewer rows they do not repack, and with more it is amortised.
FEW_ROWS = range(6, 97)
MIN_WIDE_OUTPUTS = 1536
# Copies of the weights for decoding are made only after so many steps, so that short responses go without.
JOIN_AFTER = 2
PACK_AFTER = 32  # packing costs about as much as it saves in 16 steps
MIN_PACKED_SIDE = 512  # MKL reserves 8 MB or more beside each packed weight, however small it is


def _prefers_onednn() -> bool:
    """torch's BLAS on x86 is MKL, which is the faster of the two on Intel's processors, and half as fast on AMD's."""
    cpu = torch.cpu.get_capabilities()
    return torch.backends.mkldnn.is_available() and cpu["architecture"] == "x86_64" and "Intel" not in cpu["cpu_name"]


ONEDNN = _prefers_onednn()
# Before Zen 5, which this CPU flag marks, MKL is as fast except for a few rows on a wide weight, and it adds in place.
MKL_KEEPS_UP = torch.backends.mkl.is_available() and not torch.cpu.get_capabilities().get("avx512_vp2intersect")

# The copies of `DecodeWeights`. Both dicts are empty except during one of its steps.
_packed_weights: dict[Tensor, Tensor] = {}  # in MKL's own layout, by the plain weight
joined_weights: dict[Tensor, Tensor] = {}  # the weights that read one input as one matrix, by the first of them


def can_pack() -> bool:
    """Return whether weights can be packed ahead of time, which only MKL does."""
    return not ONEDNN and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


def is_supported(x: Tensor) -> bool:
    """Return whether this module's kernels can take the tensor."""
    return x.dtype == torch.float32 and x.is_cpu and x.numel() > 0


def _uses_onednn(a: Tensor, b: Tensor, gradient: bool) -> bool:
    if not ONEDNN:
        return False
    if not MKL_KEEPS_UP:
        return True
    return not gradient and len(a) >= MIN_WIDE_OUTPUTS and len(b) in FEW_ROWS


def product(a: Tensor, b: Tensor, onto: Tensor | None = None, gradient: bool = False) -> Tensor:
    """Return a @ b.T, added in place to `onto` if that is given. `gradient` says that it is a weight's gradient."""
    if onto is None and b in _packed_weights:
        return torch.ops.mkl._mkl_linear(a, _packed_weights[b], b, None, a.shape[0])
    if _uses_onednn(a, b, gradient):
        result = torch.ops.mkldnn._linear_pointwise(a, b, None, "none", [], "")
        return result if onto is None else onto.add_(result)
    return F.linear(a, b) if onto is None else onto.addmm_(a, b.t())


def project(x: Tensor, weight: Tensor) -> Tensor:  # [N, in], [out, in] -> [N, out]
    """Return x @ weight.T, which may not be contiguous."""
    min_rows = 2 if ONEDNN and MKL_KEEPS_UP else FEW_ROWS.start
    if min_rows <= len(x) < FEW_ROWS.stop and weight not in _packed_weights:
        return product(weight, x).t()
    return product(x, weight)


def weight_gradient(weight: Tensor, grad_output: Tensor, x: Tensor) -> Tensor | None:
    """Return a linear layer's weight gradient to autograd, or add it to an existing `.grad` and return None."""
    if not weight.requires_grad:
        return None
    if weight.grad is None:
        return product(grad_output.t(), x.t(), gradient=True)
    product(grad_output.t(), x.t(), weight.grad, gradient=True)
    return None


class _Linear(torch.autograd.Function):
    """x @ weight.T, with `product` in both directions."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return project(x, weight).contiguous()

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad_x = product(grad_output, weight.t()) if ctx.needs_input_grad[0] else None
        return grad_x, weight_gradient(weight, grad_output, x)


class CpuLinear(nn.Linear):
    """An `nn.Linear` that uses this module's kernels where it can."""

    def forward(self, input: Tensor) -> Tensor:
        if not is_supported(input):
            return F.linear(input, self.weight, self.bias)
        linear = _Linear.apply if torch.is_grad_enabled() else project
        output = linear(input.reshape(-1, input.shape[-1]), self.weight)
        output = output.contiguous().view(*input.shape[:-1], -1)
        return output if self.bias is None else output + self.bias


def use_cpu_linears(model: nn.Module) -> None:
    """Turn every plain `nn.Linear` of the model into a `CpuLinear`, in place."""
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = CpuLinear


class DecodeWeights:
    """Faster copies of the weights, for a run of decode steps during which the weights do not change.

    Weights that read one input are joined into one matrix, and with MKL they are later packed into its own layout.
    Only trainable weights are copied, since the copies take the memory that their gradients have left.
    """

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self.weights: list[Tensor] = []  # those that may be packed
        self.joinable: list[Sequence[nn.Linear]] = []
        for root in modules:
            for module in root.modules():
                if isinstance(module, CpuLinear) and is_supported(module.weight) and module.weight.requires_grad:
                    self.weights.append(module.weight)
                self.joinable.extend(getattr(module, "joinable_layers", ()))  # set by `block.use_lean_blocks`
        self.n_steps = 0
        self.joined: dict[Tensor, Tensor] = {}
        self.packed: dict[Tensor, Tensor] = {}

    @contextmanager
    def step(self, rows: int) -> Iterator[None]:
        """Let the layers find the copies during one decode step of `rows` rows."""
        if self.n_steps == JOIN_AFTER:
            self._join()
        if self.n_steps == PACK_AFTER and can_pack():
            self._pack(rows)
        self.n_steps += 1
        _packed_weights.update(self.packed)
        joined_weights.update(self.joined)
        try:
            yield
        finally:
            _packed_weights.clear()
            joined_weights.clear()

    def _join(self) -> None:
        weights = set(self.weights)  # in a list, `in` would compare the tensors' values
        for layers in self.joinable:
            parts: list[Tensor] = [layer.weight for layer in layers]
            if weights.issuperset(parts):
                joined = torch.cat(parts)
                self.joined[parts[0]] = joined
                weights.difference_update(parts)
                weights.add(joined)
        self.weights = list(weights)

    def _pack(self, rows: int) -> None:
        for weight in self.weights:
            if min(weight.shape) >= MIN_PACKED_SIDE:
                self.packed[weight] = torch.ops.mkl._mkl_reorder_linear_weight(weight, rows)
