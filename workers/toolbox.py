"""Run a batch of tool calls under a time limit: sync tools in processes, async ones concurrently."""

import asyncio
import concurrent.futures
import multiprocessing
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pebble import ProcessExpired, ProcessPool

from orarl.config.schema import ToolsConfig
from orarl.process import serve_parent
from orarl.tools.calls import Call
from orarl.tools.functions import Result, Tool, failure, load_tool, tools_by_name


class Toolbox:
    def __init__(self, config: ToolsConfig) -> None:
        self.config = config
        self.late = failure(f"the tool took longer than {config.timeout_s:g} s")
        self._processes: ProcessPool | None = None
        self._loop: asyncio.AbstractEventLoop | None = None

    def run(self, calls: Sequence[tuple[Call | ValueError, Sequence[str]]]) -> list[Result]:
        """Each call comes with the tools that its prompt offers."""
        results: dict[int, Result] = {}
        futures, awaited = {}, {}
        for number, (call, offered) in enumerate(calls):
            if isinstance(call, ValueError):
                results[number] = failure(call)
            elif (tool := tools_by_name(offered).get(call.name)) is None:
                results[number] = Result(f"Unknown action {call.name}", failed=True)
            elif tool.is_async:
                awaited[number] = tool, call.arguments
            elif self.config.processes and tool.reference in self.config.functions:  # a task's own tools are bounded
                job = tool.reference, call.arguments
                futures[number] = self._pool().schedule(_call, job, timeout=self.config.timeout_s)
            else:
                results[number] = tool(call.arguments)
        if awaited:
            self._loop = self._loop or asyncio.new_event_loop()
            results.update(zip(awaited, self._loop.run_until_complete(self._gather([*awaited.values()])), strict=True))
        for number, future in futures.items():
            try:
                results[number] = future.result()
            except concurrent.futures.TimeoutError:
                results[number] = self.late
            except ProcessExpired as error:
                results[number] = failure(f"the tool ended with exit code {error.exitcode}")
            except Exception as error:  # such as arguments that are nested too deeply to be sent
                results[number] = failure(type(error).__name__)
        return [results[number] for number in range(len(calls))]

    def _pool(self) -> ProcessPool:
        if self._processes is None:
            start = {"initializer": _start, "initargs": (os.getpid(), self.config.functions)}
            self._processes = ProcessPool(self.config.processes, context=multiprocessing.get_context("spawn"), **start)
        return self._processes

    async def _gather(self, jobs: Sequence[tuple[Tool, dict[str, Any]]]) -> list[Result]:
        slots = asyncio.Semaphore(self.config.concurrency)

        async def one(tool: Tool, arguments: dict[str, Any]) -> Result:
            async with slots:
                try:
                    return await asyncio.wait_for(tool.awaited(arguments), self.config.timeout_s)
                except asyncio.TimeoutError:
                    return self.late

        return await asyncio.gather(*(one(*job) for job in jobs))

    def close(self) -> None:
        if self._processes is not None:
            self._processes.stop()
            self._processes.join()
        if self._loop is not None:
            self._loop.close()
        self._processes = self._loop = None


def _start(parent: int, references: Sequence[str]) -> None:
    """Imports happen here, so that they do not count against a call's time limit."""
    serve_parent(parent)
    with suppress(Exception):  # then each call fails instead, and says so
        for reference in references:
            load_tool(reference)


def _call(reference: str, arguments: dict[str, Any]) -> Result:
    return load_tool(reference)(arguments)
