"""Write a trained model in the layout of its source: the same tensors under the same names, with their new values."""

import shutil
from collections.abc import Container, Iterator, Mapping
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

# In the order in which transformers looks for them.
WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
MAX_SHARD_SIZE = "50GB"


def export_model(
    weights: Weights, files: ModelFiles, template_kwargs: Mapping[str, Any], folder: Path, adapter_folder: Path
) -> None:
    """Write a plain transformers model, and the adapter by itself if there is one. All ranks must call this.

    The model is in the compute dtype. With an adapter it is in float32, as bfloat16 would round most of that away.
    """
    adapter = weights.adapter()
    dtype = torch.float32 if adapter else weights.dtype
    state = {}
    for name, tensor in weights.named_tensors(dtype):  # every rank takes part in gathering each tensor
        if weights.rank == 0:
            state[name] = tensor.cpu()
    if weights.rank > 0:
        return
    model = weights.policy.model
    write_model(model, state, files=files, template_kwargs=template_kwargs, folder=folder, dtype=dtype)
    if adapter:
        lora.save_adapter(model, adapter, adapter_folder)


def write_model(
    model: Any,
    state: dict[str, Tensor],
    *,
    files: ModelFiles,
    template_kwargs: Mapping[str, Any],
    folder: Path,
    dtype: torch.dtype,
) -> None:
    """Write a model folder. `state` holds the weights in `dtype`, with any adapters merged."""
    state = to_source_names(model, state, files.folder)
    untrained = dict(_stored(files.folder, skip=state))  # buffers, and tensors that transformers does not load
    state.update(untrained)
    folder.mkdir(parents=True, exist_ok=True)
    _unshare_storage(state)
    save_torch_state_dict(state, folder, max_shard_size=MAX_SHARD_SIZE, metadata={"format": "pt"})
    copy_small_files(files, folder, str(dtype).removeprefix("torch."), template_kwargs)
    for path in folder.glob("*.safetensors"):
        shutil.copymode(folder / "config.json", path)  # safetensors ignores the umask


def check_exportable(model: Any, folder: str) -> None:
    """Check that the model can be exported in the layout of `folder`, without reading or copying any weights."""
    shapes = {name: torch.empty(parameter.shape, device="meta") for name, parameter in model.named_parameters()}
    state = dict(lora.base_tensors(model, shapes, shapes.__getitem__, merged=False))
    to_source_names(model, state, folder)


def to_source_names(model: Any, state: dict[str, Tensor], folder: str) -> dict[str, Tensor]:
    """Return the tensors under the names that they have in `folder`. Raise `InputError` if one has no place there.

    transformers renames and fuses tensors as it loads them, and `revert_weight_conversion` undoes most of that. What
    still has no match is found by its shape and the end of its name. A tied tensor is stored under each of the names
    that the source has for it.
    """
    stored_shapes = {name: tensor.shape for name, tensor in _stored(folder, values=False)}

    def exact_matches(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        return {name: tensor for name, tensor in tensors.items() if stored_shapes.get(name) == tensor.shape}

    tied_groups = [names for names in _tied_names(model) if names[0] in state]
    tied = {name for names in tied_groups for name in names}
    untied = {name: tensor for name, tensor in state.items() if name not in tied}
    result = exact_matches(untied)

    # Each entry holds the possible names of one tensor, of which at least one must be placed. The first is for errors.
    unplaced: list[dict[str, Tensor]] = []
    reverted = revert_weight_conversion(model, {name: tensor for name, tensor in untied.items() if name not in result})
    for name in sorted(reverted, key=len):
        unplaced.append({name: reverted[name]})
    for names in tied_groups:
        aliases = dict.fromkeys(names, state[names[0]])
        unplaced.append(aliases | revert_weight_conversion(model, aliases))

    # All exact matches come first, so that no near match takes the place of one.
    for aliases in unplaced:
        result.update(exact_matches(aliases))
    for aliases in unplaced:
        near_matches = {}
        for name, tensor in aliases.items():
            match = None if name in result else _match_by_suffix(name, tensor, stored_shapes, taken=result)
            if match is not None:
                near_matches[match] = tensor
        if not near_matches and not any(name in result for name in aliases):
            raise InputError(
                f"model.path could not be exported, as no tensor in {folder} is known to hold its "
                f"{next(iter(aliases))}. Load it with transformers, save it with save_pretrained, and train that copy."
            )
        result.update(near_matches)
    return result


def _tied_names(model: Any) -> list[list[str]]:
    """Return the names of each parameter that has several, such as a tied embedding and head."""
    names: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names.setdefault(id(parameter), []).append(name.replace(".base_layer.", "."))
    return [group for group in names.values() if len(group) > 1]


def _match_by_suffix(
    name: str, tensor: Tensor, stored_shapes: Mapping[str, torch.Size], taken: Mapping[str, Tensor]
) -> str | None:
    """Return the one free stored name of this shape that shares the longest suffix with `name`, if there is one.

    Checkpoints differ in their prefixes: `model.language_model.norm.weight` may be stored as `model.norm.weight`.
    """
    free = [other for other, shape in stored_shapes.items() if shape == tensor.shape and other not in taken]
    parts = name.split(".")
    for start in range(len(parts) - 1):
        suffix = "." + ".".join(parts[start:])
        matches = [other for other in free if f".{other}".endswith(suffix)]
        if not matches:
            continue
        if len(matches) > 1:
            # A vision tower may have a tensor of the same shape. Ours is in the top-level module that ours went to.
            used_modules = {other.partition(".")[0] for other in taken if "." in other}
            matches = [match for match in matches if match.partition(".")[0] in used_modules]
        return matches[0] if len(matches) == 1 else None
    return None


def _stored(folder: str, skip: Container[str] = (), values: bool = True) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors in the files that transformers would read. Without `values`, they are on the meta device."""
    for path in _weight_files(folder):
        if path.endswith(".bin"):
            tensors = torch.load(path, "cpu" if values else "meta", weights_only=True)
            yield from ((name, tensor) for name, tensor in tensors.items() if name not in skip)
            continue
        with safe_open(path, "pt") as file:
            for name in file.keys():  # noqa: SIM118
                if name in skip:
                    continue
                if values:
                    yield name, file.get_tensor(name)
                else:
                    yield name, torch.empty(file.get_slice(name).get_shape(), device="meta")


def _weight_files(folder: str) -> list[str]:
    from transformers.utils.hub import get_checkpoint_shard_files

    candidates = [Path(folder) / name for name in WEIGHT_FILES]
    first = next(path for path in candidates if path.exists())
    if first.suffix != ".json":
        return [str(first)]
    shards, _ = get_checkpoint_shard_files(folder, str(first))
    return shards


def _unshare_storage(state: dict[str, Tensor]) -> None:
    """Give each tensor separate memory, in place. safetensors stores no tied tensor, and no view of a larger one."""
    seen = set()
    for name, tensor in state.items():
        storage = tensor.untyped_storage()
        if storage.data_ptr() in seen or storage.nbytes() != tensor.nbytes:
            state[name] = tensor.clone(memory_format=torch.contiguous_format)
        seen.add(storage.data_ptr())
