"""The sizes of a model that decide its memory and its arithmetic. They come from its config alone."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from operator import mul
from typing import Any

from torch import Tensor

from orarl import versions
from orarl.models import Family, find_family
from orarl.models.settings import ModelConfig
from orarl.workers.model.building import decoder_layers
from orarl.workers.weights.quantized import quantizable


@dataclass(frozen=True)
class Shape:
    """Counts of parameters, and then widths, in values per token."""

    config: Any  # of the language model
    family: Family
    shares_prefix: bool
    parameters: int
    trainable: int
    quantized: int
    block: int  # those of the largest block
    outside_blocks: int
    largest: int  # those of the largest tensor
    trains_head: bool
    linear: int  # those of the blocks' linear layers
    linear_sides: int  # their rows and columns, which is what one rank of LoRA adds
    active: int  # those of the blocks that a token is multiplied by
    lora: bool

    vocabulary: int
    hidden: int
    inner: int  # of the MLP, or of a token's experts together
    queries: int
    keys: int
    head_norms: bool  # whether queries and keys have norms
    attention_layers: int
    recurrent_layers: int
    channels: int  # a recurrent layer's queries, keys and values together
    recurrent_heads: int
    recurrent_values: int
    memory: int  # what a recurrent layer keeps per row, not per token
    tower_layer: int  # what a layer of the vision tower holds, per token that it makes
    trained_tower_layers: int

    @property
    def layers(self) -> int:
        return self.attention_layers + self.recurrent_layers

    def with_lora(self, rank: int, quantized: bool) -> "Shape":
        """As it would be with adapters on every linear layer, unless it has some."""
        added = 0 if self.lora else rank * self.linear_sides
        frozen = replace(self, lora=True, trains_head=False, trained_tower_layers=0, quantized=self.linear * quantized)
        return replace(frozen, parameters=self.parameters + added, trainable=added or self.trainable)


def shape_of(model: Any, settings: ModelConfig, share_prefix: bool) -> Shape:
    """Of a model with its adapters, which needs no weights."""
    config, family = model.config.get_text_config(), find_family(model.config, settings.family)
    blocks, linear = decoder_layers(model), [module.weight for module in quantizable(model).values()]
    head = model.get_output_embeddings().weight
    vocabulary, hidden = head.shape

    layers = versions.layer_configs(config)

    def size(*names: str, default: int = 0, of: Any = layers[0]) -> int:
        return next((value for name in names if isinstance(value := getattr(of, name, None), int) and value), default)

    heads, chosen = size("num_attention_heads", default=1), size("num_experts_per_tok", default=1)
    widths = [size("head_dim", default=hidden // heads, of=layer) for layer in layers]
    key_heads = [size("num_key_value_heads", default=heads, of=layer) for layer in layers]
    keys = sum(map(mul, widths, key_heads)) // len(layers)
    in_blocks = [parameter for block in blocks for parameter in block.parameters()]
    experts = _count(p for p in in_blocks if p.ndim == 3 and chosen > 1)
    recurrent = [module for module in model.modules() if type(module).__name__ == family.recurrent_layer]
    rule, tower = recurrent[0] if recurrent else None, getattr(model.config, "vision_config", None)
    patches = size("spatial_merge_size", of=tower, default=size("scale_factor", of=model.config)) ** 2
    return Shape(
        config=config,
        family=family,
        shares_prefix=share_prefix and family.can_share_prefix(model.config),
        parameters=_count(model.parameters()),
        trainable=_count(p for p in model.parameters() if p.requires_grad),
        quantized=_count(linear) if settings.quantize else 0,
        block=max((_count(block.parameters()) for block in blocks), default=0),
        outside_blocks=_count(model.parameters()) - _count(in_blocks),
        largest=max(p.numel() for p in model.parameters()),
        trains_head=head.requires_grad,
        linear=_count(linear),
        linear_sides=sum(sum(weight.shape) for weight in linear),
        active=_count(in_blocks) - experts + experts * chosen // size("num_experts", "num_local_experts", default=1),
        lora=settings.lora_rank > 0,
        vocabulary=vocabulary,
        hidden=hidden,
        inner=chosen * size("moe_intermediate_size", "intermediate_size", default=4 * hidden),
        queries=heads * sum(widths) // len(layers),
        keys=keys + size("indexer_head_dim") // 2,  # an indexer keeps a key for each token, and no value
        head_norms=any(name.endswith("q_norm") for name, _ in model.named_modules()),
        attention_layers=max(1, len(blocks)) - len(recurrent),
        recurrent_layers=len(recurrent),
        channels=size("conv_dim", of=rule),
        recurrent_heads=size("num_v_heads", of=rule),
        recurrent_values=size("value_dim", of=rule),
        memory=size("value_dim", of=rule) * size("head_k_dim", of=rule),
        tower_layer=patches * (12 * size("hidden_size", of=tower) + 2 * size("intermediate_size", of=tower)),
        trained_tower_layers=size("depth", "num_hidden_layers", of=tower) * settings.train_vision,
    )


def _count(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.numel() for tensor in tensors)
