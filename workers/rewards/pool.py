"""Score answers with all reward functions: in processes with time limits, or concurrently if they are async."""

import asyncio
import concurrent.futures
from collections.abc import Sequence
from functools import partial
from itertools import chain

from pebble import ProcessExpired

from orarl.config.schema import RewardConfig
from orarl.data.types import Record
from orarl.errors import InputError
from orarl.tasks import get_task
from orarl.workers.rewards import process
from orarl.workers.rewards.functions import Answer, Components, Failure, RewardFunction
from orarl.workers.runner import Runner

Outcome = Components | Failure
MAX_CALL = 1024  # answers per call of a batched function, and calls queued at once


class RewardPool:
    def __init__(self, config: RewardConfig) -> None:
        self.config = config
        self.functions = [RewardFunction(reference, config.kwargs) for reference in config.function]
        self.weights = config.weights or [1.0] * len(self.functions)
        for name in config.kwargs:
            if not any(function.takes_all or name in function.names for function in self.functions):
                raise InputError(f"reward.kwargs.{name}: no reward function takes that argument. Remove or rename it.")
        self.tasks: set[str] = set()
        references = [function.reference for function in self.functions if not function.is_async]
        # `check` fills in the tasks before a process starts.
        self.runner = Runner(config, process.start, references, config.kwargs, self.tasks)

    def check(self, records: Sequence[Record]) -> None:
        """Fail before training if a function cannot be called on one of these rows."""
        for record in {(record.task, tuple(record.fields)): record for record in records}.values():
            if "task" in self.config.function:
                get_task(record.task).require()
                self.tasks.add(record.task)
            for function in self.functions:
                function.check(record)

    def score(self, answers: Sequence[Answer]) -> list[Outcome]:
        """For each answer the weighted sum under `overall`, with its components; or why it could not be scored."""
        columns = [
            list(
                chain.from_iterable(
                    self._run(function, answers[i : i + MAX_CALL]) for i in range(0, len(answers), MAX_CALL)
                )
            )
            for function in self.functions
        ]
        return [self._sum(outcomes) for outcomes in zip(*columns, strict=True)]

    def _sum(self, outcomes: Sequence[Outcome]) -> Outcome:
        total: Components = {"overall": 0.0}
        for function, weight, outcome in zip(self.functions, self.weights, outcomes, strict=True):
            if isinstance(outcome, Failure):
                return Failure(outcome.kind, f"reward {function.name} {outcome.detail}")
            prefix = f"{function.name}/" if len(self.functions) > 1 else ""
            total |= {prefix + name: value for name, value in outcome.items() if prefix or name != "overall"}
            total["overall"] += weight * outcome["overall"]
        return total

    def _run(self, function: RewardFunction, answers: Sequence[Answer]) -> list[Outcome]:
        calls = [answers] if function.batched else [[answer] for answer in answers]
        quick = function.reference == "task" and not any(get_task(a.record.task).may_hang for a in answers)
        if function.is_async:
            results = self.runner.gather(partial(self._awaited, function), calls)
        elif quick or self.config.processes == 0:
            results = [process.guarded(function, call) for call in calls]
        else:
            results = self._in_processes(function, calls)
        return list(chain.from_iterable(results))

    def _in_processes(self, function: RewardFunction, calls: Sequence[Sequence[Answer]]) -> list[list[Outcome]]:
        futures = [self.runner.schedule(process.call, function.reference, call) for call in calls]
        results: list[list[Outcome]] = []
        for call, future in zip(calls, futures, strict=True):
            try:
                results.append(future.result())
            except concurrent.futures.TimeoutError:
                results.append([self._timed_out()] * len(call))
            except ProcessExpired as error:
                results.append([Failure("error", f"ended its process with exit code {error.exitcode}")] * len(call))
        return results

    async def _awaited(self, function: RewardFunction, call: Sequence[Answer]) -> list[Outcome]:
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
