"""Tokenise and check every record before step 1, so that none can stop a run later or teach the wrong thing."""

import gc
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from tqdm import tqdm

from orarl.algorithm.groups import group_rows
from orarl.algorithm.settings import AlgorithmConfig
from orarl.data.settings import DataConfig, MediaLimits
from orarl.envs.settings import REWARD as ENV
from orarl.envs.settings import EnvConfig
from orarl.errors import InputError
from orarl.models.files import ModelFiles
from orarl.prompts.builder import PromptBuilder
from orarl.prompts.earlier_turns import earlier_turns
from orarl.runtime.process import collector_paused
from orarl.runtime.refusals import refuse
from orarl.tasks import task_of
from orarl.tools.settings import ToolsConfig
from orarl.trainer.dataset.oracle_checks import BARE, NO_CALLS, Start, check_oracles
from orarl.trainer.dataset.oracles import UNLABELLED, OracleWriter, Problem
from orarl.trainer.dataset.response_limits import default_limit
from orarl.types import Example, Oracle, Record, SourceSettings, message_text
from orarl.workers.rewards.routing import Rewards
from orarl.workers.rollout.episodes import Episodes

T = TypeVar("T")
CHUNK = 1024
FIRST_START = Start()
EMPTY, UNITS = "empty prompt", "label in the wrong units"
UNTAUGHT = "have an earlier turn that is not trained on, as media follow it, or the template drops it or its thought"
HINTS = {
    BARE: "Give worked solutions. To train on the labels all the same, set data.imitate_answers=true.",
    NO_CALLS: "List the teacher's calls; an empty list says that none is needed.",
}


@dataclass
class TrainingSet:
    """The records that train, and by reason, in words, those that were dropped or have no oracle."""

    examples: list[Example] = field(default_factory=list)
    written: list[Example] = field(default_factory=list)  # with their oracles as written, before a reward saw any
    dropped: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    without_oracle: dict[str, list[str]] = field(default_factory=lambda: defaultdict(list))
    problems: dict[int, Problem] = field(default_factory=dict)  # of the written ones that have no oracle, by position
    read: Counter[str] = field(default_factory=Counter)  # how many records each file has
    notes: dict[str, int] = field(default_factory=dict)  # of how many records something else is worth saying
    max_new_tokens: int = 0

    def report(self) -> str:
        kept, plain = len(self.examples), sum(map(len, self.without_oracle.values()))
        lines = [f"Training records: {kept} of {kept + sum(map(len, self.dropped.values()))} kept."]
        lines += _listed("dropped", self.dropped)
        if plain or any(example.oracle for example in self.examples):
            others = " The others train as plain GRPO groups." * bool(plain)
            lines += [
                f"Oracles: {kept - plain} of {kept} records have one.{others}",
                *_listed("without", self.without_oracle),
            ]
        return "\n".join(lines + [f"{count} records {what}." for what, count in self.notes.items() if count])


def _listed(what: str, records: dict[str, list[str]]) -> Iterator[str]:
    for reason, rows in records.items():
        yield f"  {len(rows)} {what}: {reason}" + (f". {HINTS[reason]}" if reason in HINTS else "")
        yield from (f"    {row}" for row in [*rows[:3], *["..."] * (len(rows) > 3)])


class ExampleBuilder:
    """Turns records into examples."""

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
        start: Start = FIRST_START,
    ) -> None:
        self.supervises = supervises or not method.samples
        self.data, self.method, self.files, self.rewards, self.start = data, method, files, rewards, start
        self.prompts = PromptBuilder(files, data, tools.functions, env)
        if (
            self.prompts.environment
            and not self.prompts.environment.rewards
            and rewards.config.function == [ENV]
            and method.uses_reward
        ):
            raise InputError(f"{env.name} gives no reward. Add a method get_reward(self), or set reward.function.")
        self.episodes = Episodes(tools, self.prompts.dialogue, env, media)
        self.writer = OracleWriter(self.prompts, self.episodes, data.oracle_template)

    def close(self) -> None:
        self.episodes.close()

    def training(
        self, records: Sequence[Record], media: MediaLimits, limit: int | None, validation: Sequence[Record] = ()
    ) -> TrainingSet:
        """Do `write` and then `finish`."""
        return self.finish(self.write(records, media), limit, validation)

    @collector_paused()
    def write(self, records: Sequence[Record], media: MediaLimits) -> TrainingSet:
        """Tokenise the prompts and write the oracles. No reward is called, so the result may be cached."""
        result = TrainingSet(read=Counter(record.origin for record in records))
        result.problems = self._write(records, media, result)
        left_out = self.writer.replies.thoughts_left_out
        result.notes["have reasoning that is left out, as the prompt has no place for it"] = left_out
        return result

    @collector_paused()
    def finish(self, result: TrainingSet, limit: int | None, validation: Sequence[Record] = ()) -> TrainingSet:
        """Check the oracles of what `write` gave, and fill in its examples.

        `limit` is a response's tokens. If it is None, one is chosen that covers the labels, the validation's too.
        """
        problems = dict(result.problems)
        if self.method.oracle:
            self._judge(result.written, problems, limit)
        lengths = {n: len(e.oracle.ids) for n, e in enumerate(result.written) if e.oracle and n not in problems}
        if limit is None:
            records = [example.record for example in result.written]
            usual = [record for record in (*records, *validation) if not record.source_settings.max_new_tokens]
            labels = [
                length for n, length in lengths.items() if not result.written[n].record.source_settings.max_new_tokens
            ]
            labels += self.label_lengths(
                [r for r in validation if not r.source_settings.max_new_tokens] if labels else usual
            )
            room = self.files.context - max((example.prompt.length for example in result.written), default=0)
            thinks = bool(self.prompts.turns.opened or self.prompts.turns.around_thought is not None)
            limit = default_limit(self.data, usual, labels, room, bool(self.prompts.environment), thinks=thinks)
        result.max_new_tokens = limit
        problems |= self._out_of_reach(result.written, lengths, limit)

        for number, example in enumerate(result.written):
            dropped = self._context_problem(
                example.prompt.length, example.record.source_settings.max_new_tokens or limit
            )
            problem = dropped or problems.get(number)
            plain = not dropped and self.method.samples
            if problem:
                listed = result.without_oracle if plain else result.dropped
                listed[problem.reason].append(f"{example.record.where}: {problem.detail}")
            if not problem or plain:
                result.examples.append(replace(example, oracle=None) if problem else example)
        result.notes |= self._notes(result.examples)
        self._check_enough_left(result)
        return result

    def validation(self, records: Sequence[Record], media: MediaLimits) -> list[Example]:
        """Validation records need no oracle and are never dropped, so one that cannot be used is an error."""
        examples = [
            example for chunk in self._examples(records, media, "Checking validation records") for example in chunk
        ]
        usable = []
        for example in examples:
            self._check_form(example)
            if problem := self._label_problem(example.record):
                refuse(f"{example.record.where}: {': '.join(problem)}. Fix or remove this validation record.")
            else:
                usable.append(example)
        return usable

    def label_lengths(self, records: Sequence[Record]) -> list[int]:
        """The tokens of the labels that a task scores, written as replies. A worked solution is only one way there."""
        exact = [r for r in records if self.rewards.task_scores(r) and not task_of(r).reasons]
        lengths = []
        for chunk in _chunks(exact, "Measuring labels"):
            labels = {number: text for number, record in enumerate(chunk) if (text := self.writer.label(record))}
            texts = [self.prompts.turns.write(label) + self.prompts.turns.ending for label in labels.values()]
            lengths += [len(ids) + 1 for ids in self.prompts.encode_replies(texts, [chunk[n] for n in labels])]
        return lengths

    def _notes(self, examples: Sequence[Example]) -> dict[str, int]:
        notes = Counter[str | None]()
        for example in examples:
            record, oracle = example.record, example.oracle
            if record.ending.assistant_prefill:
                notes["end in an assistant turn that the reply goes on from"] += 1
            if self.supervises and oracle and len(oracle.supervised_turns) < len(record.ending.supervised_turns):
                notes[UNTAUGHT] += 1
            if self.method.uses_reward and self.rewards.task_scores(record):
                notes[task_of(record).remark(record)] += 1
        return {note: count for note, count in notes.items() if note}

    def _examples(self, records: Sequence[Record], media: MediaLimits, title: str) -> Iterator[list[Example]]:
        for chunk in _chunks(records, title):
            yield self.prompts.examples(chunk, media)

    def _write(self, records: Sequence[Record], media: MediaLimits, result: TrainingSet) -> dict[int, Problem]:
        """Fill in `result.written`, and say which of those have no oracle."""
        problems = {}
        for chunk in self._examples(records, media, "Checking records"):
            usable = []
            for example in chunk:
                if (
                    problem := self._check_form(example)
                    or self._too_long(example)
                    or (self._label_problem(example.record) if self.method.uses_reward else None)
                ):
                    result.dropped[problem.reason].append(f"{example.record.where}: {problem.detail}")
                else:
                    usable.append(example)
            oracles = self.writer(usable) if self.method.oracle else [None] * len(usable)
            for example, oracle in zip(usable, oracles, strict=True):
                if isinstance(oracle, Oracle):
                    if example.record.ending.supervised_turns and self.supervises:
                        oracle = replace(oracle, supervised_turns=earlier_turns(example, self.prompts, media))
                    example = Example(example.record, example.prompt, oracle)
                    if len(oracle.ids) > (limit := self.data.max_oracle_tokens):
                        oracle = Problem(
                            f"oracle longer than data.max_oracle_tokens={limit}", f"{len(oracle.ids)} tokens"
                        )
                if isinstance(oracle, Problem):
                    problems[len(result.written)] = oracle
                result.written.append(example)
        self._check_written(result.written, problems)
        return problems

    def _check_written(self, written: Sequence[Example], problems: dict[int, Problem]) -> None:
        """Records may lack a label. But if most labels give no oracle, the run would be GRPO under another name."""
        faults = {number: problem for number, problem in problems.items() if problem.reason != UNLABELLED}
        labelled = len(written) - len(problems) + len(faults)
        if self.writer.template and not labelled:
            faults, labelled = problems, len(problems)
        if 2 * len(faults) > labelled:
            number, problem = next(iter(faults.items()))
            refuse(
                f"{len(faults)} of {labelled} labels give no oracle. {written[number].record.where}: {problem.reason}: "
                f"{problem.detail}. Mend that, or train without oracles: algorithm=grpo."
            )

    def _judge(self, written: Sequence[Example], problems: dict[int, Problem], limit: int | None) -> None:
        numbers = [number for number in range(len(written)) if number not in problems]
        found = check_oracles(
            [written[number] for number in numbers],
            data=self.data,
            writer=self.writer,
            rewards=self.rewards,
            samples=self.method.samples,
            token_limit=limit,
            start=self.start,
        )
        problems |= {numbers[place]: problem for place, problem in found.items()}

    def _out_of_reach(self, written: Sequence[Example], lengths: dict[int, int], usual: int) -> dict[int, Problem]:
        problems: dict[int, Problem] = {}
        for own, places in group_rows(written[number].record.source_settings for number in lengths).items():
            assert isinstance(own, SourceSettings)
            limit, numbers = own.max_new_tokens or usual, list(lengths)
            key = f"max_new_tokens={limit} of {own.name}" if own.max_new_tokens else f"rollout.max_new_tokens={limit}"
            over = {numbers[place]: length for place in places if (length := lengths[numbers[place]]) > limit}
            if 2 * len(over) > len(places):
                refuse(
                    f"{len(over)} of {len(places)} labels are longer than {key}, so no reply could match them. The "
                    f"longest has {max(over.values())} tokens. Raise the limit, or unset it."
                )
            problems |= {n: Problem(f"oracle longer than {key}", f"{length} tokens") for n, length in over.items()}
        return problems

    def _check_form(self, example: Example) -> Problem | None:
        """Faults that cast doubt on a whole file, as its other records were made the same way."""
        record, problem = example.record, None
        turns = [] if isinstance(record.problem, str) else [m for m in record.problem if m["role"] == "user"]
        silent = turns and not (record.media or example.prompt.env_reset or message_text(turns[-1]).strip())
        if not example.prompt.length or silent:
            problem = Problem(EMPTY, "the user's message is empty. Write the question in it")
        elif self.rewards.task_scores(record) or self.method.oracle:
            seconds = max((media.duration for media in example.prompt.media), default=0)
            if not self.writer.is_users_own(record) or self.rewards.task_scores(record):
                wrong = task_of(record).wrong_units(record, seconds)
                problem = Problem(UNITS, wrong) if wrong else None
        if problem:
            refuse(f"{record.where}: {problem.detail}.")
        return problem

    def _too_long(self, example: Example) -> Problem | None:
        if example.prompt.length > (limit := self.data.max_prompt_tokens):
            return Problem(f"prompt longer than data.max_prompt_tokens={limit}", f"{example.prompt.length} tokens")
        return None

    def _context_problem(self, prompt: int, response: int) -> Problem | None:
        if prompt + response > self.files.context:
            reason = f"prompt and response (rollout.max_new_tokens) exceed the model's {self.files.context} positions"
            return Problem(reason, f"{prompt} + {response} tokens")
        return None

    def _label_problem(self, record: Record) -> Problem | None:
        try:
            if self.rewards.task_scores(record):
                task_of(record).truth(record)
        except ValueError as error:
            return Problem("unusable label", str(error))
        return None

    def _check_enough_left(self, result: TrainingSet) -> None:
        if not result.examples:
            raise InputError(f"No record is left to train on. {result.report()}")
        kept = Counter(example.record.origin for example in result.examples)
        for file, count in result.read.items():
            if 2 * kept[file] < count:
                refuse(
                    f"Most records of {file} would be dropped, {count - kept[file]} of {count}. Mend the cause below, "
                    f"or take those records out.\n{result.report()}"
                )


def _chunks(items: Sequence[T], title: str) -> Iterator[Sequence[T]]:
    with tqdm(desc=title, total=len(items), unit="record", delay=2, leave=False, disable=None) as bar:
        for start in range(0, len(items), CHUNK):
            yield (chunk := items[start : start + CHUNK])
            gc.collect(0)  # this chunk's own cycles
            bar.update(len(chunk))
