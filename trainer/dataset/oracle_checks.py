"""Find the oracles that would teach the wrong thing. A reward sees each oracle at most once, and no other text."""

import json
import logging
import re
from collections.abc import Container, Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

from orarl.data.settings import DataConfig
from orarl.data.teacher import teacher_calls
from orarl.errors import InputError, brief
from orarl.runtime.refusals import refuse
from orarl.tasks import CUSTOM
from orarl.trainer.dataset.bare_labels import BareLabelFinder
from orarl.trainer.dataset.oracle_scores import FORMAT_ADVICE, OracleScorer
from orarl.trainer.dataset.oracles import OracleWriter, oracle_of
from orarl.trainer.dataset.training_set import BARE_LABEL, NO_TOOL_CALLS, UNSCORED, Problem
from orarl.types import Example, Record
from orarl.workers.rewards.functions import BUILT_IN
from orarl.workers.rewards.pool import RewardPool
from orarl.workers.rewards.routing import Rewards

logger = logging.getLogger(__name__)

DRY_RUN_RECORDS = 8  # oracles that a dry run shows to a user's reward
# These tasks compare a response with the very text that they write as the oracle, so it needs no scoring.
EXACT_MATCH_TASKS = ("extractive_qa", "classification", "multiple_choice")
_RECORDED_ROW = re.compile(r"(?P<where>.*? (?:line|row) \d+): (?P<detail>.*)", re.DOTALL)


class CheckMode(NamedTuple):
    """How the oracles of a training set are checked."""

    dry_run: bool = False  # If set, a user's reward scores only a few oracles.
    recorded_in: Path | None = None  # A run folder whose lists of records without an oracle replace the checks.


class OracleChecker:
    """Decides which oracles must not be trained on. `samples` says whether the method samples responses.

    Both checks take the indices to `skip`, which have no usable oracle, and return the new problems by index.
    """

    def __init__(
        self, data: DataConfig, writer: OracleWriter, rewards: Rewards, samples: bool, start: CheckMode
    ) -> None:
        self.data = data
        self.writer = writer
        self.rewards = rewards
        self.samples = samples
        self.start = start
        self.bare_labels = BareLabelFinder(data)

    def check_training_set(
        self, examples: Sequence[Example], skip: Container[int], max_new_tokens: int | None
    ) -> dict[int, Problem]:
        """Check each oracle, and refuse the run if the labels as a whole do not fit the prompts or the reward."""
        folder = self.start.recorded_in
        if folder and (folder / "rows_without_oracle.jsonl").exists():
            name = "rows_without_oracle.jsonl" if self.samples else "dropped_rows.jsonl"
            return _read_recorded_problems(folder / name, examples, skip)
        return self._check(examples, skip, max_new_tokens, whole_set=True)

    def check_extra(self, examples: Sequence[Example], skip: Container[int], max_new_tokens: int) -> dict[int, Problem]:
        """Check each oracle of a few records. They are too few to show anything about their source."""
        return self._check(examples, skip, max_new_tokens, whole_set=False)

    def _check(
        self, examples: Sequence[Example], skip: Container[int], max_new_tokens: int | None, whole_set: bool
    ) -> dict[int, Problem]:
        indices = [index for index in range(len(examples)) if index not in skip]
        problems: dict[int, Problem] = {}
        if self.samples:
            problems = self._find_shortcuts(examples, indices, max_new_tokens, whole_set)
        if self.data.min_oracle_reward is None:
            return problems
        for pool, positions in self.rewards.split_by_pool(examples[index].record for index in indices):
            remaining = [indices[position] for position in positions if indices[position] not in problems]
            problems |= self._find_low_scores(examples, remaining, pool, whole_set)
        return problems

    def _find_shortcuts(
        self, examples: Sequence[Example], indices: list[int], max_new_tokens: int | None, whole_set: bool
    ) -> dict[int, Problem]:
        """Find the oracles that would teach the model to skip its reasoning or its tools.

        An oracle that the user wrote, in a field or by a template, is taken as it is.
        """
        indices_by_source: dict[tuple[int, str, str], list[int]] = {}
        for index in indices:
            record = examples[index].record
            if not self.writer.is_user_written(record):
                key = (record.file, record.task, str(record.fields.get("data_source")))
                indices_by_source.setdefault(key, []).append(index)

        problems = {}
        for source_indices in indices_by_source.values():
            source = [examples[index] for index in source_indices]
            if source[0].prompt.is_multi_turn:
                reason = NO_TOOL_CALLS
                positions = [position for position, example in enumerate(source) if not _lists_calls(example.record)]
            else:
                if whole_set:
                    self._check_answer_tags(source)
                reason = BARE_LABEL
                positions = self.bare_labels.find(source, max_new_tokens, whole_source=whole_set)
            for position in positions:
                problems[source_indices[position]] = Problem(reason, brief(oracle_of(source[position]).text))
        return problems

    def _check_answer_tags(self, source: Sequence[Example]) -> None:
        """Refuse labels that lack the `<answer>` tags that their prompts ask for. A task writes those tags itself."""
        first = source[0].record
        if first.task != CUSTOM:
            return
        if self.data.imitate_answers is False or first.source_settings.imitate_answers is False:
            return
        untagged = []
        for example in source:
            text = oracle_of(example).text
            if "</answer>" in example.record.prompt_text and "</answer>" not in text:
                untagged.append(text)
        if 2 * len(untagged) > len(source):
            refuse(
                f"The prompts of {first.origin} ask for <answer> tags, and {len(untagged)} of {len(source)} labels "
                f"have none, such as {brief(untagged[0])}. As oracles they would teach the wrong form. {FORMAT_ADVICE}"
            )

    def _find_low_scores(
        self, examples: Sequence[Example], indices: list[int], pool: RewardPool, whole_set: bool
    ) -> dict[int, Problem]:
        """Score the oracles at `indices` with their reward, and find those that it fails on or scores too low."""
        min_reward = self.data.min_oracle_reward
        assert min_reward is not None
        if "task" in pool.config.function:
            # Only supervised training takes a record without a task, and nothing can score it.
            indices = [index for index in indices if examples[index].record.task != CUSTOM]
        num_candidates = len(indices)
        if min_reward == "auto" and pool.config.function == ["task"]:
            indices = [index for index in indices if not self._is_exact_match(examples[index])]
        num_exact = num_candidates - len(indices)
        if whole_set:
            indices = self._announce_scoring(examples, indices, pool)

        chosen = [examples[index] for index in indices]
        scorer = OracleScorer(pool, min_reward)
        found = scorer.score(chosen, show_progress=whole_set)
        if whole_set:
            scorer.check_most_are_rewarded(total=len(chosen) + num_exact)
            if self.samples and not all(self.writer.is_user_written(example.record) for example in chosen):
                scorer.check_format_is_rewarded()

        problems = {}
        for position, problem in found.items():
            # A supervised step does not need the reward, so it does not matter there that the reward failed.
            if self.samples or problem.reason != UNSCORED:
                problems[indices[position]] = problem
        return problems

    def _is_exact_match(self, example: Example) -> bool:
        """Return whether an oracle is right by construction, because its label came through the tokenizer intact."""
        record = example.record
        oracle = oracle_of(example)
        if record.task not in EXACT_MATCH_TASKS or self.writer.is_user_written(record) or oracle.episode:
            return False
        return record.final(oracle.text) == oracle.written

    def _announce_scoring(self, examples: Sequence[Example], indices: list[int], pool: RewardPool) -> list[int]:
        """Return the indices to score. If the user's code scores them, say so first, as each call may cost money."""
        user_code = [function.name for function in pool.functions if function.reference not in BUILT_IN]
        if "task" in pool.config.function:
            records = (examples[index].record for index in indices)
            user_code += sorted({record.task for record in records if record.custom_task})
        if not user_code or not indices:
            return indices

        total = len(indices)
        names = ", ".join(user_code)
        cost = "at most one call for each unless that fails; data.min_oracle_reward=null makes none"
        if self.start.dry_run and total > DRY_RUN_RECORDS:
            logger.info("Trying %d of %d oracles on %s. A run makes %s.", DRY_RUN_RECORDS, total, names, cost)
            return [indices[sample * total // DRY_RUN_RECORDS] for sample in range(DRY_RUN_RECORDS)]
        logger.info("Scoring %d oracles with %s. That takes %s.", total, names, cost)
        return indices


def _lists_calls(record: Record) -> bool:
    return bool(record.ending.demonstration) or teacher_calls(record) is not None


def _read_recorded_problems(path: Path, examples: Sequence[Example], skip: Container[int]) -> dict[int, Problem]:
    """Read a run's list of unused rows back. If its data has moved since, match records by file name and row."""
    recorded = {}
    try:
        for line in path.read_bytes().splitlines():
            entry = json.loads(line)
            row = _RECORDED_ROW.fullmatch(entry["row"])
            if row:
                recorded[row["where"]] = Problem(entry["reason"], row["detail"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}). Restore it.") from error

    locations = {index: example.record.where for index, example in enumerate(examples) if index not in skip}
    if recorded and recorded.keys().isdisjoint(locations.values()):
        recorded = {PurePath(where).name: problem for where, problem in recorded.items()}
        locations = {index: PurePath(where).name for index, where in locations.items()}
    return {index: recorded[where] for index, where in locations.items() if where in recorded}
