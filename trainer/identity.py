"""What must stay the same for a run to be resumed."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

from orarl.config.options import walk
from orarl.config.schema import Config
from orarl.errors import InputError, brief

DATA, MODEL = "the training rows", "the starting weights"


def run_identity(config: Config, model_folder: str, data_fingerprint: str) -> dict[str, str]:
    """Model and data count by content, and users' code by file name, so that a project can move."""
    settings = {
        key: re.sub(r'"[^"]*/([^"/]*\.py:)', r'"\1', json.dumps(value, sort_keys=True, ensure_ascii=False))
        for key, value, limits in walk(config)
        if not limits["free"] and key not in ("model.path", "data.format_prompt", "data.encoding")
    }
    return settings | {MODEL: _weights_fingerprint(Path(model_folder)), DATA: data_fingerprint}


def check_unchanged(saved: dict[str, Any], now: dict[str, str], folder: Path) -> None:
    changes = [
        f"{key} changed"
        if key in (DATA, MODEL)
        else f"{key} was {brief(saved[key])[1:-1]} and is now {brief(value)[1:-1]}"
        for key, value in now.items()
        if saved.get(key, value) != value
    ]
    if changes:
        raise InputError(
            f"{folder} holds a different run: {'; '.join(changes[:6])}. Undo that to resume it, or choose another "
            f"trainer.output_dir. To go on from its weights, also set model.path={folder / 'model'}."
        )


def _weights_fingerprint(folder: Path) -> str:
    """From a few stretches of each weight file; reading them whole would double the time to start."""
    digest = hashlib.sha256()
    for path in sorted((*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin"))):
        with path.open("rb") as file:
            for part in range(64):
                file.seek(path.stat().st_size * part // 64)
                digest.update(file.read(4096))
    return digest.hexdigest()[:16]
