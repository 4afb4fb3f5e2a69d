"""Score responses with a weighted sum of reward functions, under time limits and with retries."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from orarl import redaction
from orarl.envs.settings import REWARD as ENV_REWARD
from orarl.errors import InputError, suggest
from orarl.plugins import Inline
from orarl.runtime.executor import CallTimeout, Executor, ProcessDied
from orarl.tasks import task_of
from orarl.types import Record
from orarl.workers.rewards import process
from orarl.workers.rewards.conventions import RewardFunction
from orarl.workers.rewards.functions import ERROR, INVALID, NO_VERDICT, TIMEOUT, Components, Failure, Outcome, Response
from orarl.workers.rewards.settings import JUDGE, RewardConfig

MAX_CALL = 1024  # the most responses in one call of a batched function, and the most calls that are queued at once
FIRST_WAIT_S = 1.0  # before the first retry of a call that raised
BACKOFF_FACTOR = 4
RIGHT_THRESHOLD = 1 - 1e-6


class _EarlyCall(NamedTuple):
    """A call that was started while other responses were still being sampled."""

    future: Future[list[Outcome]]
    response: Response  # It keeps alive the objects whose ids are in the call's key.


class RewardPool:
    """Reward functions whose scores are summed, and the executor that they run in.

    A failure may be the response's fault, or mean that the function is down, as when a judge's server is. To tell
    which, the pool keeps a *control* for each function: the responses of a call that succeeded. A function that now
    fails on its control is down.
    """

    def __init__(self, config: RewardConfig) -> None:
        self.config = config
        self.functions = [_load_function(name, config) for name in config.function]
        self.weights = config.weights or [1.0] * len(self.functions)
        self.prefixes = _component_prefixes([function.name for function in self.functions])
        self.controls: dict[str, Sequence[Response]] = {}  # by import path
        self.lost_batch = False  # whether the last `score` had a batch that failed with no response to blame
        self.early_calls: dict[tuple, list[_EarlyCall]] = {}

        in_processes = [f.reference for f in self.functions if not f.is_async and not f.is_model]
        for import_path in in_processes:
            if config.process_count and isinstance(import_path, Inline):
                import_path.pickled  # noqa: B018  # This raises now if a lambda or closure cannot go to a process.
        self.tasks: set[str] = set()  # `check` fills this in before any process starts.
        self.executor = Executor(
            processes=config.process_count,
            concurrency=config.concurrency,
            timeout_s=config.timeout_s,
            initializer=partial(process.initialize, in_processes, config.kwargs, self.tasks, redaction.known_secrets()),
        )

    def check(self, records: Sequence[Record]) -> None:
        """Check that every function can be called on these records. One of each task and set of fields is tried."""
        distinct = {(record.task, tuple(record.fields)): record for record in records}
        for record in distinct.values():
            if "task" in self.config.function:
                task_of(record).require()
                self.tasks.add(record.custom_task or record.task)
            for function in self.functions:
                function.check(record)

    def start_scoring(self, response: Response) -> None:
        """Start the calls for a response that the next `score` will get. A batched function must wait for all."""
        for function in self.functions:
            if function.batched or function.ranks:
                continue
            future = self._submit(function, [response])
            if future is not None:
                calls = self.early_calls.setdefault(_call_key(function, response), [])
                calls.append(_EarlyCall(future, response))

    def score(self, responses: Sequence[Response], retry: bool = True) -> list[Outcome]:
        """Return each response's components, with the weighted sum under `overall`, or else why it has none."""
        self.lost_batch = False
        score_chunk = self._score_with_retries if retry else self._score_once
        by_function = []
        for function in self.functions:
            outcomes = []
            size = max(1, len(responses)) if function.ranks else MAX_CALL  # A group must not be cut in two.
            for start in range(0, len(responses), size):
                outcomes += score_chunk(function, responses[start : start + size])
            by_function.append(outcomes)
        self.early_calls.clear()
        return [self._weighted_sum(outcomes) for outcomes in zip(*by_function, strict=True)]

    def is_down(self) -> bool:
        """Tell whether a function fails on whole batches, has scored nothing yet, or now fails on its control."""
        if self.lost_batch:
            return True
        for function in self.functions:
            if function.reference not in self.controls or not self._passes_control(function):
                return True
        return False

    def is_right(self, components: Components) -> bool | None:
        """Return the verdict on a response, or None if nothing gives one.

        A reward of 1 is no verdict by itself, since points for format can add up to 1 as well.
        """
        for name in self._verdict_names():
            if name in components:
                return components[name] >= RIGHT_THRESHOLD
        return None

    def check_verdict(self, response: Response) -> None:
        """Check that `reward.verdict` names a function, or a component of this response's score."""
        verdict = self.config.verdict
        if verdict is None or f"{verdict}/" in self.prefixes:
            return
        (outcome,) = self.score([response])
        if not isinstance(outcome, Failure) and self.is_right(outcome) is None:
            known = [name.removesuffix("/overall") for name in outcome]
            raise InputError(f"reward.verdict={verdict} is not one of {', '.join(known)}.{suggest(verdict, known)}")

    def close(self) -> None:
        """End the reward processes and the event loop."""
        self.executor.close()

    def _verdict_names(self) -> list[str]:
        """Return the components that may hold the verdict, with the preferred one first."""
        verdict = self.config.verdict
        if verdict is not None:
            names = [f"{verdict}/overall", verdict]
            if len(self.functions) == 1 and verdict == self.functions[0].name:
                names.append("overall")
            return names
        if "task" in self.config.function:
            prefix = self.prefixes[self.config.function.index("task")]
            return [f"{prefix}accuracy", f"{prefix}overall"]
        return [prefix + name for prefix in self.prefixes for name in ("accuracy", "acc")]

    def _weighted_sum(self, outcomes: Sequence[Outcome]) -> Outcome:
        """Combine the functions' outcomes for one response. If one failed, the sum fails."""
        total: Components = {"overall": 0.0}
        for index, outcome in enumerate(outcomes):
            if isinstance(outcome, Failure):
                return outcome._replace(detail=f"reward {self.functions[index].name} {outcome.detail}")
            for name, value in outcome.items():
                component = self.prefixes[index] + name
                if component != "overall":
                    total[component] = value
            total["overall"] += self.weights[index] * outcome.get("overall", 0)
        if not any(outcomes):
            return Failure(INVALID, "every reward returned None or NaN", parsing=True)
        return total

    def _score_with_retries(self, function: RewardFunction, responses: Sequence[Response]) -> list[Outcome]:
        """Score the responses, and repeat a failed call with the same arguments.

        A batch is never scored in parts, since a function may rank its responses against each other.
        """
        outcomes = self._score_once(function, responses)
        for attempt in range(self.config.retries):
            failures = _failures_by_row(outcomes)
            if not failures:
                break
            if any(failure.kind in (ERROR, NO_VERDICT) and not failure.parsing for failure in failures.values()):
                time.sleep(FIRST_WAIT_S * BACKOFF_FACTOR**attempt)
            if function.batched:
                retried = self._score_once(function, responses)
                if len(_failures_by_row(retried)) <= len(failures):
                    outcomes = retried
            elif len(failures) < len(responses) or self._may_be_up(function):
                retried = self._score_once(function, [responses[row] for row in failures])
                for row, outcome in zip(failures, retried, strict=True):
                    outcomes[row] = outcome

        is_batch = function.batched and len(responses) > 1
        if is_batch and _all_failed(outcomes) and self._may_be_up(function):
            return self._score_without_culprits(function, responses, outcomes)
        return outcomes

    def _score_without_culprits(
        self, function: RewardFunction, responses: Sequence[Response], failed_outcomes: list[Outcome]
    ) -> list[Outcome]:
        """Find the responses that break a batch by trying each alone, and score the others as one batch."""
        control = self.controls.get(function.reference)
        culprits = _failures_by_row(self._score_once(function, responses, one_by_one=True))
        if control:  # A single response that passes does not show that the function works on batches.
            self.controls[function.reference] = control

        outcomes = [culprits.get(row, outcome) for row, outcome in enumerate(failed_outcomes)]
        other_rows = [row for row in range(len(responses)) if row not in culprits]
        if culprits and other_rows:
            rescored = self._score_once(function, [responses[row] for row in other_rows])
            for row, outcome in zip(other_rows, rescored, strict=True):
                outcomes[row] = outcome
        if other_rows and _all_failed(outcomes):
            self.lost_batch = True
        return outcomes

    def _may_be_up(self, function: RewardFunction) -> bool:
        return function.reference not in self.controls or self._passes_control(function)

    def _passes_control(self, function: RewardFunction) -> bool:
        for _ in range(1 + self.config.retries):
            outcomes = self._score_once(function, self.controls[function.reference])
            if not _failures_by_row(outcomes):
                return True
        return False

    def _score_once(
        self, function: RewardFunction, responses: Sequence[Response], one_by_one: bool = False
    ) -> list[Outcome]:
        """Make each call once, and keep responses that were scored as the function's control."""
        rows_by_call = [[row] for row in range(len(responses))] if one_by_one else function.split_into_calls(responses)
        calls = [[responses[row] for row in rows] for rows in rows_by_call]
        futures = [self._take_early_call(function, call[0]) or self._submit(function, call) for call in calls]
        by_row: dict[int, Outcome] = {}
        for rows, call, future in zip(rows_by_call, calls, futures, strict=True):
            of_call = function.score(call) if future is None else self._wait_for(future, len(call))
            by_row.update(zip(rows, of_call, strict=True))
        outcomes = [by_row[row] for row in range(len(responses))]

        failures = _failures_by_row(outcomes)
        scored = [response for row, response in enumerate(responses) if row not in failures]
        if scored:
            self.controls[function.reference] = scored if len(calls) == 1 else scored[:1]
        return outcomes

    def _take_early_call(self, function: RewardFunction, response: Response) -> Future[list[Outcome]] | None:
        if not self.early_calls:
            return None
        calls = self.early_calls.get(_call_key(function, response))
        return calls.pop().future if calls else None

    def _submit(self, function: RewardFunction, responses: Sequence[Response]) -> Future[list[Outcome]] | None:
        """Start a call in the executor. Return None for a function that is to run in this thread."""
        if function.is_async:
            return self.executor.submit_async(function.score_async, responses, timed=not function.keeps_time)
        if function.is_model or self.config.processes == 0 or _cannot_hang(function, responses):
            return None
        return self.executor.submit(process.score, function.reference, responses)

    def _wait_for(self, future: Future[list[Outcome]], count: int) -> list[Outcome]:
        try:
            return future.result()
        except CallTimeout:
            failure = Failure(TIMEOUT, f"took longer than reward.timeout_s={self.config.timeout_s:g}")
        except ProcessDied as error:
            failure = Failure(ERROR, f"ended its process with exit code {error.exit_code}")
        return [failure] * count


def _load_function(name: str, config: RewardConfig) -> RewardFunction:
    if name != JUDGE:
        return RewardFunction(name, config.kwargs, config.device)
    from orarl.workers.rewards.judge import Judge  # Its HTTP client is slow to import.

    return Judge(config)


def _component_prefixes(names: list[str]) -> list[str]:
    """Return what each function's components start with: `["task/", "judge_2/", "judge_3/"]`, or nothing for one."""
    if len(names) <= 1:
        return [""]
    prefixes = []
    for position, name in enumerate(names, start=1):
        is_repeated = names.count(name) > 1
        prefixes.append(f"{name}_{position}/" if is_repeated else f"{name}/")
    return prefixes


def _cannot_hang(function: RewardFunction, responses: Sequence[Response]) -> bool:
    """Tell whether a call runs only code of ours that always ends soon, and so needs no process."""
    if function.reference == "task":
        records = (response.record for response in responses)
        return not any(record.custom_task or task_of(record).may_hang for record in records)
    return function.reference == ENV_REWARD


def _call_key(function: RewardFunction, response: Response) -> tuple:
    """Return a key that is equal only for calls with the same arguments."""
    objects = (id(function), id(response.record), id(response.episode))
    return objects, response.text, tuple(response.ids), bool(response.truncated)


def _failures_by_row(outcomes: Sequence[Outcome]) -> dict[int, Failure]:
    return {row: outcome for row, outcome in enumerate(outcomes) if isinstance(outcome, Failure)}


def _all_failed(outcomes: Sequence[Outcome]) -> bool:
    return all(isinstance(outcome, Failure) for outcome in outcomes)
