"""Tokenise and check every record before step 1, so that none can stop a run later or teach the wrong thing."""

import gc
import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

from tqdm import tqdm

from orarl.algorithm.settings import AlgorithmConfig
from orarl.data.settings import DataConfig, MediaLimits
from orarl.envs.settings import REWARD as ENV_REWARD
from orarl.envs.settings import EnvConfig
from orarl.errors import InputError
from orarl.models.files import ModelFiles
from orarl.prompts.builder import PromptBuilder
from orarl.prompts.earlier_turns import earlier_turns
from orarl.runtime.heap import collector_paused
from orarl.runtime.refusals import refuse
from orarl.tasks import CUSTOM, task_of
from orarl.tools.settings import ToolsConfig
from orarl.trainer.dataset.oracle_checks import CheckMode, OracleChecker
from orarl.trainer.dataset.oracles import OracleWriter
from orarl.trainer.dataset.response_limits import default_limit
from orarl.trainer.dataset.training_set import (
    EMPTY_PROMPT,
    HINTS,
    NO_LABEL,
    UNUSABLE_LABEL,
    WRONG_UNITS,
    Problem,
    TrainingSet,
)
from orarl.types import Example, Oracle, Record, SourceSettings, message_text
from orarl.workers.rewards.routing import Rewards
from orarl.workers.rollout.players import make_episodes

logger = logging.getLogger(__name__)

CHUNK_SIZE = 1024  # records that are tokenised together
FIRST_START = CheckMode()

# Each note follows a count in the report, as in "12 records end in ...".
PREFILL_NOTE = "end in an assistant turn that the response continues"
LOST_REASONING_NOTE = "have reasoning that is left out, as the prompt has no place for it"
UNTRAINED_TURN_NOTE = (
    "have an earlier turn that is not trained on, as media follow it, or the template drops it or its thought"
)


class ExampleBuilder:
    """Turns records into examples: tokenised prompts, with oracles where the method uses them.

    A training set is built in two parts. `write` tokenises, and depends only on files and settings. `finish` checks the
    oracles, which may call the user's reward. `supervises` says whether the run has supervised steps.
    """

    def __init__(
        self,
        data: DataConfig,
        tools: ToolsConfig,
        env: EnvConfig,
        media: MediaLimits,
        method: AlgorithmConfig,
        files: ModelFiles,
        rewards: Rewards,
        supervises: bool = False,
        start: CheckMode = FIRST_START,
    ) -> None:
        self.data = data
        self.env = env
        self.method = method
        self.files = files
        self.rewards = rewards
        self.supervises = supervises or not method.samples
        self.prompts = PromptBuilder(files, data, tools.functions, env)

        environment = self.prompts.environment
        needs_env_reward = method.uses_reward and rewards.config.function == [ENV_REWARD]
        if environment and needs_env_reward and not environment.rewards:
            raise InputError(f"{env.name} gives no reward. Add a method get_reward(self), or set reward.function.")

        self._new_episodes = partial(make_episodes, tools, self.prompts.dialogue, env, media)
        self.writer = OracleWriter(self.prompts, self._new_episodes(), data.oracle_template)
        self.checker = OracleChecker(data, self.writer, rewards, samples=method.samples, start=start)
        self._warned_reasons: set[str] = set()

    def close(self) -> None:
        """Stop the tool processes and environments that replayed oracles. They start again if they are needed."""
        self.writer.episodes.close()
        self.writer.episodes = self._new_episodes()

    def training(
        self, records: Sequence[Record], media: MediaLimits, limit: int | None, validation: Sequence[Record] = ()
    ) -> TrainingSet:
        """Build a whole training set, by `write` and then `finish`."""
        return self.finish(self.write(records, media), limit, validation)

    @collector_paused()
    def write(self, records: Sequence[Record], media: MediaLimits) -> TrainingSet:
        """Tokenise the prompts and write the oracles. No reward is called, so the result may be cached."""
        training = TrainingSet(read=Counter(record.origin for record in records))
        for chunk in _chunks_with_progress(records, "Checking records"):
            usable = []
            for example in self.prompts.examples(chunk, media):
                problem = self._reason_to_drop(example)
                if problem:
                    training.dropped[problem.reason].append(f"{example.record.where}: {problem.detail}")
                else:
                    usable.append(example)
            written, problems = self._add_oracles(usable, media)
            for index, problem in problems.items():
                training.problems[len(training.written) + index] = problem
            training.written += written
        self._check_most_labels_give_oracles(training)
        training.notes[LOST_REASONING_NOTE] = self.writer.turn_writer.thoughts_left_out
        return training

    @collector_paused()
    def finish(self, training: TrainingSet, limit: int | None, validation: Sequence[Record] = ()) -> TrainingSet:
        """Check the oracles of a set from `write`, fill in its examples, and return it.

        `limit` is `rollout.max_new_tokens`. If it is None, one is chosen that covers the labels, also of `validation`.
        """
        written = training.written
        problems = dict(training.problems)
        if self.method.oracle:
            problems |= self.checker.check_training_set(written, problems, limit)

        oracle_lengths = _oracle_lengths(written, problems)
        if limit is None:
            limit = self._choose_limit(written, oracle_lengths, validation)
        training.max_new_tokens = limit
        overlong = _overlong_oracles(written, oracle_lengths, limit)
        _check_most_oracles_fit(written, oracle_lengths, overlong, limit)
        problems |= overlong

        for index, example in enumerate(written):
            overflow = self._context_overflow(example, limit)
            problem = overflow or problems.get(index)
            if problem is None:
                training.examples.append(example)
            elif overflow or not self.method.samples:
                training.dropped[problem.reason].append(f"{example.record.where}: {problem.detail}")
            else:
                training.without_oracle[problem.reason].append(f"{example.record.where}: {problem.detail}")
                training.examples.append(replace(example, oracle=None))
        training.notes |= self._count_notes(training.examples)
        _check_enough_records_left(training)
        return training

    def build_extra(self, records: Sequence[Record], media: MediaLimits, max_new_tokens: int) -> list[Example]:
        """Return an example for each of a few records that a user hands to a run under way.

        Each record is checked as a training record is, but nothing is concluded from their shares. One that training
        would drop raises `InputError`. One that would train without its oracle does so, with a warning for each reason
        that is new in this run.
        """
        self.rewards.check(records)
        examples = self.prompts.examples(records, media)
        for example in examples:
            problem = self._reason_to_drop(example) or self._context_overflow(example, max_new_tokens)
            if problem:
                raise _untrainable(example.record, problem)
        if not self.method.oracle:
            return examples

        examples, problems = self._add_oracles(examples, media)
        if self.env.url:
            self.close()  # An idle connection would hold one of the server's sessions, which the workers need.
        problems |= self.checker.check_extra(examples, problems, max_new_tokens)
        problems |= _overlong_oracles(examples, _oracle_lengths(examples, problems), max_new_tokens)
        for index, problem in sorted(problems.items()):
            record = examples[index].record
            if not self.method.samples:
                raise _untrainable(record, problem)
            self._warn_without_oracle(record, problem)
            examples[index] = replace(examples[index], oracle=None)
        return examples

    def validation(self, records: Sequence[Record], media: MediaLimits) -> list[Example]:
        """Return validation examples. They need no oracle and are never dropped, so an unusable one is an error."""
        examples = []
        for chunk in _chunks_with_progress(records, "Checking validation records"):
            examples += self.prompts.examples(chunk, media)
        usable = []
        for example in examples:
            self._check_well_formed(example)
            problem = self._unusable_label(example.record)
            if problem:
                where = example.record.where
                refuse(f"{where}: {problem.reason}: {problem.detail}. Fix or remove this validation record.")
            else:
                usable.append(example)
        return usable

    def is_scorable(self, example: Example) -> bool:
        """Tell whether a training example could be validated on. One that is only imitated may have no reward."""
        record = example.record
        if self.rewards.task_scores(record) and record.task == CUSTOM and not record.custom_task:
            return False
        return self._unusable_label(record) is None

    def label_lengths(self, records: Sequence[Record]) -> list[int]:
        """Return the length in tokens of each label that a task scores, written as a response.

        Tasks that reason are left out, because a worked solution is only one of many right responses.
        """
        measured = [record for record in records if self.rewards.task_scores(record) and not task_of(record).reasons]
        turns = self.prompts.turns
        lengths = []
        for chunk in _chunks_with_progress(measured, "Measuring labels"):
            labelled = []
            texts = []
            for record in chunk:
                label = self.writer.label(record)
                if label:
                    labelled.append(record)
                    texts.append(turns.write(label) + turns.ending)
            # The token that ends the turn counts too.
            lengths += [len(ids) + 1 for ids in self.prompts.encode_responses(texts, labelled)]
        return lengths

    def _reason_to_drop(self, example: Example) -> Problem | None:
        """Return why an example cannot train at all, whatever the response limit is."""
        problem = self._check_well_formed(example)
        if problem:
            return problem
        length = example.prompt.length
        if length > self.data.max_prompt_tokens:
            reason = f"prompt longer than data.max_prompt_tokens={self.data.max_prompt_tokens}"
            return Problem(reason, f"{length} tokens")
        if self.method.uses_reward:
            return self._unusable_label(example.record)
        return None

    def _check_well_formed(self, example: Example) -> Problem | None:
        """Refuse an empty prompt or a label in the wrong units, because the rest of its file was made the same way.

        The problem is returned only where refusals are waived, and the record is then dropped.
        """
        record = example.record
        problem = None
        if _has_empty_prompt(example):
            problem = Problem(EMPTY_PROMPT, "the user's message is empty. Write the question in it")
        elif self.rewards.task_scores(record) or (self.method.oracle and not self.writer.is_user_written(record)):
            seconds = max((media.duration for media in example.prompt.media), default=0)
            complaint = task_of(record).wrong_units(record, seconds)
            if complaint:
                problem = Problem(WRONG_UNITS, complaint)
        if problem:
            refuse(f"{record.where}: {problem.detail}.")
        return problem

    def _unusable_label(self, record: Record) -> Problem | None:
        if not self.rewards.task_scores(record):
            return None
        try:
            task_of(record).truth(record)
        except ValueError as error:
            return Problem(UNUSABLE_LABEL, str(error))
        return None

    def _context_overflow(self, example: Example, limit: int) -> Problem | None:
        prompt_length = example.prompt.length
        response_length = example.record.source_settings.max_new_tokens or limit
        if prompt_length + response_length <= self.files.context:
            return None
        reason = f"prompt and response (rollout.max_new_tokens) exceed the model's {self.files.context} positions"
        return Problem(reason, f"{prompt_length} + {response_length} tokens")

    def _add_oracles(self, examples: list[Example], media: MediaLimits) -> tuple[list[Example], dict[int, Problem]]:
        """Return the examples with their oracles, and by index the problem of each whose oracle cannot be used."""
        if not self.method.oracle:
            return examples, {}
        max_tokens = self.data.max_oracle_tokens
        written = []
        problems = {}
        for index, (example, oracle) in enumerate(zip(examples, self.writer.write(examples), strict=True)):
            if not isinstance(oracle, Oracle):
                problems[index] = oracle
                written.append(example)
                continue
            if self.supervises and example.record.ending.supervised_turns:
                oracle = replace(oracle, supervised_turns=earlier_turns(example, self.prompts, media))
            if len(oracle.ids) > max_tokens:
                reason = f"oracle longer than data.max_oracle_tokens={max_tokens}"
                problems[index] = Problem(reason, f"{len(oracle.ids)} tokens")
            written.append(Example(example.record, example.prompt, oracle))
        return written, problems

    def _check_most_labels_give_oracles(self, training: TrainingSet) -> None:
        """Refuse a set in which most labels give no oracle, as the run would be GRPO under another name.

        Records without any label do not count, unless there is a template and it fails on every record.
        """
        failed = {index: problem for index, problem in training.problems.items() if problem.reason != NO_LABEL}
        num_labelled = len(training.written) - len(training.problems) + len(failed)
        if self.writer.template and not num_labelled:
            failed = training.problems
            num_labelled = len(failed)
        if 2 * len(failed) > num_labelled:
            index, problem = next(iter(failed.items()))
            refuse(
                f"{len(failed)} of {num_labelled} labels give no oracle. {training.written[index].record.where}: "
                f"{problem.reason}: {problem.detail}. Mend that, or train without oracles: algorithm=grpo."
            )

    def _choose_limit(
        self, written: Sequence[Example], oracle_lengths: dict[int, int], validation: Sequence[Record]
    ) -> int:
        """Choose `rollout.max_new_tokens`. Records of a source that has a limit of its own have no say."""
        val_records = [record for record in validation if not record.source_settings.max_new_tokens]
        records = [example.record for example in written if not example.record.source_settings.max_new_tokens]
        records += val_records

        label_lengths = []
        for index, length in oracle_lengths.items():
            if not written[index].record.source_settings.max_new_tokens:
                label_lengths.append(length)
        # Oracles have measured the training labels already. Without oracles, those must be measured here.
        unmeasured = val_records if label_lengths else records
        label_lengths += self.label_lengths(unmeasured)

        longest_prompt = max((example.prompt.length for example in written), default=0)
        turns = self.prompts.turns
        return default_limit(
            self.data,
            records,
            label_lengths,
            room=self.files.context - longest_prompt,
            env=self.env,
            thinks=bool(turns.opened or turns.around_thought is not None),
        )

    def _count_notes(self, examples: Sequence[Example]) -> dict[str, int]:
        notes: Counter[str] = Counter()
        for example in examples:
            record = example.record
            oracle = example.oracle
            if record.ending.assistant_prefill:
                notes[PREFILL_NOTE] += 1
            if self.supervises and oracle and len(oracle.supervised_turns) < len(record.ending.supervised_turns):
                notes[UNTRAINED_TURN_NOTE] += 1
            if self.method.uses_reward and self.rewards.task_scores(record):
                remark = task_of(record).remark(record)
                if remark:
                    notes[remark] += 1
        return dict(notes)

    def _warn_without_oracle(self, record: Record, problem: Problem) -> None:
        if problem.reason in self._warned_reasons:
            return
        self._warned_reasons.add(problem.reason)
        message = f"{record.where} trains without an oracle, as a plain GRPO group: {problem.reason}: {problem.detail}."
        if problem.reason in HINTS:
            message += f" {HINTS[problem.reason]}"
        logger.warning("%s Later records with this problem are not reported.", message)


def _untrainable(record: Record, problem: Problem) -> InputError:
    return InputError(f"{record.where} cannot be trained on: {problem.reason}: {problem.detail}. Fix or remove it.")


def _has_empty_prompt(example: Example) -> bool:
    record = example.record
    if not example.prompt.length:
        return True
    if isinstance(record.problem, str) or record.media or example.prompt.env_reset:
        return False
    user_turns = [message for message in record.problem if message["role"] == "user"]
    return bool(user_turns) and not message_text(user_turns[-1]).strip()


def _oracle_lengths(examples: Sequence[Example], problems: dict[int, Problem]) -> dict[int, int]:
    """Return, by index, the number of tokens of each oracle that has no problem so far."""
    lengths = {}
    for index, example in enumerate(examples):
        if example.oracle and index not in problems:
            lengths[index] = len(example.oracle.ids)
    return lengths


def _name_limit(source: SourceSettings, limit: int) -> str:
    """Return the setting that limits the responses of a source, with its value."""
    if source.max_new_tokens:
        return f"max_new_tokens={source.max_new_tokens} of {source.name}"
    return f"rollout.max_new_tokens={limit}"


def _overlong_oracles(examples: Sequence[Example], oracle_lengths: dict[int, int], limit: int) -> dict[int, Problem]:
    """Return, by index, the oracles that are longer than a sampled response may be."""
    problems = {}
    for index, length in oracle_lengths.items():
        source = examples[index].record.source_settings
        if length > (source.max_new_tokens or limit):
            problems[index] = Problem(f"oracle longer than {_name_limit(source, limit)}", f"{length} tokens")
    return problems


def _check_most_oracles_fit(
    examples: Sequence[Example], oracle_lengths: dict[int, int], overlong: dict[int, Problem], limit: int
) -> None:
    """Refuse a token limit that most oracles of a source exceed."""
    if not overlong:
        return
    overlong_lengths: dict[SourceSettings, list[int]] = {}
    for index in overlong:
        overlong_lengths.setdefault(examples[index].record.source_settings, []).append(oracle_lengths[index])
    num_oracles = Counter(examples[index].record.source_settings for index in oracle_lengths)
    for source, total in num_oracles.items():
        lengths = overlong_lengths.get(source, [])
        if 2 * len(lengths) > total:
            refuse(
                f"{len(lengths)} of {total} labels are longer than {_name_limit(source, limit)}, so no response could "
                f"match them. The longest has {max(lengths)} tokens. Raise the limit, or unset it."
            )


def _check_enough_records_left(training: TrainingSet) -> None:
    if not training.examples:
        raise InputError(f"No record is left to train on. {training.report()}")
    num_kept = Counter(example.record.origin for example in training.examples)
    for file, total in training.read.items():
        if 2 * num_kept[file] < total:
            refuse(
                f"Most records of {file} would be dropped, {total - num_kept[file]} of {total}. Mend the cause below, "
                f"or take those records out.\n{training.report()}"
            )


def _chunks_with_progress(records: Sequence[Record], title: str) -> Iterator[Sequence[Record]]:
    with tqdm(desc=title, total=len(records), unit="record", delay=2, leave=False, disable=None) as bar:
        for start in range(0, len(records), CHUNK_SIZE):
            chunk = records[start : start + CHUNK_SIZE]
            yield chunk
            gc.collect(0)  # The collector is paused, so free this chunk's reference cycles here.
            bar.update(len(chunk))
