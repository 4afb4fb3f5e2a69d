"""The folder in which OraRL caches what it can compute again."""

import os
from pathlib import Path


def cache_folder() -> Path:
    """Return `$ORARL_CACHE`, or `~/.cache/orarl` if that is not set. The folder may not exist yet."""
    folder = os.environ.get("ORARL_CACHE") or Path.home() / ".cache" / "orarl"
    return Path(folder).absolute()
