"""Send an export to the Hugging Face Hub, or to the server that `HF_ENDPOINT` names.

The hub's client raises its own errors, those of httpx and those of the system, so this module catches `Exception`.
"""

import logging
import tempfile
from pathlib import Path

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from orarl.errors import InputError, RunError
from orarl.jobs.export.card import CARD_FILE, is_unedited
from orarl.models.copying import is_small_file
from orarl.models.hub import ADAPTER_CONFIG, ADAPTER_TENSORS
from orarl.trainer.run.export import is_shard_or_template

logger = logging.getLogger(__name__)

MAX_ERROR_LENGTH = 200  # characters


def prepare_repository(name: str, public: bool) -> str:
    """Create the repository if need be, and return its full name. The visibility of an existing one never changes."""
    api = HfApi()
    try:
        name = api.create_repo(name, private=not public, exist_ok=True).repo_id
        is_private = api.model_info(name).private
    except Exception as error:
        raise InputError(
            f"--upload {name}: the hub refused, or cannot be reached ({_quote(error)}). Check the name, "
            "and run `hf auth login` or set HF_TOKEN to a token that may write."
        ) from error
    if not is_private and not public:
        raise InputError(f"--upload {name}: that repository is public. Choose another, or add --public.")
    if is_private and public:
        raise InputError(f"--upload {name}: that repository is private. Leave out --public, or open it on the hub.")
    return name


def upload_folder(folder: Path, repository: str, message: str) -> None:
    """Send the folder in one commit, which also deletes the earlier files that would be loaded together with it."""
    api = HfApi()
    paths = sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    try:
        remote_paths = api.list_repo_files(repository)
        if CARD_FILE in remote_paths and not is_unedited(_download_card(api, repository)):
            logger.warning(
                "%s keeps its %s, which someone may have edited. The new one is in %s.", repository, CARD_FILE, folder
            )
            paths = [path for path in paths if path != CARD_FILE]
        additions = [CommitOperationAdd(path, folder / path) for path in paths]
        stale_paths = [path for path in remote_paths if path not in paths and _is_model_file(path)]
        deletions = [CommitOperationDelete(path) for path in stale_paths]
        api.create_commit(repository, [*additions, *deletions], commit_message=message)
    except Exception as error:
        raise RunError(
            f"The upload failed ({_quote(error)}). The export is whole; send it with: hf upload {repository} {folder}"
        ) from error


def _quote(error: Exception) -> str:
    return repr(str(error).strip()[:MAX_ERROR_LENGTH])


def _download_card(api: HfApi, repository: str) -> str:
    with tempfile.TemporaryDirectory() as cache:
        path = Path(api.hf_hub_download(repository, CARD_FILE, cache_dir=cache))
        return path.read_bytes().decode(errors="replace")


def _is_model_file(path: str) -> bool:
    """Tell whether transformers or peft would read this file when they load the repository."""
    return is_small_file(path) or is_shard_or_template(path) or path in (ADAPTER_CONFIG, ADAPTER_TENSORS)
