"""Find the oracles that would teach the wrong thing. A reward sees each oracle at most once, and no other text."""

import json
import logging
import re
from collections.abc import Sequence
from pathlib import Path, PurePath
from typing import NamedTuple

from tqdm import tqdm

from orarl.algorithm.groups import group_rows
from orarl.data.settings import DataConfig
from orarl.data.teacher import teacher_calls
from orarl.errors import InputError, brief
from orarl.runtime.refusals import refuse
from orarl.tasks import CUSTOM
from orarl.trainer.dataset.bare_labels import bare_labels, oracle_of
from orarl.trainer.dataset.oracles import STALE, OracleWriter, Problem
from orarl.types import Example, Record
from orarl.workers.rewards.functions import BUILT_IN, Components, Failure, Response
from orarl.workers.rewards.pool import MAX_CALL, RewardPool
from orarl.workers.rewards.routing import Rewards

logger = logging.getLogger(__name__)
DRY_RUN_RECORDS = 8
MARGIN = 1e-6
# These tasks compare a response with the very text that they write as the oracle, so it needs no scoring.
EXACT_TASKS = "extractive_qa", "classification", "multiple_choice"
BARE = "the label is only a final answer, and the reply should reason"
NO_CALLS = "tools are offered, and the record has no tool_calls"
UNSCORED = "oracle cannot be scored"
WORTHLESS = "oracle earns nothing"
ADVICE = (
    "Write oracles in the reward's format with data.oracle_template, as in '<answer>{{ answer }}</answer>', or in an "
    "oracle field; those are taken as you wrote them. algorithm=grpo trains without oracles."
)
IN_ENVIRONMENT = "Give each record the seed or the fields that its demonstration was recorded with."


class Start(NamedTuple):
    """What kind of start the oracles are checked for."""

    dry_run: bool = False  # a user's reward then scores only a few
    recorded_in: Path | None = None  # a run folder, whose lists of records without an oracle replace the checks


def check_oracles(
    examples: Sequence[Example],
    *,
    data: DataConfig,
    writer: OracleWriter,
    rewards: Rewards,
    samples: bool,
    token_limit: int | None,
    start: Start,
) -> dict[int, Problem]:
    """Give the problem of each example, by position, whose oracle must not be trained on.

    `samples` says whether the method samples responses, and `token_limit` is `rollout.max_new_tokens` if that was set.
    """
    if start.recorded_in and (start.recorded_in / "rows_without_oracle.jsonl").exists():
        name = "rows_without_oracle.jsonl" if samples else "dropped_rows.jsonl"
        return _recorded_problems(examples, start.recorded_in / name)
    problems = _misleading(examples, data, writer, token_limit) if samples else {}
    if data.min_oracle_reward is None:
        return problems
    for pool, places in rewards.shares(example.record for example in examples):
        chosen = [p for p in places if p not in problems and not _lacks_a_task(examples[p].record, pool)]
        candidates = len(chosen)
        if data.min_oracle_reward == "auto" and pool.config.function == ["task"]:
            chosen = [place for place in chosen if not _is_exact(examples[place], writer)]
        exact = candidates - len(chosen)
        chosen = _announced(chosen, examples, pool, start)
        scores = _Scores(pool, data.min_oracle_reward)
        found = scores.problems([examples[place] for place in chosen], total=len(chosen) + exact)
        if samples and any(not writer.is_users_own(examples[place].record) for place in chosen):
            scores.check_parts()
        for index, problem in found.items():
            if samples or problem.reason != UNSCORED:  # supervised steps do not need the reward
                problems[chosen[index]] = problem
    return problems


def _misleading(
    examples: Sequence[Example], data: DataConfig, writer: OracleWriter, token_limit: int | None
) -> dict[int, Problem]:
    """Find the oracles that would teach the model to skip its working or its tools. The user's own are not judged."""
    records = [example.record for example in examples]
    keys = ((record.file, record.task, str(record.fields.get("data_source"))) for record in records)
    problems: dict[int, Problem] = {}
    for places in group_rows(keys, [not writer.is_users_own(record) for record in records]).values():
        source = [examples[place] for place in places]
        if source[0].prompt.is_multi_turn:
            reason, found = NO_CALLS, [index for index, example in enumerate(source) if not _has_calls(example.record)]
        else:
            _check_answer_tags(source, data)
            reason, found = BARE, bare_labels(source, data, token_limit)
        for index in found:
            problems[places[index]] = Problem(reason, brief(oracle_of(source[index]).text))
    return problems


def _has_calls(record: Record) -> bool:
    return bool(record.ending.demonstration) or teacher_calls(record) is not None


def _check_answer_tags(source: Sequence[Example], data: DataConfig) -> None:
    """Refuse labels that lack the `<answer>` tags that their prompts ask for. A task writes those tags itself."""
    first = source[0].record
    if first.task != CUSTOM or False in (data.imitate_answers, first.source_settings.imitate_answers):
        return
    plain = [e for e in source if "</answer>" in e.record.asked and "</answer>" not in oracle_of(e).text]
    if 2 * len(plain) > len(source):
        refuse(
            f"The prompts of {first.origin} ask for <answer> tags, and {len(plain)} of {len(source)} labels have none, "
            f"such as {brief(oracle_of(plain[0]).text)}. As oracles they would teach the wrong form. {ADVICE}"
        )


def _is_exact(example: Example, writer: OracleWriter) -> bool:
    record, oracle = example.record, oracle_of(example)
    if record.task not in EXACT_TASKS or writer.is_users_own(record) or oracle.episode:
        return False
    return record.final(oracle.text) == oracle.written


def _lacks_a_task(record: Record, pool: RewardPool) -> bool:
    """Only supervised training takes such a record, and nothing can score it."""
    return record.task == CUSTOM and "task" in pool.config.function


def _announced(places: list[int], examples: Sequence[Example], pool: RewardPool, start: Start) -> list[int]:
    """Choose the oracles to score, and say so first if the user's code scores them, since each call may cost money."""
    names = [function.name for function in pool.functions if function.reference not in BUILT_IN]
    if "task" in pool.config.function:
        names += sorted({examples[place].record.task for place in places if examples[place].record.custom_task})
    if not names or not places:
        return places
    total, cost = len(places), "at most one call for each unless that fails; data.min_oracle_reward=null makes none"
    if start.dry_run and total > DRY_RUN_RECORDS:
        logger.info("Trying %d of %d oracles on %s. A run makes %s.", DRY_RUN_RECORDS, total, ", ".join(names), cost)
        return [places[index * total // DRY_RUN_RECORDS] for index in range(DRY_RUN_RECORDS)]
    logger.info("Scoring %d oracles with %s. That takes %s.", total, ", ".join(names), cost)
    return places


class _Scores:
    """Scores oracles with one pool of rewards, and refuses a run whose labels do not fit those."""

    def __init__(self, pool: RewardPool, least: float | str) -> None:
        self.pool, self.least = pool, least
        self.rewarded = tuple(prefix for prefix, weight in zip(pool.prefixes, pool.weights, strict=True) if weight > 0)
        self.earned: set[str] = set()  # the components that some oracle has other than 0
        self.shown: tuple[Response, Components] | None = None  # an oracle and its score, for messages

    def problems(self, examples: Sequence[Example], total: int) -> dict[int, Problem]:
        """Give each problem by position. `total` also counts the oracles that are known to be right."""
        problems: dict[int, Problem] = {}
        failures: list[tuple[Response, Failure]] = []
        worthless: list[str] = []
        with tqdm(
            desc="Scoring oracles", total=len(examples), unit="record", delay=2, leave=False, disable=None
        ) as bar:
            for first in range(0, len(examples), MAX_CALL):
                answers = list(map(_answer, examples[first : first + MAX_CALL]))
                for index, (answer, outcome) in enumerate(zip(answers, self.pool.score(answers), strict=True), first):
                    if isinstance(outcome, Failure):
                        failures.append((answer, outcome))
                        # The list is saved with the run, and the text of a user's error may quote a key.
                        problems[index] = Problem(UNSCORED, outcome.detail.partition(": ")[0])
                        continue
                    self.shown = self.shown or (answer, outcome)
                    self.earned.update(name for name, value in outcome.items() if value)
                    if not self._is_enough(outcome):
                        problems[index] = self._too_low(answer, outcome)
                        if not self._earns_something(outcome):
                            worthless.append(f"On {answer.record.where}, {problems[index].detail}")
                bar.update(len(answers))
        if failures:
            answer, failure = failures[0]
            report = f"The reward fails on {len(failures)} of {total} oracles. On {answer.record.where}"
            if 2 * len(failures) > total:
                raise InputError(f"{report}, {failure.detail}. Mend the reward, or the oracles: {ADVICE}")
            logger.warning("%s, %s.", report, failure.detail)
        if 2 * len(worthless) > total:
            refuse(
                f"{len(worthless)} of {total} oracles earn nothing. {worthless[0]}. If a right response scores "
                "0 or less, set data.min_oracle_reward to the least that it scores, or to null. Otherwise: "
                + (IN_ENVIRONMENT if examples[0].prompt.env_reset else ADVICE)
            )
        return problems

    def check_parts(self) -> None:
        """Refuse labels that all get 0 for format. Another function that gives them all 0 may be a penalty."""
        if self.shown is None or self.pool.config.function == ["task"]:
            return
        answer, scores = self.shown
        unearned = [name for name in scores if name not in self.earned and name.startswith(self.rewarded)]
        missed = [name for name in unearned if "format" in name.lower() and "penal" not in name.lower()]
        if missed:
            listed = ", ".join(f"{_short(name)} {value:g}" for name, value in scores.items())
            refuse(
                f"The labels earn nothing from {', '.join(map(_short, missed))}, so as oracles they would teach the "
                f"wrong form. On {answer.record.where}, {brief(answer.text)} scores: {listed}. {ADVICE}"
            )
        elif silent := [_short(name) for name in unearned if name.endswith("/overall")]:
            logger.warning("Every oracle gets 0 from %s. Unless that is a penalty: %s", ", ".join(silent), ADVICE)

    def _is_enough(self, scores: Components) -> bool:
        return self._earns_something(scores) if isinstance(self.least, str) else scores["overall"] >= self.least

    def _earns_something(self, scores: Components) -> bool:
        """A wrong response is taken to score 0, except on a reward model's scale, which has no such point."""
        functions = self.pool.config.function
        if "task" in functions:
            return scores[f"{self.pool.prefixes[functions.index('task')]}overall"] >= MARGIN
        if scores["overall"] >= MARGIN or self.pool.is_right(scores):
            return True
        if any(scores.get(f"{prefix}overall", 0) >= MARGIN for prefix in self.rewarded):  # a penalty may outweigh it
            return True
        return any(function.is_model for function in self.pool.functions)

    def _too_low(self, answer: Response, scores: Components) -> Problem:
        if answer.record.ending.demonstration:
            reason = STALE
        elif isinstance(self.least, str):
            reason = WORTHLESS
        else:
            reason = f"oracle scores below data.min_oracle_reward={self.least:g}"
        return Problem(reason, f"{brief(answer.text)} scores {scores['overall']:g}")


def _short(component: str) -> str:
    return component.removesuffix("/overall")


def _answer(example: Example) -> Response:
    oracle = oracle_of(example)
    return Response(oracle.text, oracle.ids.tolist(), example.record, oracle.episode)


def _recorded_problems(examples: Sequence[Example], path: Path) -> dict[int, Problem]:
    """Read a run's list back. If its data has moved since, records are found by file name and number."""
    listed: dict[str, Problem] = {}
    try:
        for entry in map(json.loads, path.read_bytes().splitlines()):
            if row := re.fullmatch(r"(.*? (?:line|row) \d+): (.*)", entry["row"], re.S):
                listed[row[1]] = Problem(entry["reason"], row[2])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InputError(f"{path} is damaged ({error}). Restore it.") from error
    wheres = [example.record.where for example in examples]
    if listed and listed.keys().isdisjoint(wheres):
        listed = {PurePath(where).name: problem for where, problem in listed.items()}
        wheres = [PurePath(where).name for where in wheres]
    return {place: listed[where] for place, where in enumerate(wheres) if where in listed}
