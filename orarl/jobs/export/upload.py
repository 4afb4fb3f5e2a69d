"""Send an export to the Hugging Face Hub, or to the server that `HF_ENDPOINT` names."""

import logging
import tempfile
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from orarl.errors import InputError, RunError
from orarl.jobs.export.card import is_unedited
from orarl.models.copying import is_small_file
from orarl.models.hub import ADAPTER_CONFIG, ADAPTER_TENSORS
from orarl.trainer.run.export import is_shard_or_template

logger = logging.getLogger(__name__)
CARD = "README.md"


def prepare_repository(name: str, public: bool) -> str:
    """Create it if need be, and return its full name. One that is there keeps who may see it."""
    api = HfApi()
    try:
        name = api.create_repo(name, private=not public, exist_ok=True).repo_id
        private = api.model_info(name).private
    except Exception as error:  # the hub's client raises its own, httpx's and the system's
        raise InputError(
            f"--upload {name}: the hub refused, or cannot be reached ({str(error).strip()[:200]!r}). Check the name, "
            "and run `hf auth login` or set HF_TOKEN to a token that may write."
        ) from error
    if not private and not public:
        raise InputError(f"--upload {name}: that repository is public. Choose another, or add --public.")
    if private and public:
        raise InputError(f"--upload {name}: that repository is private. Leave out --public, or open it on the hub.")
    return name


def upload(folder: Path, name: str, message: str) -> None:
    """Send the folder in one commit, which deletes the earlier files that would be loaded together with it."""
    api = HfApi()
    paths = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    try:
        there = api.list_repo_files(name)
        if CARD in there and not is_unedited(_card_of(api, name)):
            logger.warning("%s keeps its %s, which someone may have edited. The new one is in %s.", name, CARD, folder)
            paths = [path for path in paths if path != CARD]
        operations: list[CommitOperationAdd | CommitOperationDelete] = [
            *(CommitOperationAdd(path, folder / path) for path in paths),
            *(CommitOperationDelete(path) for path in there if path not in paths and _is_loaded(path)),
        ]
        api.create_commit(name, operations, commit_message=message)
    except Exception as error:  # the hub's client raises its own, httpx's and the system's
        raise RunError(
            f"The upload failed ({str(error).strip()[:200]!r}). The export is whole; send it with: "
            f"hf upload {name} {folder}"
        ) from error


def _card_of(api: HfApi, name: str) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        return Path(api.hf_hub_download(name, CARD, cache_dir=scratch)).read_bytes().decode(errors="replace")


def _is_loaded(path: str) -> bool:
    return is_small_file(path) or is_shard_or_template(path) or path in (ADAPTER_CONFIG, ADAPTER_TENSORS)
