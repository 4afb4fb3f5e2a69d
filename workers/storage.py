"""A rank's part in writing and reading checkpoints, and in exporting the model."""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.api import CheckpointException

from orarl.workers.model.lora import save_adapter
from orarl.workers.model.weights import Weights


def save_tensors(state: dict[str, Any], folder: Path, sharded: bool) -> None:
    with _dcp_errors():
        dcp.save(state, checkpoint_id=folder, no_dist=not sharded)


def load_tensors(state: dict[str, Any], folder: Path, sharded: bool) -> None:
    """Fill the tensors of `state` in place, from a checkpoint of any world size."""
    with _dcp_errors():
        dcp.load(state, checkpoint_id=folder, no_dist=not sharded)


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


def export_model(weights: Weights, folder: Path, adapter_folder: Path) -> None:
    """Write a plain transformers model in the compute type, and the adapter by itself if there is one."""
    writes, model = weights.rank == 0, weights.policy.model
    state = {name: tensor.cpu() for name, tensor in weights.named_tensors() if writes}
    adapter = {name: weights.full(name).cpu() for name in weights.masters if ".lora_" in name}
    if not writes:
        return
    stored = model.state_dict().keys()
    state |= {name: buffer.cpu() for name, buffer in model.named_buffers() if name in stored}
    model.save_pretrained(folder, state_dict=state)
    config = copy.deepcopy(model.config)  # save_pretrained noted the masters' type
    for part in (config, *(getattr(config, name) for name in config.sub_configs)):
        part.dtype = weights.dtype
    config.save_pretrained(folder)
    if adapter:
        save_adapter(model, adapter, adapter_folder)
