"""How the actor's weights reach vLLM: all of them at every change, or the frozen ones once and then the adapter."""

import logging
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from orarl.errors import RunError
from orarl.models import Family
from orarl.workers.weights import Weights, lora

LORA_RANKS = 8, 16, 32, 64, 128, 256, 320, 512  # the sizes that vLLM makes room for


class WholeWeights:
    """With any adapter merged in. vLLM starts with random weights, and reads none from disk."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.request_options: dict[str, Any] = {}
        # After a reload, a tied CPU engine keeps its old head. So the engine is untied, and gets the tensor twice.
        names: dict[Tensor, list[str]] = {}
        for name, parameter in weights.policy.model.named_parameters(remove_duplicate=False):
            names.setdefault(parameter, []).append(name)
        self.aliases = {first: others for first, *others in names.values() if others}

    def engine_options(self) -> dict[str, Any]:
        return {"load_format": "dummy", "hf_overrides": _untie}

    def send(self, llm: Any) -> None:
        tensors = self.weights.named_tensors()
        named = ((alias, tensor) for name, tensor in tensors for alias in (name, *self.aliases.get(name, ())))
        with _missing_weights_raise():
            llm.collective_rpc("reload_weights", kwargs={"weights_iterator": named})

    def close(self) -> None:
        pass


class AdapterOnly(WholeWeights):
    """vLLM applies the adapter beside the frozen weights, as the actor does, so no rounding swallows it."""

    def __init__(self, weights: Weights, rank: int) -> None:
        super().__init__(weights)
        self.rank, self.folder = rank, tempfile.TemporaryDirectory(prefix="orarl")

    def engine_options(self) -> dict[str, Any]:
        """The frozen weights go in while vLLM builds its model, as it renames those that it gives adapters."""
        from vllm.model_executor.model_loader import DummyModelLoader, register_model_loader

        weights = self.weights

        @register_model_loader("orarl")
        class FromActor(DummyModelLoader):
            def load_weights(self, model: Any, model_config: Any) -> None:
                nonlocal weights
                with torch.no_grad():
                    loaded = model.load_weights(weights.named_tensors(merged=False))
                del weights  # vLLM keeps this class for good
                if missing := sorted(dict(model.named_parameters()).keys() - loaded):
                    raise RunError(f"vLLM did not take all of the actor's weights. It lacks {missing[:3]}.")

        room = next(size for size in LORA_RANKS if size >= self.rank)
        return {"load_format": "orarl", "enable_lora": True, "max_lora_rank": room}

    def send(self, llm: Any) -> None:
        """Through a folder, which is the only way in that vLLM has."""
        from vllm.lora.request import LoRARequest

        if old := self.request_options.get("lora_request"):
            llm.llm_engine.remove_lora(old.lora_int_id)
            shutil.rmtree(old.lora_path)
        number = self.weights.version + 1
        path = Path(self.folder.name, str(number))
        lora.save_adapter(self.weights.policy.model, self.weights.adapter(), path)
        self.request_options = {"lora_request": LoRARequest(str(number), number, str(path))}

    def close(self) -> None:
        self.folder.cleanup()


def sender_for(weights: Weights, family: Family, ranks: int) -> WholeWeights:
    """For an engine of so many ranks. vLLM's adapters take no float32 on a GPU, and fail across ranks on a CPU."""
    rank = max((layer.r[lora.ADAPTER] for layer in lora.adapted_layers(weights.policy.model)), default=0)
    has_kernels = weights.policy.device.type == "cpu" or weights.dtype != torch.float32
    fits = family.vllm_takes_adapters and has_kernels and ranks == 1 and 0 < rank <= LORA_RANKS[-1]
    return AdapterOnly(weights, rank) if fits else WholeWeights(weights)


def _untie(config: Any) -> Any:
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    return config


@contextmanager
def _missing_weights_raise() -> Iterator[None]:
    """vLLM only logs the weights that a reload left out; sampling with those would be silently wrong."""

    def check(record: logging.LogRecord) -> bool:
        if "not loaded" in record.getMessage():
            raise RunError(f"vLLM did not take all of the actor's weights. {record.getMessage()}")
        return False

    logger = logging.getLogger("vllm.v1.worker.gpu_model_runner")
    level = logger.level
    logger.setLevel(logging.WARNING)
    logger.addFilter(check)
    try:
        yield
    finally:
        logger.removeFilter(check)
        logger.setLevel(level)
