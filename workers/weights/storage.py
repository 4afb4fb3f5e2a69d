"""A rank's part in writing and reading checkpoints, and in exporting the model."""

import pickle
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path, PosixPath
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException

from orarl import versions
from orarl.errors import InputError
from orarl.models.files import ModelFiles
from orarl.workers.weights.export import export_model
from orarl.workers.weights.local import Weights
from orarl.workers.weights.optimizer import Optimizer

# Not BytesStorageMetadata: torch would unpickle such an entry too, and we store only tensors.
INDEX_TYPES = {
    "torch.distributed.checkpoint.metadata": {
        *("Metadata", "MetadataIndex", "StorageMeta", "TensorStorageMetadata", "ChunkStorageMetadata"),
        *("TensorProperties", "_MEM_FORMAT_ENCODING"),
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size"},
}


class Storage:
    """What training changes, and the ways to write it. Frozen weights come from `model.path` again."""

    def __init__(
        self,
        weights: Weights,
        optimizer: Optimizer,
        ema_models: Mapping[str, Weights],
        files: ModelFiles,
        template_kwargs: dict[str, Any],
    ) -> None:
        """`others` are the further models that change, by name."""
        self.weights, self.optimizer, self.files, self.template_kwargs = weights, optimizer, files, template_kwargs
        self.owners = {"model": weights, **ema_models}

    def version(self) -> int:
        """Grows whenever what a checkpoint holds begins to change."""
        return sum(weights.version for weights in self.owners.values())

    def save(self, folder: Path) -> None:
        save_tensors(self._state(), folder, self.weights.sharded)

    def load(self, folder: Path) -> list[str]:
        """Returns the further models that the checkpoint lacks, as a branch's first may. Those stay as they are."""
        stored = {name.partition(".")[0] for name in _Reader(folder).index.state_dict_metadata}
        lacking = [name for name in self.owners if name != "model" and name not in stored]
        with ExitStack() as stack:
            for weights in self.owners.values():
                stack.enter_context(weights.changing())
            state = {name: part for name, part in self._state().items() if name not in lacking}
            load_tensors(state, folder, self.weights.sharded)
        return lacking

    def export(self, folder: Path, adapter_folder: Path) -> None:
        with system_errors():
            export_model(self.weights, self.files, self.template_kwargs, folder, adapter_folder)

    def _state(self) -> dict[str, Any]:
        state = {key: {name: p.detach() for name, p in own.trainable.items()} for key, own in self.owners.items()}
        return state | {"optimizer": self.optimizer.state_dict()}


def save_tensors(state: dict[str, Any], folder: Path, sharded: bool) -> None:
    with _dcp_errors():
        dcp.save(state, checkpoint_id=folder, no_dist=not sharded)


def load_tensors(state: dict[str, Any], folder: Path, sharded: bool) -> None:
    """Fill the tensors of `state` in place, from a checkpoint of any world size."""
    with _dcp_errors():
        dcp.load(state, storage_reader=_Reader(folder), no_dist=not sharded)


class _Index(pickle.Unpickler):
    """A checkpoint's index is a pickle, which can call any function that it names."""

    def find_class(self, module: str, name: str) -> Any:
        if module in versions.PATHLIB_MODULES and name == "PosixPath":
            return PosixPath
        if name in INDEX_TYPES.get(module, ()) or (
            module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        ):
            return super().find_class(module, name)
        raise InputError(f"names {module}.{name}")


class _Reader(dcp.FileSystemReader):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        try:
            with (folder / ".metadata").open("rb") as file:
                self.index = _Index(file).load()
        except InputError as error:
            raise InputError(
                f"The index of {folder} {error}, which no checkpoint of ours does, and which could run code. It "
                "was not loaded."
            ) from error

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        return self.index


@contextmanager
def system_errors() -> Iterator[None]:
    """safetensors and tokenizers report a full disk in errors of their own."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) or not re.search(r"os error \d+|No space left", str(error)):
            raise
        raise OSError(str(error)) from error


@contextmanager
def _dcp_errors() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")  # "... disabled": one process is what we mean
            yield
    except CheckpointException as error:  # not an Exception, and its text is a traceback per rank
        cause = next(iter(error.failures.values()))[0]
        while not isinstance(cause, OSError) and cause.__context__ is not None:
            cause = cause.__context__
        raise OSError(str(cause)) from error
