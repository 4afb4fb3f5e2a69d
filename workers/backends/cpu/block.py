"""Llama's decoder block for float32 on CPU: the stock one's mathematics in fewer operations and less memory."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from orarl.workers.backends.cpu import linear
from orarl.workers.model.attention import attention
from orarl.workers.model.packing import Pack


def use_lean_blocks(layers: Sequence[Any]) -> None:
    for layer in layers:
        projections = [part for name, part in layer.named_modules() if name.endswith("_proj")]
        if all(isinstance(part, linear.CpuLinear) for part in projections):  # neither adapted nor quantised
            layer.forward = partial(_forward, layer, layer is layers[-1])
            own, mlp = layer.self_attn, layer.mlp
            layer.read_together = (own.q_proj, own.k_proj, own.v_proj), (mlp.gate_proj, mlp.up_proj)


def _forward(layer: Any, last: bool, hidden: Tensor, **options: Any) -> Tensor:  # [1, T, H]
    if not linear.fits(hidden):
        return type(layer).forward(layer, hidden, **options)
    x, layout, mlp = hidden[0], options["layout"], layer.mlp
    if mlp.gate_proj.weight in linear.joined and layer.self_attn.q_proj.weight in linear.joined:
        return _decode(layer, x, layout, *options["position_embeddings"])
    mixed = _attend(layer.self_attn, layer.input_layernorm, x, layout, *options["position_embeddings"])
    # Of most prompt positions, nothing reads the last layer's output.
    read = layout.read if last and isinstance(layout, Pack) else None
    if read is not None:
        x, mixed = x.index_select(0, read), mixed.index_select(0, read)
    x = x + layer.self_attn.o_proj(mixed)
    gate, up = _normed_linears(x, layer.post_attention_layernorm, mlp.gate_proj, mlp.up_proj)
    x = x + (_GatedLinear.apply if torch.is_grad_enabled() else _gated)(gate, up, mlp.down_proj.weight)
    return x[None] if read is None else torch.zeros_like(hidden).index_copy(1, read, x[None])


def _decode(layer: Any, x: Tensor, layout: Any, cos: Tensor, sin: Tensor) -> Tensor:
    """The same for one token per row, where each operation costs more to start than to run."""
    module, mlp, rows = layer.self_attn, layer.mlp, len(x)
    size, parts = module.head_dim, (module.q_proj, module.k_proj, module.v_proj)
    heads = _joined(x, layer.input_layernorm, module.q_proj).contiguous()
    if module.q_proj.bias is not None:
        heads += torch.cat([part.bias for part in parts])
    counts = [part.out_features // size for part in parts]
    turned, value = heads.view(rows, -1, size).split([counts[0] + counts[1], counts[2]], 1)
    if hasattr(module, "q_norm"):
        turned = torch.cat([module.q_norm(turned[:, : counts[0]]), module.k_norm(turned[:, counts[0] :])], 1)
    cos, sin = cos.view(rows, 1, size), sin.view(rows, 1, size) * _signs(size // 2)
    turned = torch.addcmul(turned * cos, turned.roll(size // 2, -1), sin)
    query, key = turned.transpose(0, 1)[None].split(counts[:2], 1)
    mixed = attention(module, query, key, value.transpose(0, 1)[None], None, layout=layout, scaling=module.scaling)[0]
    x = x + module.o_proj(mixed.view(rows, -1))
    gate, up = _joined(x, layer.post_attention_layernorm, mlp.gate_proj).chunk(2, 1)
    return x.add_(linear.project(F.silu(gate, inplace=True).mul_(up), mlp.down_proj.weight))[None]


def _joined(x: Tensor, norm: Any, first: Any) -> Tensor:
    return linear.project(
        torch.rms_norm(x, norm.weight.shape, norm.weight, norm.variance_epsilon), linear.joined[first.weight]
    )


def _attend(module: Any, norm: nn.Module, x: Tensor, layout: Any, cos: Tensor, sin: Tensor) -> Tensor:
    parts, shape = (module.q_proj, module.k_proj, module.v_proj), (1, x.shape[0], -1, module.head_dim)
    query, key, value = (
        (output if part.bias is None else output + part.bias).contiguous().view(shape).transpose(1, 2)
        for part, output in zip(parts, _normed_linears(x, norm, *parts), strict=True)
    )
    if hasattr(module, "q_norm"):
        query, key = module.q_norm(query), module.k_norm(key)
    half = module.head_dim // 2
    sin = sin * _signs(half)
    query, key = (torch.addcmul(heads * cos, heads.roll(half, -1), sin) for heads in (query, key))
    return attention(module, query, key, value, None, layout=layout, scaling=module.scaling)[0].reshape(shape[1], -1)


@cache
@torch.inference_mode(False)
def _signs(half: int) -> Tensor:
    return torch.tensor([-1.0] * half + [1.0] * half)


def _normed_linears(x: Tensor, norm: Any, *layers: Any) -> Sequence[Tensor]:
    function = _NormedLinears.apply if torch.is_grad_enabled() else _normed
    return function(x, norm.weight, norm.variance_epsilon, *(layer.weight for layer in layers))


def _normed(x: Tensor, scale: Tensor, epsilon: float, *weights: Tensor) -> tuple[Tensor, ...]:
    normed = torch.rms_norm(x, scale.shape, scale, epsilon)
    return tuple(linear.project(normed, weight) for weight in weights)


class _NormedLinears(torch.autograd.Function):
    """Linear layers on one RMS-normed input. It keeps that input alone, where autograd would keep three of its size."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, epsilon: float, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, scale, *weights)
        ctx.epsilon = epsilon
        return _normed(x, scale, epsilon, *weights)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        x, scale, *weights = ctx.saved_tensors
        inverse = x.square().mean(-1, keepdim=True).add_(ctx.epsilon).rsqrt_()
        unit = x * inverse
        normed, to_normed, to_weights = unit * scale, None, []
        for grad, weight in zip(grads, weights, strict=True):
            to_normed = linear.product(grad, weight.t(), to_normed)
            to_weights.append(linear.weight_gradient(weight, grad, normed))
        assert to_normed is not None
        to_scale = torch.mul(to_normed, unit, out=normed)
        to_x = to_normed.mul_(scale).addcmul_(unit, to_scale.mv(scale)[:, None], value=-1 / len(scale)).mul_(inverse)
        return to_x, to_scale.sum(0), None, *to_weights


def _gated(gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
    return linear.project(F.silu(gate).mul_(up), weight)


class _GatedLinear(torch.autograd.Function):
    """linear(silu(gate) * up, weight), keeping two of the four wide tensors that autograd would keep."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        return _gated(gate, up, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor | None]:
        gate, up, weight = ctx.saved_tensors
        active = F.silu(gate)
        spare = active * up
        to_weight, inner = linear.weight_gradient(weight, grad, spare), linear.product(grad, weight.t())
        to_gate = torch.ops.aten.silu_backward(torch.mul(inner, up, out=spare), gate, grad_input=spare)
        return to_gate, active.mul_(inner), to_weight
