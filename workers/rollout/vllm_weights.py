"""How the actor's weights reach vLLM: all of them after each update, or the frozen ones once and then the adapter."""

import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Protocol

import torch
from torch import Tensor

from orarl.errors import RunError
from orarl.models import Family
from orarl.workers.weights import Weights, lora

LOAD_FORMAT = "orarl"
MAX_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # values that vLLM's `max_lora_rank` may have


class WeightSender(Protocol):
    """Keeps a vLLM engine's weights equal to the actor's. vLLM reads no model weights from disk."""

    request_options: dict[str, Any]  # keyword arguments for every `add_request`
    sends_all: bool  # whether `send` overwrites every weight

    def engine_options(self) -> dict[str, Any]:
        """Return the arguments with which `LLM()` builds its model from the actor's weights."""

    def send(self, llm: Any) -> None:
        """Give the engine the actor's current weights."""

    def close(self) -> None:
        """Remove any temporary files."""


class FullWeightSender:
    """Sends all the weights, with any adapter merged in.

    After a reload, a CPU engine with tied embeddings would keep its old head. So the engine is always untied, and a
    tied tensor is sent under each of its names.
    """

    sends_all = True

    def __init__(self, weights: Weights) -> None:
        self.weights = weights
        self.request_options: dict[str, Any] = {}
        names: dict[Tensor, list[str]] = {}
        for name, parameter in weights.policy.model.named_parameters(remove_duplicate=False):
            names.setdefault(parameter, []).append(name)
        self.tied_names = {first: others for first, *others in names.values() if others}

    def engine_options(self) -> dict[str, Any]:
        _register_loader(self._untied_tensors())
        return {"load_format": LOAD_FORMAT, "hf_overrides": _untie_embeddings}

    def send(self, llm: Any) -> None:
        llm.collective_rpc("reload_weights", kwargs={"weights_iterator": self._untied_tensors()})

    def close(self) -> None:
        pass

    def _untied_tensors(self) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in self.weights.named_tensors():
            yield name, tensor
            for tied_name in self.tied_names.get(name, ()):
                yield tied_name, tensor


class AdapterSender:
    """Sends only the LoRA adapter. vLLM applies it beside the frozen weights, so no rounding swallows a small one."""

    sends_all = False

    def __init__(self, weights: Weights, lora_rank: int) -> None:
        self.weights = weights
        self.lora_rank = lora_rank
        self.request_options: dict[str, Any] = {}
        self.folder = tempfile.TemporaryDirectory(prefix="orarl")

    def engine_options(self) -> dict[str, Any]:
        # The frozen weights can go in only while vLLM builds its model, as it then renames those that get adapters.
        _register_loader(self.weights.named_tensors(merged=False))
        max_lora_rank = min(rank for rank in MAX_LORA_RANKS if rank >= self.lora_rank)
        return {"load_format": LOAD_FORMAT, "enable_lora": True, "max_lora_rank": max_lora_rank}

    def send(self, llm: Any) -> None:
        from vllm.lora.request import LoRARequest

        previous = self.request_options.get("lora_request")
        if previous is not None:
            llm.llm_engine.remove_lora(previous.lora_int_id)
            shutil.rmtree(previous.lora_path)
        lora_id = self.weights.version + 1  # vLLM's ids start at 1.
        path = Path(self.folder.name, str(lora_id))  # vLLM takes an adapter only from a folder.
        lora.save_adapter(self.weights.policy.model, self.weights.adapter(), path)
        self.request_options = {"lora_request": LoRARequest(str(lora_id), lora_id, str(path))}

    def close(self) -> None:
        self.folder.cleanup()


def choose_sender(weights: Weights, family: Family, tensor_parallel: int) -> WeightSender:
    """Return a sender of the adapter alone where vLLM can apply it, and else one of all the weights."""
    layers = lora.adapted_layers(weights.policy.model)
    lora_rank = max((layer.r[lora.ADAPTER] for layer in layers), default=0)
    if not family.vllm_takes_adapters or not 0 < lora_rank <= MAX_LORA_RANKS[-1]:
        return FullWeightSender(weights)
    # vLLM's adapters take no float32 on a GPU, and fail across ranks on a CPU.
    is_float32_on_gpu = weights.policy.device.type != "cpu" and weights.dtype == torch.float32
    if is_float32_on_gpu or tensor_parallel > 1:
        return FullWeightSender(weights)
    return AdapterSender(weights, lora_rank)


def _register_loader(tensors: Iterator[tuple[str, Tensor]]) -> None:
    """Make `LOAD_FORMAT` build vLLM's model from these tensors.

    A reload only logs the weights that it left out, and sampling with those would be silently wrong. Every reload has
    the names of this first load, so they are checked here.
    """
    from vllm.model_executor.model_loader import DummyModelLoader, register_model_loader

    @register_model_loader(LOAD_FORMAT)
    class ActorLoader(DummyModelLoader):
        def load_weights(self, model: Any, model_config: Any) -> None:
            with torch.no_grad():
                loaded = model.load_weights(tensors)
            missing = sorted(dict(model.named_parameters()).keys() - loaded)
            if missing:
                raise RunError(f"vLLM did not take all of the actor's weights. It lacks {missing[:3]}.")


def _untie_embeddings(config: Any) -> Any:
    config.tie_word_embeddings = False
    config.get_text_config().tie_word_embeddings = False
    return config
