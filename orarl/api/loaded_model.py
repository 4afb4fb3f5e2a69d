"""Store a model that the user has already loaded, so that it trains as a model folder does.

Workers on other ranks, a resumed run and an export all read the starting model from disk. It is stored under a digest
of its files, in `starting_model/` of the run folder, or of `runs/` where no folder is named.
"""

import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import nn
from transformers import PreTrainedModel

from orarl.errors import InputError, brief, saving
from orarl.models.hub import ADAPTER_CONFIG, ADAPTER_TENSORS
from orarl.models.settings import ModelConfig
from orarl.runtime.digests import files_digest
from orarl.workers.weights.loading import load_model

logger = logging.getLogger(__name__)
FOLDER_NAME = "starting_model"
LIBRARIES = "transformers", "peft", "accelerate", "torch"  # their hooks change no output


@contextmanager
def stored_model(model: Any, tokenizer: Any, output_dir: Any, settings: Mapping[str, Any]) -> Iterator[dict[str, Any]]:
    """Yield the config values that name `model`. If the block fails, a copy that was written for it is removed."""
    if isinstance(model, str | os.PathLike):
        if tokenizer is not None:
            raise InputError(f"tokenizer is for a loaded model, and model={str(model)!r} has its own. Load it first.")
        yield {"model.path": model}
        return

    base, peft_model = _unwrap(model)
    if tokenizer is None:
        raise InputError("A loaded model needs its tokenizer. Pass tokenizer=, or for a vision model its processor.")
    _check_can_be_stored(base)
    parent = Path(output_dir or settings.get("trainer.output_dir") or "runs").expanduser().absolute() / FOLDER_NAME
    new_parents = [folder for folder in (parent, *parent.parents) if not folder.exists()]
    new_folder = None
    try:
        with saving(parent):
            parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".", dir=parent) as scratch:
                written = Path(scratch) / "written"
                _write(base, peft_model, tokenizer, written)
                _check_same_modules(base, written / "model", bool(settings.get("model.trust_remote_code")))
                folder = parent / files_digest(sorted(written.rglob("*")))
                if not folder.exists():
                    new_folder = written.rename(folder)
        logger.info("Training a copy of the loaded model, from %s. The run's model/ will hold the result.", folder)
        arguments: dict[str, Any] = {"model.path": folder / "model"}
        if peft_model is not None:
            arguments["model.adapter"] = folder / "adapter"
        elif not settings.get("model.lora_rank"):
            arguments["model.freeze"] = _frozen_parameters(base) or None
        yield arguments
    except BaseException:
        if new_folder is not None:
            shutil.rmtree(new_folder)
        for empty in new_parents:
            with suppress(OSError):
                empty.rmdir()
        raise


def _unwrap(model: Any) -> tuple[Any, Any]:
    """Return the transformers model, and the peft model around it or None."""
    if isinstance(model, PreTrainedModel):
        if getattr(model, "_hf_peft_config_loaded", False):
            raise InputError("model has an adapter that transformers added. Add it with peft.get_peft_model instead.")
        return model, None
    from peft import PeftModel

    if not isinstance(model, PeftModel):
        raise InputError(f"model={brief(model)} is not a name, a folder, or a transformers or peft model. Pass one.")
    if len(model.peft_config) > 1:
        raise InputError(f"model has the adapters {list(model.peft_config)}. Keep one, with model.delete_adapter.")
    if any(getattr(module, "merged", False) is True for module in model.modules()):
        raise InputError("model's adapter is merged into its weights. Call model.unmerge_adapter() first.")
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and ".lora_" not in name:
            raise InputError(f"model trains {name} beside its adapter, and only plain LoRA can train. Freeze it.")
    return model.get_base_model(), model


def _check_can_be_stored(model: Any) -> None:
    """Refuse what a model's files cannot hold, since it would be left out of training in silence."""
    if getattr(model, "is_quantized", False):
        raise InputError("model is quantized. Pass its name, with the settings model.quantize=nf4 and model.lora_rank.")
    for name, module in model.named_modules():
        functions = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        if "forward" in vars(module):
            functions.append(module.forward)
        for function in functions:
            function = getattr(function, "func", function)  # of a partial
            if str(getattr(function, "__module__", "")).partition(".")[0] not in LIBRARIES:
                raise InputError(
                    f"model has a hook or a replaced forward on {name or 'itself'}. Only its weights and config reach "
                    "the workers, so remove that."
                )


def _write(base: Any, peft_model: Any, tokenizer: Any, folder: Path) -> None:
    state = None
    if peft_model is not None:
        _write_adapter(peft_model, folder / "adapter")
        tensors = base.state_dict().items()
        state = {key.replace(".base_layer.", "."): tensor for key, tensor in tensors if ".lora_" not in key}
    base.save_pretrained(folder / "model", state_dict=state)
    tokenizer.save_pretrained(folder / "model")


def _write_adapter(model: Any, folder: Path) -> None:
    """Write the two files of an adapter. peft's own order of the target modules differs from process to process."""
    from peft import get_peft_model_state_dict

    ((name, config),) = model.peft_config.items()
    folder.mkdir(parents=True)
    tensors = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / ADAPTER_TENSORS)
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config.to_dict(), sort_keys=True, default=sorted))


def _check_same_modules(model: Any, folder: Path, trust_remote_code: bool) -> None:
    """Check that the stored config builds the modules that the user's model has."""
    rebuilt = load_model(str(folder), ModelConfig("model", trust_remote_code=trust_remote_code), weights=False)
    expected = _module_types(rebuilt)
    for name, type_name in _module_types(model).items():
        if expected.get(name) != type_name:
            raise InputError(
                f"model has a {type_name} as {name or 'its class'}, where its config builds "
                f"{expected.get(name, 'nothing')}. Only its weights and config reach the workers, so undo that."
            )


def _module_types(module: nn.Module, prefix: str = "") -> dict[str, str]:
    """Map each module's dotted name to the name of its class. A LoRA layer counts as the layer that it wraps."""
    module = getattr(module, "base_layer", module)
    types = {prefix: type(module).__name__}
    for name, child in module.named_children():
        types |= _module_types(child, f"{prefix}.{name}" if prefix else name)
    return types


def _frozen_parameters(model: nn.Module) -> list[str]:
    return [name for name, parameter in model.named_parameters() if not parameter.requires_grad]
