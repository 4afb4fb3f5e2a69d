"""How the actor's weights reach vLLM: all of them at every change, or the frozen ones once and then the adapter."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from orarl.errors import RunError
from orarl.models import Family
from orarl.workers.weights import Weights, lora

LORA_RANKS = 8, 16, 32, 64, 128, 256, 320, 512  # the sizes that vLLM makes room for


class WholeWeights:
    """With any adapter merged in. vLLM reads no weights from disk."""

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.request_options: dict[str, Any] = {}
        # After a reload, a tied CPU engine keeps its old head. So the engine is untied, and gets the tensor twice.
        names: dict[Tensor, list[str]] = {}
        for name, parameter in weights.policy.model.named_parameters(remove_duplicate=False):
            names.setdefault(parameter, []).append(name)
        self.aliases = {first: others for first, *others in names.values() if others}

    def engine_options(self) -> dict[str, Any]:
        return {"load_format": _register_loader(self._untied_tensors()), "hf_overrides": _untie}

    def send(self, llm: Any) -> None:
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": self._untied_tensors()})

    def _untied_tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in self.weights.named_tensors():
            for alias in (name, *self.aliases.get(name, ())):
                yield alias, tensor

    def close(self) -> None:
        pass


class AdapterOnly(WholeWeights):
    """vLLM applies the adapter beside the frozen weights, as the actor does, so no rounding swallows it."""

    def __init__(self, weights: Weights, rank: int) -> None:
        super().__init__(weights)
        self.rank, self.folder = rank, tempfile.TemporaryDirectory(prefix="orarl")

    def engine_options(self) -> dict[str, Any]:
        """The frozen weights go in only while vLLM builds its model, as it then renames those that get adapters."""
        room = next(size for size in LORA_RANKS if size >= self.rank)
        load_format = _register_loader(self.weights.named_tensors(merged=False))
        return {"load_format": load_format, "enable_lora": True, "max_lora_rank": room}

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


def _register_loader(tensors: Iterator[tuple[str, Tensor]]) -> str:
    """Return a `load_format` with which vLLM builds its model from these tensors.

    A reload only logs the weights that it left out, and sampling with those would be silently wrong. Every reload has
    the names of this first load, so they are checked here.
    """
    from vllm.model_executor.model_loader import DummyModelLoader, register_model_loader

    @register_model_loader("orarl")
    class FromActor(DummyModelLoader):
        def load_weights(self, model: Any, model_config: Any) -> None:
            with torch.no_grad():
                loaded = model.load_weights(tensors)
            if missing := sorted(dict(model.named_parameters()).keys() - loaded):
                raise RunError(f"vLLM did not take all of the actor's weights. It lacks {missing[:3]}.")

    return "orarl"


def _untie(config: Any) -> Any:
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    return config
