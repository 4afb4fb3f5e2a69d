"""The settings under `model.`."""

import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass

from orarl.options import option


@dataclass(frozen=True)
class ModelConfig:
    """Which model is trained, which of its weights move, and how it computes."""

    path: str = option("HuggingFaceTB/SmolLM2-135M-Instruct", "Hub name or folder, also of a LoRA adapter.")
    revision: str | None = option(None, "A hub model's branch, tag or commit; unset is the cache's, else the newest.")
    adapter: str | None = option(None, "A folder with a LoRA adapter of that model, from which training goes on.")
    dtype: str = option(
        "auto",
        "Compute type; auto is bfloat16 on a GPU that has it, else float32. Master weights are always float32.",
        choices=("auto", "float32", "bfloat16"),
    )
    lora_rank: int = option(0, "LoRA rank; 0 trains the model's own weights.", ge=0)
    lora_alpha: float | None = option(None, "LoRA alpha; unset is twice the rank.", gt=0)
    lora_targets: list[str] = option([], "Linear modules that get an adapter, by name; empty is all but the head.")
    quantize: str | None = option(None, "Hold the blocks' frozen matrices in 4 bits, under LoRA.", choices=("nf4",))
    freeze: list[str] = option([], "Modules that do not train, as dotted names or patterns: embed_tokens, layers.0.")
    train_vision: bool = option(False, "Also train the vision tower. Its features are then not kept.")
    family: str | None = option(None, "file.py:Class of a model family of your own; unset follows the model's type.")
    backend: str = option(
        "auto",
        "Whose kernels compute; auto follows the device, and reference is plain torch.",
        choices=("auto", "reference", "cpu", "cuda"),
        free=True,
    )
    trust_remote_code: bool = option(False, "Run Python code that comes with the model.", free=True)

    def plain(self, path: str) -> "ModelConfig":
        """For a model that only computes, such as a teacher: in the same type, with no adapters."""
        return ModelConfig(path, dtype=self.dtype, backend=self.backend, trust_remote_code=self.trust_remote_code)

    def problems(self) -> Iterator[str]:
        if not self.lora_rank and (self.lora_alpha or self.lora_targets):
            yield "model.lora_alpha and model.lora_targets do nothing with model.lora_rank=0. Set a rank."
        if self.train_vision and self.lora_rank:
            yield "model.train_vision needs model.lora_rank=0: adapters go on the language model only."

    def missing_packages(self) -> list[str]:
        missing = bool(self.quantize) and importlib.util.find_spec("bitsandbytes") is None
        return ['model.quantize needs bitsandbytes. In the checkout, run: pip install ".[quantize]"'] * missing
