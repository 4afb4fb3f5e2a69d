"""From a file of records to the same file with replies. Only a chunk of records is held at a time."""

import hashlib
import json
import logging
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO

from filelock import FileLock, Timeout
from tqdm import tqdm

from orarl.config.schema import Config
from orarl.errors import InputError
from orarl.inference.model import Model, opened
from orarl.inference.tables import Table
from orarl.prompting.prompts import PromptBuilder
from orarl.prompting.reading import stream_records
from orarl.trainer import build
from orarl.trainer.identity import as_text, digest
from orarl.trainer.reply_limits import check_room, limit_of
from orarl.trainer.validation import ValidationSet
from orarl.types import Example

logger = logging.getLogger(__name__)
FORMAT = 1
CHECKED_AT_ONCE = 256
DECIDING = (
    "model.dtype",
    "model.quantize",
    "rollout.stop",
    "env.factory",
    "tools.functions",
    "tools.max_turns",
    "tools.max_turn_tokens",
    "tools.max_output_tokens",
)


def predict(asked: Config, output: Path, column: str) -> int:
    """Returns the number of records. Replies gather in a file beside `output`, from which the same call goes on."""
    table = Table(asked.data, output, column)
    with opened(asked, scores=False) as model:
        extremes, count, questions = _check(model)
        progress = output.with_name(f"{output.name}.progress")
        with _locked(progress) as file:
            settings = model.config.settings()
            job = digest([model.fingerprint(), questions, as_text({key: settings[key] for key in DECIDING})])
            if (done := _resume(file, progress, job)) < count:
                _answer(model, extremes, file, done, count)
            file.seek(0)
            table.write(map(json.loads, islice(file, 1, None)))
            progress.unlink()
    return count


def _chunks(model: Model, size: int, skip: int = 0) -> Iterator[list[Example]]:
    config = model.config
    prompts = PromptBuilder(model.files, config.data, config.tools.functions, config.env)
    records = islice(stream_records(config.data, "val", None, bool(config.env.name)), skip, None)
    while chunk := list(islice(records, size)):
        yield prompts.examples(chunk, config.validation.media_limits(config.media))


def _check(model: Model) -> tuple[ValidationSet, int, str]:
    """The examples that memory must be planned for, the number of all, and a digest of their prompts."""
    longest: dict[tuple, Example] = {}
    count, prompts = 0, hashlib.sha256()
    for chunk in _chunks(model, CHECKED_AT_ONCE):
        count += len(chunk)
        for example in chunk:
            record, prompt = example.record, example.prompt
            prompts.update(prompt.ids.tobytes() + repr([(item.source, item.times) for item in prompt.media]).encode())
            prompts.update(ascii(prompt.scene).encode())
            features = max((model.files.vision.feature_count(item) for item in prompt.media), default=0)
            kind = record.task, record.own, prompt.acts, features
            longest[kind] = max(longest.get(kind, example), example, key=lambda own: own.prompt.length)
    examples = list(longest.values())
    model.choose_limit([example.record for example in examples])
    limits = build.reply_limits(model.config, examples, model.trained)
    check_room(examples, limits, model.files.context)
    return (
        ValidationSet(examples, limits),
        count,
        digest([prompts.hexdigest(), [limit_of(e, limits) for e in examples]]),
    )


@contextmanager
def _locked(progress: Path) -> Iterator[IO[bytes]]:
    lock = progress.with_name(f".{progress.name}.lock")
    try:
        with FileLock(lock, timeout=0), progress.open("a+b") as file:
            yield file
            lock.unlink(missing_ok=True)
    except Timeout as error:
        raise InputError(f"Another command is writing {progress}. Stop that one, or choose another output.") from error


def _resume(file: IO[bytes], path: Path, job: str) -> int:
    """How many replies are there. A last line that a kill cut short is removed."""
    header, (whole, size) = json.dumps({"format": FORMAT, "job": job}).encode() + b"\n", (0, 0)
    file.seek(0)
    first = file.readline()
    for line in file:
        if line.endswith(b"\n"):
            whole, size = whole + 1, size + len(line)
    if whole and first != header:
        raise InputError(
            f"{path} holds {whole} replies from another model, other records or other settings. Undo that change to "
            "go on, delete it to start over, or choose another output."
        )
    file.truncate(len(header) + size if whole else 0)
    if whole:
        logger.info("Going on after %d records.", whole)
    else:
        _append(file, [header])
    return whole


def _answer(model: Model, extremes: ValidationSet, file: IO[bytes], done: int, count: int) -> None:
    cut = 0
    with (
        model.answering(extremes) as answerer,
        tqdm(desc="Predicting", total=count, initial=done, unit="record", disable=None) as bar,
    ):
        for chunk in _chunks(model, answerer.chunk, done):
            answerer.data = extremes._replace(examples=chunk)
            answers = [greedy for (greedy,) in answerer(k=0)]
            _append(file, (json.dumps(answer.text).encode() + b"\n" for answer in answers))
            cut += sum(answer.truncated for answer in answers)
            bar.update(len(chunk))
    if cut:
        logger.warning("The token limit cut off %d of %d replies. rollout.max_new_tokens sets it.", cut, count - done)


def _append(file: IO[bytes], lines: Iterable[bytes]) -> None:
    file.writelines(lines)
    file.flush()
    os.fsync(file.fileno())
