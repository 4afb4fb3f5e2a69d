"""Keep the responses of an unfinished prediction in `OUT.progress`, from which the same command resumes.

The first line identifies the job. Each further line holds one record's responses, as pairs of text and truncation:

    {"format": 2, "job": "3fa1..."}
    [["Paris", false]]
"""

import json
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from orarl.errors import InputError
from orarl.jobs.generate import GeneratedResponse, ResponseStream
from orarl.redaction import hide
from orarl.runtime import atomic
from orarl.runtime.digests import digest
from orarl.trainer.run.fingerprint import weights_fingerprint
from orarl.trainer.run.migrations.fingerprints import sampled_weights_fingerprint
from orarl.trainer.run.migrations.progress import format_1_job_digest, upgrade_progress_line

logger = logging.getLogger(__name__)

FORMAT = 2
DISK_FULL_REMEDY = "Free some space, and run the same command, which keeps the responses so far."


class ProgressFile:
    """Reads and extends the file."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def resume(self, stream: ResponseStream) -> int:
        """Return the number of finished records. Raise `InputError` if they belong to another job."""
        with atomic.reporting_write_errors(self.path, DISK_FULL_REMEDY):
            self.path.touch()
        with self.path.open("rb") as file:
            header = file.readline()
            finished_count = 0
            intact_size = len(header)
            for line in file:
                if line.endswith(b"\n"):  # A kill may have cut the last line short.
                    finished_count += 1
                    intact_size += len(line)

        if finished_count == 0:
            os.truncate(self.path, 0)
            self.append([{"format": FORMAT, "job": _job_digest(stream)}])
            return 0
        if not _is_same_job(header, stream):
            raise InputError(
                f"{self.path} holds {finished_count} responses from another model, other records or other settings. "
                "Undo that change to go on, delete it to start over, or choose another output."
            )
        os.truncate(self.path, intact_size)
        logger.info("Going on after %d records.", finished_count)
        return finished_count

    def append(self, lines: Iterable[Any]) -> None:
        """Add these values as lines of JSON, and wait until they are on the disk."""
        with atomic.reporting_write_errors(self.path, DISK_FULL_REMEDY), self.path.open("ab") as file:
            file.writelines(json.dumps(line).encode() + b"\n" for line in lines)
            file.flush()
            os.fsync(file.fileno())

    def read_responses(self) -> Iterator[list[GeneratedResponse]]:
        """Yield each record's responses."""
        with self.path.open("rb") as file:
            file.readline()  # the header
            for line in file:
                pairs = upgrade_progress_line(json.loads(line))
                yield [GeneratedResponse(text, truncated) for text, truncated in pairs]


@contextmanager
def open_progress(path: Path) -> Iterator[ProgressFile]:
    """Lock the file for this command. It is removed if the block ends without an error."""
    lock_file = path.with_name(f".{path.name}.lock")
    try:
        with FileLock(lock_file, timeout=0):
            yield ProgressFile(path)
            path.unlink()
            lock_file.unlink(missing_ok=True)
    except Timeout as error:
        raise InputError(f"Another command is writing {path}. Stop that one, or choose another output.") from error


def _is_same_job(header: bytes, stream: ResponseStream) -> bool:
    try:
        stored = json.loads(header)
        stored_format = stored["format"]
        stored_digest = stored["job"]
    except (ValueError, KeyError, TypeError):
        return False
    if stored_format == 1:
        return not stream.samples and stored_digest == _job_digest_in_format_1(stream)
    return stored_format == FORMAT and stored_digest == _job_digest(stream)


def _job_digest(stream: ResponseStream) -> str:
    """Return a digest of all that decides the responses."""
    protocol = stream.model.protocol
    settings = {key: hide(value, key) for key, value in protocol.settings().items()}
    settings.pop("data.format_prompt", None)  # A template counts by the prompts that it gave, and not by its path.
    weights = stream.model.fingerprint(weights_fingerprint)
    prompts = [stream.prompts_digest, stream.token_limits]
    return digest([weights, prompts, settings, stream.samples, protocol.seed])


def _job_digest_in_format_1(stream: ResponseStream) -> str:
    weights = stream.model.fingerprint(sampled_weights_fingerprint)
    prompts = [stream.prompts_digest, stream.token_limits]
    dtype = stream.model.user_config.model.dtype  # format 1 did not take it from an export
    return format_1_job_digest(weights, prompts, stream.model.config.settings() | {"model.dtype": dtype})
