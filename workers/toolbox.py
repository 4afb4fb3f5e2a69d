"""Run a batch of tool calls under a time limit: sync tools in processes, async ones concurrently."""

import asyncio
import concurrent.futures
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from pebble import ProcessExpired

from orarl.config.schema import ToolsConfig
from orarl.process import serve_parent
from orarl.tools.calls import Call
from orarl.tools.functions import Result, Tool, failure, load_tool, tools_by_name
from orarl.workers.runner import Runner


class Toolbox:
    def __init__(self, config: ToolsConfig) -> None:
        self.config = config
        self.late = failure(f"the tool took longer than {config.timeout_s:g} s")
        self.runner = Runner(config, _start, config.functions)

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
                futures[number] = self.runner.schedule(_call, tool.reference, call.arguments)
            else:
                results[number] = tool(call.arguments)
        if awaited:
            results.update(zip(awaited, self.runner.gather(self._awaited, awaited.values()), strict=True))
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

    async def _awaited(self, job: tuple[Tool, dict[str, Any]]) -> Result:
        tool, arguments = job
        try:
            return await asyncio.wait_for(tool.awaited(arguments), self.config.timeout_s)
        except asyncio.TimeoutError:
            return self.late

    def close(self) -> None:
        self.runner.close()


def _start(parent: int, references: Sequence[str]) -> None:
    """Imports happen here, so that they do not count against a call's time limit."""
    serve_parent(parent)
    with suppress(Exception):  # then each call fails instead, and says so
        for reference in references:
            load_tool(reference)


def _call(reference: str, arguments: dict[str, Any]) -> Result:
    return load_tool(reference)(arguments)
