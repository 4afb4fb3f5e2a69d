"""Run the model's tool calls under a time limit."""

from collections.abc import Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from typing import Any

from orarl.runtime.executor import CallTimeout, Executor, ProcessDied
from orarl.tools.functions import Result, error_result, load_tool, tools_by_name
from orarl.tools.settings import ToolsConfig
from orarl.types import Call, Prompt


class Toolbox:
    """Runs calls of stateless tools. Whatever goes wrong with a call becomes text for the model to read."""

    def __init__(self, settings: ToolsConfig) -> None:
        self.settings = settings
        self.executor = Executor(
            processes=settings.processes,
            concurrency=settings.concurrency,
            timeout_s=settings.timeout_s,
            initializer=partial(_import_tools, settings.functions),
        )

    def submit(self, call: Call | ValueError, prompt: Prompt) -> Future[Result]:
        """Start a call of a tool that `prompt` offers. A `ValueError` stands for a call that could not be parsed."""
        if isinstance(call, ValueError):
            return _completed(error_result(call))
        tool = tools_by_name(prompt.tools).get(call.name)
        if tool is None:
            return _completed(Result(f"Unknown action {call.name}", failed=True))

        arguments = call.arguments
        if tool.media_argument:
            first_media = prompt.media[0] if prompt.media else None
            arguments = arguments | {tool.media_argument: first_media}

        # The tools that a task brings cannot hang, so only the user's go to a process.
        is_from_user = tool.import_path in self.settings.functions
        if tool.is_async:
            running = self.executor.submit_async(tool.call_async, arguments)
        elif is_from_user and self.settings.processes:
            running = self.executor.submit(_call_tool, tool.import_path, arguments)
        else:
            return _completed(tool(arguments))
        future: Future[Result] = Future()
        running.add_done_callback(lambda ended: future.set_result(self._result_or_error(ended)))
        return future

    def close(self) -> None:
        """End the tools' processes and event loop."""
        self.executor.close()

    def _result_or_error(self, ended: Future[Result]) -> Result:
        try:
            return ended.result()
        except CallTimeout:
            return error_result(f"the tool took longer than {self.settings.timeout_s:g} s")
        except ProcessDied as error:
            return error_result(f"the tool ended with exit code {error.exit_code}")
        except Exception as error:  # For example, the arguments are nested too deeply to be pickled.
            return error_result(type(error).__name__)


def _completed(result: Result) -> Future[Result]:
    future: Future[Result] = Future()
    future.set_result(result)
    return future


def _import_tools(import_paths: Sequence[str]) -> None:
    """Import the tools when a process starts, so that it does not count against the first call's time limit."""
    with suppress(Exception):  # Each call then fails instead, and reports why.
        for import_path in import_paths:
            load_tool(import_path)


def _call_tool(import_path: str, arguments: dict[str, Any]) -> Result:
    return load_tool(import_path)(arguments)
