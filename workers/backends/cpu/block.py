"""Llama's decoder layer on a CPU: the stock layer's mathematics, in fewer operations and less memory.

Its backward pass recomputes the norms and the MLP's gate, so it saves fewer activations. In the model's last layer, it
skips the MLP at the prompt positions whose output nothing reads. The same code serves float32 and bfloat16, and LoRA.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from orarl.workers.backends.cpu import linear
from orarl.workers.model.attention import attention
from orarl.workers.model.packing import Pack


def use_lean_blocks(layers: Sequence[Any]) -> None:
    """Give our forward function to each decoder layer whose projections are not quantised."""
    for layer in layers:
        projections = [module for name, module in layer.named_modules() if name.endswith("_proj")]
        if not all(isinstance(getattr(module, "base_layer", module), linear.CpuLinear) for module in projections):
            continue
        is_last = layer is layers[-1]
        layer.forward = partial(_forward, layer, is_last)
        layer.joinable_layers = (
            _qkv_projections(layer.self_attn),
            (layer.self_attn.o_proj,),
            (layer.mlp.gate_proj, layer.mlp.up_proj),
            (layer.mlp.down_proj,),
        )


def _qkv_projections(self_attn: Any) -> tuple[Any, Any, Any]:
    return self_attn.q_proj, self_attn.k_proj, self_attn.v_proj


def _forward(layer: Any, is_last: bool, hidden_states: Tensor, **options: Any) -> Tensor:  # [1, T, H]
    if not linear.is_supported(hidden_states):
        return type(layer).forward(layer, hidden_states, **options)
    x = hidden_states[0]
    layout = options["layout"]
    cos, sin = options["position_embeddings"]
    if linear.decode_linears:
        return _decode_step(layer, x, layout, cos, sin)

    mlp = layer.mlp
    attended = _self_attention(layer, x, layout, cos, sin)
    output_indices = layout.output_indices if is_last and isinstance(layout, Pack) else None
    if output_indices is not None:
        x = x.index_select(0, output_indices)
        attended = attended.index_select(0, output_indices)
    x = x + layer.self_attn.o_proj(attended)

    gate, up = _norm_and_project(x, layer.post_attention_layernorm, (mlp.gate_proj, mlp.up_proj))
    gated_linears = _GatedLinears.apply if torch.is_grad_enabled() else _gated_linears
    (mlp_output,) = _apply_layers(partial(gated_linears, gate, up), [mlp.down_proj])
    output = x[None] + mlp_output  # not a view, on which an in-place change would lose FSDP's hook
    if output_indices is None:
        return output
    return torch.zeros_like(hidden_states).index_copy(1, output_indices, output)


def _self_attention(layer: Any, x: Tensor, layout: Any, cos: Tensor, sin: Tensor) -> Tensor:  # [T, heads * D]
    """Compute the input norm and attention, up to the output projection."""
    self_attn = layer.self_attn
    query, key, value = _project_qkv(layer, x)
    if hasattr(self_attn, "q_norm"):
        query = self_attn.q_norm(query)
        key = self_attn.k_norm(key)
    signed_sin = sin * _rope_signs(self_attn.head_dim, sin.dtype)
    query = _apply_rope(query, cos, signed_sin)
    key = _apply_rope(key, cos, signed_sin)
    output, _ = attention(self_attn, query, key, value, None, layout=layout, scaling=self_attn.scaling)
    return output.reshape(len(x), -1)


def _project_qkv(layer: Any, x: Tensor) -> list[Tensor]:  # each [1, heads, T, D]
    outputs = _norm_and_project(x, layer.input_layernorm, _qkv_projections(layer.self_attn))
    return [output.contiguous().view(1, len(x), -1, layer.self_attn.head_dim).transpose(1, 2) for output in outputs]


def _decode_step(layer: Any, x: Tensor, layout: Any, cos: Tensor, sin: Tensor) -> Tensor:  # [1, B, H]
    """Compute the layer for one token per row, on joined weights. An operation costs more to start than to run."""
    qkv_proj, o_proj, gate_up_proj, down_proj = (linear.decode_linears[group] for group in layer.joinable_layers)
    self_attn = layer.self_attn
    rows = len(x)
    head_size = self_attn.head_dim
    n_heads = self_attn.q_proj.out_features // head_size
    n_kv_heads = self_attn.k_proj.out_features // head_size

    qkv = qkv_proj(_norm(x, layer.input_layernorm))
    # Queries and keys stay in one tensor until both are rotated.
    query_key, value = qkv.view(rows, -1, head_size).split_with_sizes([n_heads + n_kv_heads, n_kv_heads], dim=1)
    if hasattr(self_attn, "q_norm"):
        normed = [_norm(query_key[:, :n_heads], self_attn.q_norm), _norm(query_key[:, n_heads:], self_attn.k_norm)]
        query_key = torch.cat(normed, dim=1)
    signed_sin = sin.view(rows, 1, head_size) * _rope_signs(head_size, sin.dtype)
    query_key = _apply_rope(query_key, cos.view(rows, 1, head_size), signed_sin)
    query, key = query_key.transpose(0, 1)[None].split_with_sizes([n_heads, n_kv_heads], dim=1)
    value = value.transpose(0, 1)[None]
    attended, _ = attention(self_attn, query, key, value, None, layout=layout, scaling=self_attn.scaling)
    x = x + o_proj(attended.view(rows, -1))

    gate, up = gate_up_proj(_norm(x, layer.post_attention_layernorm)).chunk(2, dim=1)
    return x.add_(down_proj(F.silu(gate).mul_(up)))[None]


def _apply_rope(heads: Tensor, cos: Tensor, signed_sin: Tensor) -> Tensor:
    """Compute heads * cos + rotate_half(heads) * sin. `roll` swaps the halves, and `signed_sin` negates the first."""
    return torch.addcmul(heads * cos, heads.roll(heads.shape[-1] // 2, -1), signed_sin)


@cache
@torch.inference_mode(False)  # a decode step may fill the cache, and training then uses the same tensor
def _rope_signs(head_size: int, dtype: torch.dtype) -> Tensor:
    half = head_size // 2
    return torch.tensor([-1.0] * half + [1.0] * half, dtype=dtype)


def _norm(x: Tensor, norm: Any) -> Tensor:
    weight = norm.weight
    return torch.rms_norm(x, weight.shape, weight, norm.variance_epsilon)


def _norm_and_project(x: Tensor, norm: Any, layers: Sequence[Any]) -> list[Tensor]:
    """Apply an RMS norm, and then each of the linear layers."""
    normed_linears = _NormedLinears.apply if torch.is_grad_enabled() else _normed_linears
    return _apply_layers(partial(normed_linears, x, norm.weight, norm.variance_epsilon), layers)


def _apply_layers(multiply: Callable[..., Sequence[Tensor]], layers: Sequence[Any]) -> list[Tensor]:
    """Return the outputs of layers that read one input. `multiply(*weights)` returns that input times each weight.

    The first matrix of a LoRA adapter is one more weight on the same input.
    """
    adapters = [linear.adapter_of(layer) for layer in layers]
    downs = [adapter.down for adapter in adapters if adapter]
    products = multiply(*(layer.weight for layer in layers), *downs)
    low_rank_products = iter(products[len(layers) :])
    outputs = []
    for layer, adapter, output in zip(layers, adapters, products, strict=False):
        if layer.bias is not None:
            output = output + layer.bias
        if adapter:
            output = torch.addmm(output, next(low_rank_products), adapter.up.T, alpha=adapter.scaling)
        outputs.append(output)
    return outputs


def _normed_linears(x: Tensor, scale: Tensor, epsilon: float, *weights: Tensor) -> tuple[Tensor, ...]:
    normed = torch.rms_norm(x, scale.shape, scale, epsilon)
    return tuple(linear.project(normed, weight) for weight in weights)


class _NormedLinears(torch.autograd.Function):
    """Linear layers on one RMS-normed input. It saves only that input, where autograd would save three of its size."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, epsilon: float, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(x, scale, *weights)
        ctx.epsilon = epsilon
        return _normed_linears(x, scale, epsilon, *weights)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        x, scale, *weights = ctx.saved_tensors
        inverse_rms = x.float().square().mean(-1, keepdim=True).add_(ctx.epsilon).rsqrt_()
        unit = x * inverse_rms  # float32, as is all of the norm's gradient
        normed = (unit * scale).to(x.dtype)
        grad_normed, grad_weights = _linears_backward(grad_outputs, weights, normed)

        # With grad_unit = grad_normed * scale, grad_x = (grad_unit - unit * mean(grad_unit * unit)) / rms.
        grad_normed = grad_normed.float()
        grad_scale_by_token = grad_normed * unit
        dot = grad_scale_by_token.mv(scale.float())[:, None]  # the sum of grad_unit * unit
        grad_unit = grad_normed.mul_(scale.float())
        grad_x = grad_unit.addcmul_(unit, dot, value=-1 / len(scale)).mul_(inverse_rms)
        return grad_x.to(x.dtype), grad_scale_by_token.sum(0).to(scale.dtype), None, *grad_weights


def _linears_backward(
    grad_outputs: Sequence[Tensor], weights: Sequence[Tensor], x: Tensor
) -> tuple[Tensor, list[Tensor | None]]:
    """Return the gradient of the input that these weights share, and what autograd should get for each weight."""
    grad_x = None
    grad_weights = []
    for grad_output, weight in zip(grad_outputs, weights, strict=True):
        grad_x = linear.product(grad_output, weight.t(), grad_x)
        grad_weights.append(linear.weight_gradient(weight, grad_output, x))
    assert grad_x is not None
    return grad_x, grad_weights


def _gated_linears(gate: Tensor, up: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
    activated = F.silu(gate).mul_(up)
    return tuple(linear.project(activated, weight) for weight in weights)


class _GatedLinears(torch.autograd.Function):
    """Linear layers on silu(gate) * up. It saves two of the four wide tensors that autograd would save."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(gate, up, *weights)
        return _gated_linears(gate, up, *weights)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, *weights = ctx.saved_tensors
        silu = F.silu(gate)
        activated = silu * up
        grad_activated, grad_weights = _linears_backward(grad_outputs, weights, activated)

        # The memory of `activated` and of `silu` is used again.
        grad_silu = torch.mul(grad_activated, up, out=activated)
        grad_gate = torch.ops.aten.silu_backward(grad_silu, gate, grad_input=grad_silu)
        grad_up = silu.mul_(grad_activated)
        return grad_gate, grad_up, *grad_weights
