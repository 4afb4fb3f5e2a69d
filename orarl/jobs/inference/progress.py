"""`OUT.progress`: the responses of a prediction under way, from which the same command goes on."""

import json
import logging
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from orarl.errors import InputError
from orarl.jobs.inference.responses import PredictedRecord, Responder
from orarl.runtime import atomic
from orarl.runtime.redaction import hide
from orarl.trainer.run.fingerprint import digest, weights_fingerprint
from orarl.trainer.run.migrations import sampled_weights_fingerprint

logger = logging.getLogger(__name__)
FORMAT = 2
REMEDY = "Free some space, and run the same command, which keeps the responses so far."


class Progress:
    """The first line identifies the job, and each further line holds one record's responses."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def resume(self, responder: Responder) -> int:
        """Return the number of records that are done. A last line that a kill cut short is removed."""
        with atomic.writing(self.path, REMEDY):
            self.path.touch()
        with self.path.open("rb") as file:
            header = file.readline()
            done, size = 0, len(header)
            for line in file:
                if line.endswith(b"\n"):
                    done, size = done + 1, size + len(line)
        if not done:
            os.truncate(self.path, 0)
            self._append([{"format": FORMAT, "job": _job(responder)}])
            return 0
        if not _is_same_job(header, responder):
            raise InputError(
                f"{self.path} holds {done} replies from another model, other records or other settings. Undo that "
                "change to go on, delete it to start over, or choose another output."
            )
        os.truncate(self.path, size)
        logger.info("Going on after %d records.", done)
        return done

    def add(self, records: Iterable[list[PredictedRecord]]) -> None:
        self._append(records)

    def responses(self) -> Iterator[list[PredictedRecord]]:
        with self.path.open("rb") as file:
            for saved in map(json.loads, islice(file, 1, None)):
                is_format_1 = isinstance(saved, str)  # which kept the text alone
                yield (
                    [PredictedRecord(saved, None)]
                    if is_format_1
                    else [PredictedRecord(*response) for response in saved]
                )

    def _append(self, values: Iterable[Any]) -> None:
        with atomic.writing(self.path, REMEDY), self.path.open("ab") as file:
            file.writelines(json.dumps(value).encode() + b"\n" for value in values)
            file.flush()
            os.fsync(file.fileno())


@contextmanager
def open_progress(path: Path) -> Iterator[Progress]:
    """Hold the file for this command alone. It is removed if the block ends well."""
    lock = path.with_name(f".{path.name}.lock")
    try:
        with FileLock(lock, timeout=0):
            yield Progress(path)
            path.unlink()
            lock.unlink(missing_ok=True)
    except Timeout as error:
        raise InputError(f"Another command is writing {path}. Stop that one, or choose another output.") from error


def _is_same_job(header: bytes, responder: Responder) -> bool:
    jobs: dict[int, Callable[[Responder], str | None]] = {1: _job_in_format_1, FORMAT: _job}
    try:
        saved = json.loads(header)
        job, saved_job = jobs[saved["format"]], saved["job"]
    except (ValueError, KeyError, TypeError):
        return False
    return saved_job == job(responder)


def _job(responder: Responder) -> str:
    """Digest all that decides the responses. A template counts by the prompts that it gave."""
    protocol = responder.model.protocol
    settings = {key: hide(value, key) for key, value in protocol.settings().items() if key != "data.format_prompt"}
    weights = responder.model.fingerprint(weights_fingerprint)
    prompts = responder.prompts_digest, responder.token_limits
    return digest([weights, prompts, settings, responder.samples, protocol.seed])


def _job_in_format_1(responder: Responder) -> str | None:
    """Format 1 had only greedy responses, and digested a few of the settings."""
    if responder.samples:
        return None
    keys = (
        *("model.dtype", "model.quantize", "rollout.stop", "env.factory", "tools.functions", "tools.max_turns"),
        *("tools.max_turn_tokens", "tools.max_output_tokens"),
    )
    settings = responder.model.config.settings()
    texts = {key: json.dumps(hide(settings[key]), sort_keys=True, ensure_ascii=False) for key in keys}
    texts = {key: re.sub(r'"[^"]*/([^"/]*\.py:)', r'"\1', text) for key, text in texts.items()}
    prompts = digest([responder.prompts_digest, responder.token_limits])
    return digest([responder.model.fingerprint(sampled_weights_fingerprint), prompts, texts])
