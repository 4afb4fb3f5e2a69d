"""Digests of values and files. Stored runs hold them, so no function here may change its result."""

import hashlib
import json
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import xxhash

DIGEST_LENGTH = 16  # hexadecimal digits
READ_BLOCK_BYTES = 4 * 2**20


def text_digest(text: str | bytes, length: int = DIGEST_LENGTH) -> str:
    """Return the first `length` hexadecimal digits of the text's SHA-256, which has 64."""
    data = text.encode() if isinstance(text, str) else text
    return hashlib.sha256(data).hexdigest()[:length]


def digest(value: Any) -> str:
    """Return the digest of a JSON value. The order of a mapping's keys does not matter."""
    return text_digest(json.dumps(value, sort_keys=True))


def file_digest(path: Path | str) -> str:
    """Return the digest of a file's whole content. It uses xxHash, which is fast enough for a model's weights."""
    hasher = xxhash.xxh3_128()
    with open(path, "rb") as file:
        while block := file.read(READ_BLOCK_BYTES):
            hasher.update(block)
    return hasher.hexdigest()


def files_digest(paths: Iterable[Path]) -> str:
    """Return one digest of the files' contents, in order. Their names do not count, and missing files are skipped."""
    files = [path for path in paths if path.is_file()]
    with ThreadPoolExecutor() as threads:
        return digest(list(threads.map(file_digest, files)))
