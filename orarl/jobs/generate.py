"""Generate responses to records that need no labels. Only one chunk of the records is in memory at a time."""

import hashlib
import logging
from collections.abc import Generator, Iterator
from itertools import islice
from typing import NamedTuple

from orarl.config.schema import Config
from orarl.errors import InputError
from orarl.jobs.inference_model import REWARD_SETTINGS, InferenceModel, open_model
from orarl.prompts.builder import PromptBuilder
from orarl.prompts.records.reading import stream_records
from orarl.prompts.records.schema import describe_schemas, source_schemas
from orarl.tasks import CUSTOM
from orarl.trainer.dataset.response_limits import check_room, limit_of
from orarl.trainer.validation import ValidationSet
from orarl.types import Example, Record

logger = logging.getLogger(__name__)

SCAN_CHUNK_SIZE = 256  # records
SAMPLING_KEYS = {"rollout.temperature", "rollout.top_p", "rollout.top_k"}


class GeneratedResponse(NamedTuple):
    """One response to a record."""

    text: str
    truncated: bool | None  # whether the token limit cut it off, or None if an earlier release did not record that


def generate(config: Config, bare: bool = False) -> list[list[str]]:
    """Return the responses to each record of `data.val_files`.

    `bare` says that the records were made from plain prompts, to which the export's `data.columns` do not apply.
    """
    ignored = (*REWARD_SETTINGS, "data.columns") if bare else REWARD_SETTINGS
    texts = []
    with open_model(config, ignored) as model:
        for chunk in ResponseStream(model).generate():
            for responses in chunk:
                texts.append([response.text for response in responses])
    return texts


def samples_per_record(user_config: Config) -> int:
    """Return how many samples the user asked for. 0 stands for one greedy response."""
    count = user_config.rollout.n if "rollout.n" in user_config.given else 1
    asks_for_sampling = count > 1 or bool(user_config.given & SAMPLING_KEYS)
    return count if asks_for_sampling else 0


class ResponseStream:
    """Generates the responses to `data.val_files`, which it reads twice.

    The constructor reads the records to check and count them, before the model loads. `generate` reads them again.
    """

    def __init__(self, model: InferenceModel) -> None:
        self.model = model
        self.samples = samples_per_record(model.user_config)
        protocol = model.protocol
        self.builder = PromptBuilder(model.files, protocol.data, protocol.tools.functions, protocol.env)
        self.record_count, self.prompts_digest, longest = self._scan_records()

        model.choose_default_limit([example.record for example in longest])
        limits = model.protocol.response_limits(longest)
        check_room(longest, limits, model.files.context)
        self.worst_case = ValidationSet(longest, limits, protocol=model.protocol)  # Memory is planned for these.
        self.token_limits = [limit_of(example, limits) for example in longest]

    def _scan_records(self) -> tuple[int, str, list[Example]]:
        """Check every record. Return their count, a digest of their prompts, and the longest example of each kind."""
        record_count = 0
        blank_count = 0
        hasher = hashlib.sha256()
        first_by_file: dict[str, Record] = {}
        longest_by_kind: dict[tuple, Example] = {}
        for chunk in self._read_chunks(SCAN_CHUNK_SIZE):
            record_count += len(chunk)
            for example in chunk:
                hasher.update(_prompt_bytes(example))
                if example is None:
                    blank_count += 1
                    continue
                self._check_task(example.record)
                first_by_file.setdefault(example.record.origin, example.record)
                kind = self._memory_kind(example)
                if kind not in longest_by_kind or example.prompt.length > longest_by_kind[kind].prompt.length:
                    longest_by_kind[kind] = example

        logger.info(describe_schemas(source_schemas(list(first_by_file.values()))))
        if blank_count:
            logger.warning(
                "%d of %d records have a blank prompt, and get an empty response.", blank_count, record_count
            )
        return record_count, hasher.hexdigest(), list(longest_by_kind.values())

    def _memory_kind(self, example: Example) -> tuple:
        """Return all that decides an example's token limit and memory, except for the length of its prompt."""
        prompt = example.prompt
        feature_count = max((self.model.files.vision.feature_count(item) for item in prompt.media), default=0)
        return example.record.task, example.record.source_settings, prompt.is_multi_turn, feature_count

    def _check_task(self, record: Record) -> None:
        trained_tasks = list(self.model.token_limits)
        if record.task == CUSTOM and len(trained_tasks) > 1 and CUSTOM not in trained_tasks:
            raise InputError(
                f"{record.where} names no task, and the model was prompted for {', '.join(trained_tasks)}. Set "
                "data.task to one of them."
            )

    def generate(self, skip: int = 0) -> Generator[list[list[GeneratedResponse]], None, None]:
        """Yield each record's responses, a chunk of records at a time, after the first `skip` records."""
        empty_responses = [GeneratedResponse("", truncated=False)] * max(self.samples, 1)
        if not self.worst_case.examples:  # Every prompt is blank, so the model need not load.
            yield [empty_responses] * (self.record_count - skip)
            return

        with self.model.start(self.worst_case, (self.record_count - skip) * len(empty_responses)) as generator:
            chunk_start = skip
            for chunk in self._read_chunks(generator.chunk_size, skip):
                # A sample is seeded by its record's index in the file, so resuming does not change it.
                examples = {index: example for index, example in enumerate(chunk, chunk_start) if example is not None}
                generator.data = self.worst_case._replace(
                    examples=list(examples.values()), record_indices=list(examples)
                )
                generated = generator(k=self.samples, greedy=not self.samples)

                results = [empty_responses] * len(chunk)
                for index, responses in zip(examples, generated, strict=True):
                    results[index - chunk_start] = [GeneratedResponse(item.text, item.truncated) for item in responses]
                yield results
                chunk_start += len(chunk)

    def _read_chunks(self, size: int, skip: int = 0) -> Iterator[list[Example | None]]:
        """Yield the examples in order. None stands for a record whose prompt is blank."""
        protocol = self.model.protocol
        in_environment = bool(protocol.env.name)
        all_records = stream_records(protocol.data, "val", None, in_environment, blank_prompts=True)
        records = islice(all_records, skip, None)
        while chunk := list(islice(records, size)):
            with_prompt = [record for record in chunk if record is not None]
            examples = iter(self.builder.examples(with_prompt, protocol.media))
            yield [None if record is None else next(examples) for record in chunk]


def _prompt_bytes(example: Example | None) -> bytes:
    """Return what the model is shown of a record. Progress files hold a digest of this, so it must not change."""
    if example is None:
        return b"blank"
    prompt = example.prompt
    media = repr([(item.source, item.times) for item in prompt.media])
    return prompt.ids.tobytes() + media.encode() + ascii(prompt.env_reset).encode()
