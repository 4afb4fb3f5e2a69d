"""Run tool calls under a time limit: sync tools in processes, async ones concurrently."""

import asyncio
import concurrent.futures
from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from pebble import ProcessExpired

from orarl.runtime.process import serve_parent
from orarl.tools.functions import Result, Tool, failure, load_tool, tools_by_name
from orarl.tools.settings import ToolsConfig
from orarl.types import Call, Prompt
from orarl.workers.runner import Runner


class Toolbox:
    """The environment that keeps no state. What goes wrong with a call is text for the model."""

    def __init__(self, settings: ToolsConfig) -> None:
        self.settings = settings
        self.late = failure(f"the tool took longer than {settings.timeout_s:g} s")
        limits = settings.processes, settings.concurrency, settings.timeout_s
        self.runner = Runner(*limits, _start, settings.functions)

    def start(self, call: Call | ValueError, prompt: Prompt) -> Future[Result]:
        result: Future[Result] = Future()
        tool = tools_by_name(prompt.tools).get(call.name) if isinstance(call, Call) else None
        if isinstance(call, Call) and tool and tool.media_argument:
            call = Call(call.name, call.arguments | {tool.media_argument: next(iter(prompt.media), None)})
        if isinstance(call, ValueError):
            result.set_result(failure(call))
        elif tool is None:
            result.set_result(Result(f"Unknown action {call.name}", failed=True))
        elif tool.is_async:
            return self.runner.in_the_loop(self._awaited, tool, call.arguments)
        elif self.settings.processes and tool.reference in self.settings.functions:  # a task's own tools are bounded
            running = self.runner.in_a_process(_call, tool.reference, call.arguments)
            running.add_done_callback(lambda ended: result.set_result(self._outcome(ended)))
        else:
            result.set_result(tool(call.arguments))
        return result

    def _outcome(self, ended: Future[Result]) -> Result:
        try:
            return ended.result()
        except concurrent.futures.TimeoutError:
            return self.late
        except ProcessExpired as error:
            return failure(f"the tool ended with exit code {error.exitcode}")
        except Exception as error:  # such as arguments that are nested too deeply to be sent
            return failure(type(error).__name__)

    async def _awaited(self, tool: Tool, arguments: dict[str, Any]) -> Result:
        try:
            return await asyncio.wait_for(tool.awaited(arguments), self.settings.timeout_s)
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
