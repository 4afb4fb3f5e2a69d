"""A model's responses to records that need no labels. Only a chunk of records is held at a time."""

import hashlib
import logging
from collections.abc import Generator, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from orarl.config.schema import Config
from orarl.errors import InputError
from orarl.jobs.inference.model import Model
from orarl.prompts.builder import PromptBuilder
from orarl.prompts.records.reading import stream_records
from orarl.prompts.records.schema import describe_schemas, source_schemas
from orarl.tasks import CUSTOM
from orarl.trainer.dataset.response_limits import check_room, limit_of
from orarl.trainer.validation import ValidationSet
from orarl.types import Example, Record

logger = logging.getLogger(__name__)
CHECKED_AT_ONCE = 256
UNSCORED = ("reward.",)  # the export's settings that such a job does not take up
SAMPLING_KEYS = {"rollout.temperature", "rollout.top_p", "rollout.top_k"}


class PredictedRecord(NamedTuple):
    """What the model wrote for a record."""

    text: str
    truncated: bool | None  # whether the token limit cut it off; None where that was not recorded


def samples_per_record(asked: Config) -> int:
    """Return how many samples the user asked for. 0 stands for one greedy response."""
    count = asked.rollout.n if "rollout.n" in asked.given else 1
    return count if count > 1 or asked.given & SAMPLING_KEYS else 0


class Responder:
    """Making one checks every record of `data.val_files`, before the model loads."""

    def __init__(self, model: Model) -> None:
        self.model, self.samples = model, samples_per_record(model.asked)
        protocol = model.protocol
        self.prompts = PromptBuilder(model.files, protocol.data, protocol.tools.functions, protocol.env)
        self.count = self.blank = 0
        longest: dict[tuple, Example] = {}
        firsts: dict[str, Record] = {}
        digest = hashlib.sha256()
        for chunk in self._chunks(CHECKED_AT_ONCE):
            self.count += len(chunk)
            for example in chunk:
                if example is None:
                    self.blank += 1
                    digest.update(b"blank")
                    continue
                record, prompt = example.record, example.prompt
                self._check_task(record)
                firsts.setdefault(record.origin, record)
                digest.update(prompt.ids.tobytes() + repr([(m.source, m.times) for m in prompt.media]).encode())
                digest.update(ascii(prompt.env_reset).encode())
                features = max((model.files.vision.feature_count(item) for item in prompt.media), default=0)
                kind = record.task, record.source_settings, prompt.is_multi_turn, features
                longest[kind] = max(longest.get(kind, example), example, key=lambda other: other.prompt.length)
        logger.info(describe_schemas(source_schemas(list(firsts.values()))))
        if self.blank:
            logger.warning("%d of %d records have a blank prompt, and get an empty response.", self.blank, self.count)
        examples = list(longest.values())
        model.choose_limit([example.record for example in examples])
        limits = model.protocol.reply_limits(examples)
        check_room(examples, limits, model.files.context)
        self.longest = ValidationSet(examples, limits, protocol=model.protocol)  # memory is planned for these
        self.prompts_digest = digest.hexdigest()
        self.token_limits = [limit_of(example, limits) for example in examples]

    def __call__(self, skip: int = 0) -> Generator[list[list[PredictedRecord]], None, None]:
        """Yield each record's responses, a chunk of records at a time, after the first `skip` records."""
        empty = [PredictedRecord("", False)] * max(self.samples, 1)
        if not self.longest.examples:
            yield [empty] * (self.count - skip)
            return
        with self.model.answering(self.longest) as answerer:
            for chunk in self._chunks(answerer.chunk, skip):
                examples = {skip + place: example for place, example in enumerate(chunk) if example}
                answerer.data = self.longest._replace(examples=list(examples.values()), numbers=list(examples))
                responses = [empty] * len(chunk)
                for number, answers in zip(examples, answerer(k=self.samples, greedy=not self.samples), strict=True):
                    responses[number - skip] = [PredictedRecord(answer.text, answer.truncated) for answer in answers]
                yield responses
                skip += len(chunk)

    def _chunks(self, size: int, skip: int = 0) -> Iterator[Sequence[Example | None]]:
        """Yield the examples in order. None stands for a record whose prompt is blank."""
        protocol = self.model.protocol
        in_environment = bool(protocol.env.name)
        records = islice(stream_records(protocol.data, "val", None, in_environment, blank_prompts=True), skip, None)
        while chunk := list(islice(records, size)):
            asked = {place: record for place, record in enumerate(chunk) if record is not None}
            examples = dict(zip(asked, self.prompts.examples(list(asked.values()), protocol.media), strict=True))
            yield [examples.get(place) for place in range(len(chunk))]

    def _check_task(self, record: Record) -> None:
        tasks = self.model.token_limits
        if record.task == CUSTOM and len(tasks) > 1 and CUSTOM not in tasks:
            raise InputError(
                f"{record.where} names no task, and the model was prompted for {', '.join(tasks)}. Set data.task to "
                "one of them."
            )
