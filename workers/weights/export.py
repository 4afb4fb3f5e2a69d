"""Write a trained model as its source was written: the same tensors under the same names, but for their values."""

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import save_torch_state_dict
from safetensors import safe_open
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from orarl.errors import InputError
from orarl.models.copying import copy_small_files
from orarl.models.files import ModelFiles
from orarl.workers.weights import lora
from orarl.workers.weights.local import Weights


def export_model(
    weights: Weights, files: ModelFiles, template_kwargs: Mapping[str, Any], folder: Path, adapter_folder: Path
) -> None:
    """Write a plain transformers model, and the adapter by itself if there is one. All ranks take part.

    The model is in the compute type. With an adapter it is in float32, as bfloat16 would round most of that away.
    """
    writes, model = weights.rank == 0, weights.policy.model
    dtype = torch.float32 if (adapter := weights.adapter()) else weights.dtype
    state = {name: tensor.cpu() for name, tensor in weights.named_tensors(dtype) if writes}
    if not writes:
        return
    write_model(model, state, files, template_kwargs, folder, dtype)
    if adapter:
        lora.save_adapter(model, adapter, adapter_folder)


def write_model(
    model: Any,
    state: dict[str, Tensor],
    files: ModelFiles,
    template_kwargs: Mapping[str, Any],
    folder: Path,
    dtype: torch.dtype,
) -> None:
    """`state` holds the plain model's weights, in `dtype`."""
    state = as_in_source(model, state, files.folder)
    state |= dict(_stored(files.folder, but=state))  # buffers, and what transformers does not load
    folder.mkdir(parents=True, exist_ok=True)
    save_torch_state_dict(_unshared(state), folder, max_shard_size="50GB", metadata={"format": "pt"})
    copy_small_files(files, folder, str(dtype).removeprefix("torch."), template_kwargs)
    for path in folder.glob("*.safetensors"):
        shutil.copymode(folder / "config.json", path)  # safetensors ignores the umask


def check_exportable(model: Any, folder: str) -> None:
    """On the shapes alone."""
    shapes = {name: torch.empty(tensor.shape, device="meta") for name, tensor in model.named_parameters()}
    as_in_source(model, dict(lora.plain(model, shapes, shapes.__getitem__, merged=False)), folder)


def as_in_source(model: Any, state: dict[str, Tensor], folder: str) -> dict[str, Tensor]:
    """transformers renames and fuses tensors as it loads them. A tied tensor is stored under each name that it had."""
    shapes = {name: tensor.shape for name, tensor in _stored(folder, values=False)}
    names: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name.replace(".base_layer.", "."))
    tied = [group for group in names.values() if len(group) > 1 and group[0] in state]
    single = {name: tensor for name, tensor in state.items() if not any(name in group for group in tied)}
    as_they_are = {name: tensor for name, tensor in single.items() if shapes.get(name) == tensor.shape}
    renamed = revert_weight_conversion(model, {name: t for name, t in single.items() if name not in as_they_are})
    wanted = [({name: tensor}, name) for name, tensor in sorted(renamed.items(), key=lambda item: len(item[0]))]
    for group in tied:
        aliases = dict.fromkeys(group, state[group[0]])
        wanted.append((aliases | revert_weight_conversion(model, aliases), group[0]))

    result = dict(as_they_are)
    for aliases, _ in wanted:
        result |= {name: tensor for name, tensor in aliases.items() if shapes.get(name) == tensor.shape}
    for aliases, title in wanted:
        found = {
            _namesake(name, tensor, shapes, result): tensor for name, tensor in aliases.items() if name not in result
        }
        if not (found.keys() - {None} or aliases.keys() & result.keys()):
            raise InputError(
                f"model.path could not be exported, as no tensor in {folder} is known to hold its {title}. Load it "
                "with transformers, save it with save_pretrained, and train that copy."
            )
        result |= {name: tensor for name, tensor in found.items() if name}
    return result


def _namesake(name: str, tensor: Tensor, shapes: Mapping[str, Any], taken: Mapping[str, Tensor]) -> str | None:
    """The one stored tensor of its shape whose name ends most like it. Models differ in what they put first."""
    parts = name.split(".")
    for start in range(len(parts) - 1):
        ending = "." + ".".join(parts[start:])
        alike = [other for other in shapes if f".{other}".endswith(ending) and other not in taken]
        if alike := [other for other in alike if shapes[other] == tensor.shape]:
            if len(alike) > 1:  # as in a vision tower of the same shape. The other tensors say which part is ours
                alike = [one for one in alike if any(other.startswith(one.partition(".")[0] + ".") for other in taken)]
            return alike[0] if len(alike) == 1 else None
    return None


def _stored(folder: str, but: Mapping[str, Tensor] | None = None, values: bool = True) -> Iterator[tuple[str, Tensor]]:
    """The tensors in the files that transformers reads."""
    from transformers.utils.hub import get_checkpoint_shard_files

    names = "model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json"
    first = next(filter(Path.exists, (Path(folder) / name for name in names)))
    for path in get_checkpoint_shard_files(folder, str(first))[0] if first.suffix == ".json" else [str(first)]:
        if path.endswith(".bin"):
            tensors = torch.load(path, "cpu" if values else "meta", weights_only=True)
            yield from ((name, tensor) for name, tensor in tensors.items() if name not in (but or ()))
            continue
        with safe_open(path, "pt") as file:
            for name in (name for name in file.keys() if name not in (but or ())):  # noqa: SIM118
                yield (
                    name,
                    file.get_tensor(name) if values else torch.empty(file.get_slice(name).get_shape(), device="meta"),
                )


def _unshared(state: dict[str, Tensor]) -> dict[str, Tensor]:
    """safetensors stores no tied tensor, and no part of a larger one."""
    seen = set()
    for name, tensor in state.items():
        storage = tensor.untyped_storage()
        if storage.data_ptr() in seen or storage.nbytes() != tensor.nbytes:
            state[name] = tensor.clone(memory_format=torch.contiguous_format)
        seen.add(storage.data_ptr())
    return state
