"""Send an export to the Hugging Face Hub, or to the server that `HF_ENDPOINT` names."""

from pathlib import Path

from huggingface_hub import HfApi

from orarl.errors import InputError, RunError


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
    try:  # an earlier model's shards or adapter would be loaded in place of this one
        stale = ["model*.safetensors*", "adapter_config.json", "adapter_model.safetensors"]
        HfApi().upload_folder(repo_id=name, folder_path=folder, commit_message=message, delete_patterns=stale)
    except Exception as error:
        raise RunError(
            f"The upload failed ({str(error).strip()[:200]!r}). The export is whole; send it with: "
            f"hf upload {name} {folder}"
        ) from error
