"""The sizes of a model that decide its memory and its FLOPs. No weights are needed to find them."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from orarl import versions
from orarl.models import Family, find_family
from orarl.models.settings import ModelConfig
from orarl.workers.model.building import decoder_layers
from orarl.workers.weights.quantized import quantizable


@dataclass(frozen=True)
class ModelShape:
    """A model's counts of parameters, and the widths of its activations."""

    config: Any  # of the language model
    family: Family
    shares_prefix: bool
    lora: bool
    trains_head: bool
    has_qk_norm: bool

    # Counts of parameters.
    parameters: int
    trainable: int
    pinned: int  # `trainable`, with each tensor rounded up to a power of two, as in pinned host memory
    quantized: int
    largest_block: int
    largest_tensor: int
    outside_blocks: int  # the embedding, the head and any vision tower
    in_linear_layers: int  # of the blocks
    per_lora_rank: int  # what one rank of LoRA on all of those layers adds
    active: int  # those of the blocks that one token is multiplied by

    # Counts of layers.
    attention_layers: int
    recurrent_layers: int
    trained_tower_layers: int

    # Widths, in values for each token.
    vocabulary: int
    hidden: int
    intermediate: int  # of the MLP, or of a token's experts together
    query_width: int  # of all heads together
    key_width: int
    conv_channels: int  # a recurrent layer's queries, keys and values together
    recurrent_heads: int
    recurrent_value_width: int
    recurrent_state: int  # what a recurrent layer keeps for each row, whatever its length
    tower_layer_width: int  # what a layer of the vision tower holds for each token that the tower outputs

    @property
    def layers(self) -> int:
        """The number of blocks."""
        return self.attention_layers + self.recurrent_layers

    def with_lora(self, rank: int, quantized: bool) -> ModelShape:
        """Return the shape with adapters on every linear layer. A model that has adapters keeps those."""
        added = 0 if self.lora else rank * self.per_lora_rank
        return replace(
            self,
            lora=True,
            trains_head=False,
            trained_tower_layers=0,
            parameters=self.parameters + added,
            trainable=added or self.trainable,
            pinned=2 * added or self.pinned,
            quantized=self.in_linear_layers if quantized else 0,
        )


def shape_of(model: Any, settings: ModelConfig, share_prefix: bool) -> ModelShape:
    """Measure a model that has its adapters. It may be on the meta device."""
    config = model.config.get_text_config()
    family = find_family(model.config, settings.family)
    blocks = decoder_layers(model)
    in_blocks = [parameter for block in blocks for parameter in block.parameters()]
    linear_weights = [module.weight for module in quantizable(model).values()]
    head = model.get_output_embeddings().weight
    vocabulary, hidden = head.shape

    layer_configs = versions.layer_configs(config)
    first_layer = layer_configs[0]
    query_width, key_width = _attention_widths(layer_configs, hidden)

    # A mixture of experts holds each layer's experts in 3-dimensional tensors, and a token uses a few of them.
    experts = _size(first_layer, "num_experts", "num_local_experts", default=1)
    experts_per_token = _size(first_layer, "num_experts_per_tok", default=1)
    in_experts = _count(parameter for parameter in in_blocks if parameter.ndim == 3) if experts_per_token > 1 else 0
    mlp_width = _size(first_layer, "moe_intermediate_size", "intermediate_size", default=4 * hidden)

    recurrent_layers = [module for module in model.modules() if type(module).__name__ == family.recurrent_layer]
    recurrent = recurrent_layers[0] if recurrent_layers else None

    tower = getattr(model.config, "vision_config", None)
    patches_per_token = _size(tower, "spatial_merge_size", default=_size(model.config, "scale_factor")) ** 2
    patch_width = 12 * _size(tower, "hidden_size") + 2 * _size(tower, "intermediate_size")

    return ModelShape(
        config=config,
        family=family,
        shares_prefix=share_prefix and family.can_share_prefix(model.config),
        lora=settings.lora_rank > 0,
        trains_head=head.requires_grad,
        has_qk_norm=any(name.endswith("q_norm") for name, _ in model.named_modules()),
        parameters=_count(model.parameters()),
        trainable=_count(parameter for parameter in model.parameters() if parameter.requires_grad),
        pinned=sum(_next_power_of_two(weight.numel()) for weight in model.parameters() if weight.requires_grad),
        quantized=_count(linear_weights) if settings.quantize else 0,
        largest_block=max((_count(block.parameters()) for block in blocks), default=0),
        largest_tensor=max(parameter.numel() for parameter in model.parameters()),
        outside_blocks=_count(model.parameters()) - _count(in_blocks),
        in_linear_layers=_count(linear_weights),
        per_lora_rank=sum(sum(weight.shape) for weight in linear_weights),
        active=_count(in_blocks) - in_experts + in_experts * experts_per_token // experts,
        attention_layers=max(1, len(blocks)) - len(recurrent_layers),
        recurrent_layers=len(recurrent_layers),
        trained_tower_layers=_size(tower, "depth", "num_hidden_layers") if settings.train_vision else 0,
        vocabulary=vocabulary,
        hidden=hidden,
        intermediate=experts_per_token * mlp_width,
        query_width=query_width,
        key_width=key_width,
        conv_channels=_size(recurrent, "conv_dim"),
        recurrent_heads=_size(recurrent, "num_v_heads"),
        recurrent_value_width=_size(recurrent, "value_dim"),
        recurrent_state=_size(recurrent, "value_dim") * _size(recurrent, "head_k_dim"),
        tower_layer_width=patches_per_token * patch_width,
    )


def _attention_widths(layer_configs: list[Any], hidden: int) -> tuple[int, int]:
    """Return the widths of the queries and of the keys, as means over the layers, which may differ."""
    heads = _size(layer_configs[0], "num_attention_heads", default=1)
    queries = 0
    keys = 0
    for layer in layer_configs:
        head_dim = _size(layer, "head_dim", default=hidden // heads)
        queries += heads * head_dim
        keys += _size(layer, "num_key_value_heads", default=heads) * head_dim
    # The estimate counts a value for each key. A sparse attention's indexer has keys only, so half of them count.
    indexer_keys = _size(layer_configs[0], "indexer_head_dim") // 2
    return queries // len(layer_configs), keys // len(layer_configs) + indexer_keys


def _size(source: Any, *names: str, default: int = 0) -> int:
    """Return the first of these attributes that is a positive integer. `source` is a config, a module or None."""
    for name in names:
        value = getattr(source, name, None)
        if isinstance(value, int) and value:
            return value
    return default


def _next_power_of_two(number: int) -> int:
    return 1 << (number - 1).bit_length()


def _count(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)
