"""A rank's part in writing and reading checkpoints, through `torch.distributed.checkpoint`, and in exports."""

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
from torch.distributed.checkpoint.metadata import TensorProperties

from orarl import versions
from orarl.errors import InputError
from orarl.models.files import ModelFiles
from orarl.workers.weights.export import export_model
from orarl.workers.weights.local import Weights
from orarl.workers.weights.optimizer import Optimizer

# A checkpoint's top-level keys are these, and the name of each frozen model that moves.
ACTOR_KEY = "model"
OPTIMIZER_KEY = "optimizer"
LOSS_SCALE_KEY = "loss_scale"  # only in float16

# What a checkpoint's index may name, by module. `BytesStorageMetadata` is left out on purpose: torch would unpickle
# such an entry too, and we store only tensors.
INDEX_TYPES = {
    "torch.distributed.checkpoint.metadata": {
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorStorageMetadata",
        "ChunkStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.serialization": {"_get_layout"},
    "torch": {"Size"},
}


class Storage:
    """Saves and restores all the tensors that training changes. Frozen weights are read from `model.path` again."""

    def __init__(
        self,
        *,
        weights: Weights,
        optimizer: Optimizer,
        ema_models: Mapping[str, Weights],
        files: ModelFiles,
        template_kwargs: dict[str, Any],
    ) -> None:
        """`ema_models` are the frozen models that move toward the actor, by name."""
        self.weights = weights
        self.optimizer = optimizer
        self.models = {ACTOR_KEY: weights, **ema_models}
        self.files = files
        self.template_kwargs = template_kwargs

    def version(self) -> int:
        """Return a number that grows whenever anything that a checkpoint holds starts to change."""
        return sum(weights.version for weights in self.models.values())

    def save(self, folder: Path) -> None:
        """Write this rank's shards. All ranks must call this."""
        save_tensors(self._state(), folder, self.weights.sharded)

    def load(self, folder: Path) -> list[str]:
        """Restore a checkpoint, and return the frozen models that it lacks, which stay as they are.

        A branch's first checkpoint may lack one. All ranks must call this.
        """
        stored_keys = {name.partition(".")[0] for name in _SafeReader(folder).index.state_dict_metadata}
        missing = [name for name in self.models if name != ACTOR_KEY and name not in stored_keys]
        with ExitStack() as stack:
            for weights in self.models.values():
                stack.enter_context(weights.changing())
            state = {key: tensors for key, tensors in self._state().items() if key not in missing}
            if LOSS_SCALE_KEY not in stored_keys:  # the run has computed in another dtype so far
                state.pop(LOSS_SCALE_KEY, None)
            load_tensors(state, folder, self.weights.sharded)
        return missing

    def export(self, folder: Path, adapter_folder: Path) -> None:
        """Write the actor as a plain transformers model, and its adapter if it has one. All ranks must call this."""
        with as_os_errors():
            export_model(self.weights, self.files, self.template_kwargs, folder=folder, adapter_folder=adapter_folder)

    def _state(self) -> dict[str, Any]:
        """Return the live tensors, so that loading into them restores the models and the optimiser."""
        state = {}
        for key, weights in self.models.items():
            state[key] = {name: master.detach() for name, master in weights.trainable.items()}
        state[OPTIMIZER_KEY] = self.optimizer.state_dict()
        if self.optimizer.loss_scale.enabled:
            state[LOSS_SCALE_KEY] = self.optimizer.loss_scale.state_dict()
        return state


def save_tensors(state: dict[str, Any], folder: Path, sharded: bool) -> None:
    """Write the tensors of `state`. If they are `sharded`, each rank writes its part."""
    with _checkpoint_errors():
        dcp.save(state, checkpoint_id=folder, no_dist=not sharded)


def load_tensors(state: dict[str, Any], folder: Path, sharded: bool) -> None:
    """Fill the tensors of `state` in place, from a checkpoint of any world size."""
    with _checkpoint_errors():
        dcp.load(state, storage_reader=_SafeReader(folder), no_dist=not sharded)


class _PortableTensorProperties(TensorProperties):
    """Reads only the dtype, as each torch pickles as many fields as it has, and fails on a later one's."""

    def __setstate__(self, state: Any) -> None:
        super().__init__(dtype=state[0])


class _IndexUnpickler(pickle.Unpickler):
    """Loads only what an index of tensors needs. An ordinary unpickler would call any function that the file names."""

    def find_class(self, module: str, name: str) -> Any:
        if module in versions.PATHLIB_MODULES and name == "PosixPath":
            return PosixPath
        if (module, name) == (TensorProperties.__module__, TensorProperties.__name__):
            return _PortableTensorProperties
        is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
        if is_dtype or name in INDEX_TYPES.get(module, ()):
            return super().find_class(module, name)
        raise _ForbiddenName(f"{module}.{name}")


class _ForbiddenName(Exception):
    """An index names something outside `INDEX_TYPES`."""


class _SafeReader(dcp.FileSystemReader):
    """Reads a checkpoint without running any code that its index names."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        try:
            with (folder / ".metadata").open("rb") as file:
                self.index = _IndexUnpickler(file).load()
        except _ForbiddenName as name:
            raise InputError(
                f"The index of {folder} names {name}, which no checkpoint of ours does, and which could run code. It "
                "was not loaded."
            ) from None

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        return self.index


@contextmanager
def as_os_errors() -> Iterator[None]:
    """Raise `OSError` where safetensors or tokenizers report a failed write, such as a full disk, in another type."""
    try:
        yield
    except Exception as error:
        if isinstance(error, OSError) or not re.search(r"os error \d+|No space left", str(error)):
            raise
        raise OSError(str(error)) from error


@contextmanager
def _checkpoint_errors() -> Iterator[None]:
    """Raise `OSError` with the root cause, in place of torch's error, whose text is a traceback for each rank."""
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is")  # "... disabled", which is what we asked for
            yield
    except CheckpointException as error:  # which is not an `Exception`
        cause, _ = next(iter(error.failures.values()))
        while not isinstance(cause, OSError) and cause.__context__ is not None:
            cause = cause.__context__
        raise OSError(str(cause)) from error
