"""The settings under `model.`."""

import importlib.util
from collections.abc import Iterator
from dataclasses import dataclass

from orarl.options import option


@dataclass(frozen=True)
class ModelConfig:
    """Which model is trained, which of its weights are updated, and how it computes."""

    path: str = option(
        "HuggingFaceTB/SmolLM2-135M-Instruct", "The hub name or the folder of a model, or of a LoRA adapter."
    )
    revision: str | None = option(
        None, "A hub model's branch, tag or commit. If unset, the cached one is used, or else the newest."
    )
    adapter: str | None = option(None, "A folder with a LoRA adapter of that model, from which training goes on.")
    dtype: str = option(
        "auto",
        "The compute dtype, for mixed precision with float32 master weights. auto is bfloat16 where the GPU or CPU has "
        "it, and float16 with loss scaling on an older GPU.",
        choices=("auto", "float32", "bfloat16", "float16"),
    )
    lora_rank: int = option(0, "The LoRA rank. 0 is full fine-tuning.", ge=0)
    lora_alpha: float | None = option(None, "The LoRA alpha. If unset, it is twice the rank.", gt=0)
    lora_targets: list[str] = option(
        [], "The names of the linear modules that get an adapter. If empty, all but the head do."
    )
    quantize: str | None = option(
        None, "Hold the blocks' frozen matrices in 4 bits under LoRA, as in QLoRA.", choices=("nf4",)
    )
    freeze: list[str] = option([], "Modules that do not train, as dotted names or patterns: embed_tokens, layers.0.")
    train_vision: bool = option(False, "Also train the vision tower. Its features are then not cached.")
    family: str | None = option(None, "A custom model family, as file.py:Class. If unset, the model's type decides.")
    backend: str = option(
        "auto",
        "Which kernels compute. auto follows the device, and reference is plain torch.",
        choices=("auto", "reference", "cpu", "cuda"),
        free=True,
    )
    trust_remote_code: bool = option(False, "Run Python code that comes with the model.", free=True)

    def for_frozen_model(self, path: str) -> "ModelConfig":
        """Return the settings of a frozen model, such as a teacher. It computes as this one does, with no adapters."""
        return ModelConfig(path, dtype=self.dtype, backend=self.backend, trust_remote_code=self.trust_remote_code)

    def problems(self) -> Iterator[str]:
        """Yield a message for each combination of settings that cannot work."""
        if not self.lora_rank and (self.lora_alpha or self.lora_targets):
            yield "model.lora_alpha and model.lora_targets do nothing with model.lora_rank=0. Set a rank."
        if self.train_vision and self.lora_rank:
            yield "model.train_vision needs model.lora_rank=0: adapters go on the language model only."

    def missing_packages(self) -> list[str]:
        """Return a message for each optional package that these settings need and that is not installed."""
        if self.quantize and importlib.util.find_spec("bitsandbytes") is None:
            return ['model.quantize needs bitsandbytes. In the checkout, run: pip install ".[quantize]"']
        return []
