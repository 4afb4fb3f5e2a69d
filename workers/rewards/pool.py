"""Score answers with all reward functions: in processes with time limits, or concurrently if they are async."""

import asyncio
import concurrent.futures
import time
from collections.abc import Sequence
from concurrent.futures import Future
from itertools import chain

from pebble import ProcessExpired

from orarl.envs.settings import REWARD as ENV
from orarl.errors import InputError, suggest
from orarl.plugins import Inline
from orarl.runtime import redaction
from orarl.tasks import task_of
from orarl.types import Record
from orarl.workers.rewards import process
from orarl.workers.rewards.functions import Components, Failure, Response, RewardFunction
from orarl.workers.rewards.settings import RewardConfig
from orarl.workers.runner import Runner

Outcome = Components | Failure
MAX_CALL = 1024  # answers per call of a batched function, and calls queued at once
FIRST_WAIT_S = 1.0  # before a failed call is tried again; each later wait is four times the last


def _key(function: RewardFunction, answer: Response) -> tuple:
    return id(function), id(answer.record), id(answer.episode), answer.text, tuple(answer.ids), bool(answer.truncated)


def _failures(outcomes: Sequence[Outcome]) -> dict[int, Failure]:
    return {row: outcome for row, outcome in enumerate(outcomes) if isinstance(outcome, Failure)}


class RewardPool:
    """Reward functions whose scores are summed, and the processes that they run in."""

    def __init__(self, config: RewardConfig) -> None:
        self.config = config
        self.functions = [RewardFunction(reference, config.kwargs, config.device) for reference in config.function]
        self.weights = config.weights or [1.0] * len(self.functions)
        names = [function.name for function in self.functions]
        numbered = (f"{name}_{n}" if names.count(name) > 1 else name for n, name in enumerate(names, 1))
        self.prefixes = [f"{name}/" for name in numbered] if len(names) > 1 else [""]
        for function in self.functions:  # fail now, if a lambda or closure cannot go to a process
            if isinstance(function.reference, Inline) and config.processes and not function.is_async:
                function.reference.pickled  # noqa: B018
        self.witnesses: dict[str, Sequence[Response]] = {}  # by function, the answers of a call that succeeded
        self.lost_batch = False  # whether the last `score` had a batch that failed with no answer to blame
        self.tasks: set[str] = set()
        self.begun: dict[tuple, list[tuple[Future, Response]]] = {}  # the answer keeps the objects of its key alive
        references = [function.reference for function in self.functions if not (function.is_async or function.is_model)]
        limits = config.processes, config.concurrency, config.timeout_s
        # `check` fills in the tasks before a process starts.
        self.runner = Runner(*limits, process.start, references, config.kwargs, self.tasks, redaction.known())

    def check(self, records: Sequence[Record]) -> None:
        """Fail before training if a function cannot be called on one of these records."""
        for record in {(record.task, tuple(record.fields)): record for record in records}.values():
            if "task" in self.config.function:
                task_of(record).require()
                self.tasks.add(record.custom_task or record.task)
            for function in self.functions:
                function.check(record)

    def score(self, answers: Sequence[Response], retry: bool = True) -> list[Outcome]:
        """For each answer the weighted sum under `overall`, with its components; or why it could not be scored."""
        chunks = [answers[start : start + MAX_CALL] for start in range(0, len(answers), MAX_CALL)]
        run = self._persist if retry else self._run
        self.lost_batch = False
        columns = [[outcome for chunk in chunks for outcome in run(function, chunk)] for function in self.functions]
        self.begun.clear()
        return [self._sum(outcomes) for outcomes in zip(*columns, strict=True)]

    def is_down(self) -> bool:
        """Whether a function has scored nothing yet, fails on whole batches, or now fails on what it scored before."""
        if self.lost_batch:
            return True
        return not all(function.reference in self.witnesses and self._works(function) for function in self.functions)

    def is_right(self, components: Components) -> bool | None:
        """The verdict on an answer. A reward alone gives none: points for format can add up to 1 as well."""
        if (name := self.config.verdict) is not None:
            keys = [
                f"{name}/overall",
                name,
                *(["overall"] if name == self.functions[0].name and self.prefixes == [""] else []),
            ]
        elif "task" in self.config.function:
            prefix = self.prefixes[self.config.function.index("task")]
            keys = [f"{prefix}accuracy", f"{prefix}overall"]
        else:
            keys = [prefix + key for prefix in self.prefixes for key in ("accuracy", "acc")]
        return next((components[key] >= 1 - 1e-6 for key in keys if key in components), None)

    def check_verdict(self, answer: Response) -> None:
        if (name := self.config.verdict) is None or f"{name}/" in self.prefixes:
            return
        (outcome,) = self.score([answer])
        if not isinstance(outcome, Failure) and self.is_right(outcome) is None:
            known = [key.removesuffix("/overall") for key in outcome]
            raise InputError(f"reward.verdict={name} is not one of {', '.join(known)}.{suggest(name, known)}")

    def _sum(self, outcomes: Sequence[Outcome]) -> Outcome:
        total: Components = {"overall": 0.0}
        for function, prefix, weight, outcome in zip(
            self.functions, self.prefixes, self.weights, outcomes, strict=True
        ):
            if isinstance(outcome, Failure):
                return outcome._replace(detail=f"reward {function.name} {outcome.detail}")
            total |= {prefix + name: value for name, value in outcome.items() if prefix or name != "overall"}
            total["overall"] += weight * outcome.get("overall", 0)
        return total if any(outcomes) else Failure("invalid", "every reward returned None or NaN", parsing=True)

    def _persist(self, function: RewardFunction, answers: Sequence[Response]) -> list[Outcome]:
        """Score the answers, and try a call that failed again with the same arguments.

        A batch is never scored in parts, as a function may rank its answers against each other.
        """
        outcomes = self._run(function, answers)
        for attempt in range(self.config.retries):
            failed = _failures(outcomes)
            if not failed:
                break
            if any(failure.kind == "error" and not failure.parsing for failure in failed.values()):
                time.sleep(FIRST_WAIT_S * 4**attempt)
            if function.batched:
                again = self._run(function, answers)
                if len(_failures(again)) <= len(failed):
                    outcomes = again
            elif len(failed) < len(answers) or self._may_work(function):
                again = self._run(function, [answers[row] for row in failed])
                for row, outcome in zip(failed, again, strict=True):
                    outcomes[row] = outcome
        if function.batched and len(_failures(outcomes)) == len(answers) > 1 and self._may_work(function):
            return self._without_culprits(function, answers, outcomes)
        return outcomes

    def _without_culprits(
        self, function: RewardFunction, answers: Sequence[Response], outcomes: list[Outcome]
    ) -> list[Outcome]:
        """Find the answers that break a batch by trying each alone, and score the others as one batch."""
        witness = self.witnesses.get(function.reference)
        culprits = _failures(self._run(function, answers, singly=True))
        others = [row for row in range(len(answers)) if row not in culprits]
        if witness:
            self.witnesses[function.reference] = witness
        found: dict[int, Outcome] = dict(culprits)
        if culprits and others:
            found.update(zip(others, self._run(function, [answers[row] for row in others]), strict=True))
        outcomes = [found.get(row, outcome) for row, outcome in enumerate(outcomes)]
        if others and len(_failures(outcomes)) == len(answers):
            self.lost_batch = True
        return outcomes

    def _may_work(self, function: RewardFunction) -> bool:
        return function.reference not in self.witnesses or self._works(function)

    def _works(self, function: RewardFunction) -> bool:
        tries = (self._run(function, self.witnesses[function.reference]) for _ in range(1 + self.config.retries))
        return any(not _failures(outcomes) for outcomes in tries)

    def begin(self, answer: Response) -> None:
        """Start on an answer that the next `score` will be asked for, with each function that takes one at a time."""
        for function in self.functions:
            if not function.batched and (started := self._start(function, [answer])):
                self.begun.setdefault(_key(function, answer), []).append((started, answer))

    def _start(self, function: RewardFunction, call: Sequence[Response]) -> Future | None:
        """None for a function that runs here and now."""
        tasks = (answer.record.custom_task or task_of(answer.record).may_hang for answer in call)
        quick = function.reference == ENV or (function.reference == "task" and not any(tasks))
        if function.is_async:
            return self.runner.in_the_loop(self._awaited, function, call)
        if quick or function.is_model or self.config.processes == 0:
            return None
        return self.runner.in_a_process(process.call, function.reference, call)

    def _run(self, function: RewardFunction, answers: Sequence[Response], singly: bool = False) -> list[Outcome]:
        calls = [answers] if function.batched and not singly else [[answer] for answer in answers]
        futures = [
            begun.pop()[0]
            if self.begun and (begun := self.begun.get(_key(function, call[0])))
            else self._start(function, call)
            for call in calls
        ]
        results = [
            self._result(future, len(call)) if future else process.guarded(function, call)
            for call, future in zip(calls, futures, strict=True)
        ]
        outcomes = list(chain.from_iterable(results))
        if scored := [
            answer for answer, outcome in zip(answers, outcomes, strict=True) if not isinstance(outcome, Failure)
        ]:
            self.witnesses[function.reference] = scored if len(calls) == 1 else scored[:1]
        return outcomes

    def _result(self, future: Future, count: int) -> list[Outcome]:
        try:
            return future.result()
        except concurrent.futures.TimeoutError:
            return [self._timed_out()] * count
        except ProcessExpired as error:
            return [Failure("error", f"ended its process with exit code {error.exitcode}")] * count

    async def _awaited(self, function: RewardFunction, call: Sequence[Response]) -> list[Outcome]:
        try:
            return function.read(await asyncio.wait_for(function(call), self.config.timeout_s), len(call))
        except asyncio.TimeoutError:
            return [self._timed_out()] * len(call)
        except Exception as error:
            return [process.raised(error)] * len(call)

    def _timed_out(self) -> Failure:
        return Failure("timeout", f"took longer than reward.timeout_s={self.config.timeout_s:g}")

    def close(self) -> None:
        self.runner.close()
