"""The folder in which OraRL caches what it can compute again."""

import os
import stat
from pathlib import Path


def cache_folder() -> Path:
    """Return `$ORARL_CACHE`, or `~/.cache/orarl` if that is not set. The folder may not exist yet."""
    folder = os.environ.get("ORARL_CACHE") or Path.home() / ".cache" / "orarl"
    return Path(folder).absolute()


def private_folder(folder: Path) -> Path:
    """Make a folder that only this user can enter, and return it. Raise `OSError` if it is another user's.

    diskcache unpickles what it finds, and a pickle can run code. So nobody else may write where it reads.
    """
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    status = folder.lstat()
    if not stat.S_ISDIR(status.st_mode) or status.st_uid != os.getuid():
        raise PermissionError("it is a link, or it belongs to another user")
    folder.chmod(0o700)
    return folder
