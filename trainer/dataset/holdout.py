"""Keep training and validation apart: hold records out where there is no validation file, and find shared prompts."""

import logging
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence

import xxhash

from orarl.errors import InputError
from orarl.runtime.grouping import group_rows
from orarl.types import Example

logger = logging.getLogger(__name__)

# With `data.val_share` unset.
DEFAULT_SHARE = 0.1
MAX_RECORDS = 512
MIN_PROMPTS = 8  # a score on fewer says nothing

MIN_DOCUMENT_CHARACTERS = 200


def hold_out(
    examples: Sequence[Example], share: float | None, is_scorable: Callable[[Example], bool]
) -> tuple[list[Example], list[Example]]:
    """Split the examples into those to train on and those to validate on.

    Each source gives its share. Equal prompts stay on one side, and so do the questions on one document or clip. The
    split does not depend on `trainer.seed`, so runs with different seeds have the same validation records.
    """
    used_share = min(DEFAULT_SHARE, MAX_RECORDS / len(examples)) if share is None else share
    source_sizes = Counter(example.record.file for example in examples)
    room = {source: int(used_share * size + 1e-6) for source, size in source_sizes.items()}
    total_room = sum(room.values())

    held_indices: set[int] = set()
    if total_room:
        groups = group_rows(_document_keys(examples, max_questions=total_room)).values()
        for group in sorted(groups, key=lambda group: xxhash.xxh3_64_intdigest(b"%d" % group[0])):
            source = examples[group[0]].record.file
            if len(group) <= room[source] and all(is_scorable(examples[index]) for index in group):
                room[source] -= len(group)
                held_indices.update(group)

    held_out = [examples[index] for index in sorted(held_indices)]
    if share is None and len(set(map(prompt_key, held_out))) < MIN_PROMPTS:
        return list(examples), []
    if share and not held_out:
        raise InputError(
            f"data.val_share={share:g} holds out none of the {len(examples)} records. Equal prompts stay together, and "
            "each record needs a task or a reward. Raise the share, or set data.val_files."
        )
    return [example for index, example in enumerate(examples) if index not in held_indices], held_out


def without_trained_prompts(validation: Sequence[Example], training: Sequence[Example]) -> list[Example]:
    """Leave out the validation examples whose prompt is also trained on. Their score would measure memory."""
    # An environment may play a new game from the same record.
    keys = {prompt_key(example) for example in validation if not example.prompt.env_reset}
    shared = keys.intersection(map(prompt_key, training)) if keys else set()
    kept = [example for example in validation if prompt_key(example) not in shared]
    if validation and not kept:
        raise InputError(
            "Every prompt of data.val_files is also in data.train_files, so a score would not show whether the model "
            "has learned. Unset data.val_files, and records are held out. To score on training records all the same, "
            "set validation.allow_overlap=true."
        )
    if shared:
        left_out = len(validation) - len(kept)
        logger.warning(
            "%d of %d validation records are left out, as their prompts are trained on.", left_out, len(validation)
        )
    return kept


def prompt_key(example: Example) -> Hashable:
    """Return a value that two examples share if the model is told the same, at whatever size it sees the media."""
    record = example.record
    reset = example.prompt.env_reset
    return record.text, record.added_text, tuple(media.source for media in record.media), reset and ascii(reset.row)


def _document_keys(examples: Sequence[Example], max_questions: int) -> Iterator[Hashable]:
    """Yield what each example asks about: its clip, its longest paragraph, or else its whole prompt.

    What more than `max_questions` examples have in common is an instruction, and not a document.
    """
    counts = Counter(hash(part) for example in examples for part in set(_possible_documents(example)))
    for example in examples:
        documents = (hash(part) for part in _possible_documents(example) if counts[hash(part)] <= max_questions)
        yield next(documents, None) or hash(prompt_key(example))


def _possible_documents(example: Example) -> list[Hashable]:
    record = example.record
    paragraphs = [line for line in record.prompt_text.splitlines() if len(line) >= MIN_DOCUMENT_CHARACTERS]
    paragraphs.sort(key=len, reverse=True)
    return [*(media.source for media in record.media), *paragraphs]
