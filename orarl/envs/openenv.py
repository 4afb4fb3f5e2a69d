"""A client for OpenEnv servers. The protocol is JSON on a WebSocket, with one environment per connection."""

import json
import logging
import re
import threading
import time
from contextlib import ExitStack, closing, suppress
from functools import cache
from typing import Any, NamedTuple

from orarl.envs.base import EnvFailure, EnvSpec, EpisodeEnd
from orarl.envs.episode_return import episode_return
from orarl.envs.settings import EnvConfig
from orarl.errors import InputError
from orarl.redaction import redact_message
from orarl.tools.functions import Result, error_result, result_of
from orarl.types import Call

logger = logging.getLogger(__name__)

STEP_TOOL = "step"  # the one tool that we offer for a server that has actions, and no MCP tools
MAX_QUEUE_S = 600  # how long an episode waits for a full server
QUEUE_POLL_S = 0.05
MAX_MESSAGE_BYTES = 2**27
_queue_lock = threading.Lock()  # While the server is full, only one of this rank's episodes keeps asking.


class Message(NamedTuple):
    """A message from the server."""

    type: str
    data: dict[str, Any]

    @property
    def is_error(self) -> bool:
        """Tell whether the server refused the request."""
        return self.type == "error"

    @property
    def says_full(self) -> bool:
        """Tell whether the server has no room for another connection."""
        return self.is_error and self.data.get("code") == "CAPACITY_REACHED"


def describe_server(settings: EnvConfig) -> EnvSpec:
    """Ask the server for its MCP tools, or else make one tool of its action's fields."""
    import httpx

    try:
        response = httpx.get(_endpoint(str(settings.url), "http", "/schema"), timeout=settings.timeout_s)
        action = response.raise_for_status().json()["action"]
        fields = {name: field for name, field in action.get("properties", {}).items() if name != "metadata"}
        has_mcp_tools = "tool_name" in fields or fields.keys() <= {"type"}
        if has_mcp_tools:
            return EnvSpec(_list_mcp_tools(settings), True)
    except (httpx.HTTPError, httpx.InvalidURL, EnvFailure, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{settings.name} does not answer as an OpenEnv server: {error}. Start it, or check the address."
        ) from error
    return EnvSpec((_step_tool_schema(action, fields),), True)


def _list_mcp_tools(settings: EnvConfig) -> tuple[dict[str, Any], ...]:
    with closing(OpenEnvClient(settings, ())) as client:
        message = client.connect("step", {"type": "list_tools"})
    schemas = []
    for tool in message.data["observation"]["tools"]:
        schemas.append({"name": tool["name"], "description": tool["description"], "parameters": tool["input_schema"]})
    return tuple(schemas)


def _step_tool_schema(action: dict[str, Any], fields: dict[str, Any]) -> dict[str, Any]:
    properties = {}
    for name, field in fields.items():
        properties[name] = {key: value for key, value in field.items() if key != "title"}
    parameters = {"type": "object", "properties": properties}
    for key in ("required", "$defs"):
        if key in action:
            parameters[key] = action[key]
    return {"name": STEP_TOOL, "description": action.get("description", "Take an action."), "parameters": parameters}


def _endpoint(url: str, scheme: str, path: str) -> str:
    """Return the address of a path on the server. With the scheme `ws`, `https://` becomes `wss://`."""
    base = url.rstrip("/").removesuffix("/ws")
    return re.sub(r"^(http|ws)", scheme, base) + path


class OpenEnvClient:
    """An `Environment` on an OpenEnv server. It holds a connection only during an episode."""

    def __init__(self, settings: EnvConfig, schemas: tuple[dict[str, Any], ...]) -> None:
        self.settings = settings
        self.has_mcp_tools = [schema["name"] for schema in schemas] != [STEP_TOOL]
        self.socket: Any = None
        self.connection = ExitStack()
        self.step_rewards: list[float] = []
        self.done = False
        self.closed = False

    def reset(self, row: dict[str, Any], seed: int) -> Result:
        result = self._read_result(self.connect("reset", row | {"seed": seed}))
        if result.failed:
            raise EnvFailure(redact_message(f"reset gave {result.text}"))
        self.step_rewards = []
        return result

    def step(self, call: Call) -> Result:
        action = call.arguments
        if self.has_mcp_tools:
            action = {"type": "call_tool", "tool_name": call.name, "arguments": call.arguments}
        message = self._request("step", action)
        if not message.is_error:
            self.step_rewards.append(float(message.data.get("reward") or 0))
        return self._read_result(message)

    def finish(self) -> EpisodeEnd:
        self.connection.close()
        reward = episode_return(self.step_rewards, self.done, self.settings)
        return EpisodeEnd(reward, finished=self.done)

    def close(self) -> None:
        self.closed = True
        self.connection.close()

    def connect(self, request_type: str, data: dict[str, Any]) -> Message:
        """Open a connection, and return the server's message on its first request.

        That message is also where a server says that it is full. In that case this waits for room.
        """
        message = self._connect_once(request_type, data)
        if not message.says_full:
            return message
        _warn_once_that_server_is_full(str(self.settings.name))
        with _queue_lock:
            deadline = time.monotonic() + max(MAX_QUEUE_S, self.settings.timeout_s)
            while True:
                message = self._connect_once(request_type, data)
                if not message.says_full:
                    return message
                if time.monotonic() > deadline or self.closed:
                    raise EnvFailure("the server stayed full")
                time.sleep(QUEUE_POLL_S)

    def _connect_once(self, request_type: str, data: dict[str, Any]) -> Message:
        from websockets.exceptions import WebSocketException
        from websockets.sync.client import connect

        self.connection.close()
        try:
            socket = connect(
                _endpoint(str(self.settings.url), "ws", "/ws"),
                open_timeout=self.settings.timeout_s,
                close_timeout=1,
                max_size=MAX_MESSAGE_BYTES,
                ping_interval=None,
            )
            self.socket = self.connection.enter_context(socket)
        except (OSError, WebSocketException) as error:
            raise EnvFailure(f"the server cannot be reached ({error})") from error
        return self._request(request_type, data)

    def _request(self, request_type: str, data: dict[str, Any]) -> Message:
        from websockets.exceptions import ConnectionClosed

        timeout_s = self.settings.timeout_s
        try:
            with suppress(ConnectionClosed):  # A full server has already sent its message and closed.
                self.socket.send(json.dumps({"type": request_type, "data": data}, default=str))
            received = json.loads(self.socket.recv(timeout_s))
            return Message(received["type"], dict(received["data"]))
        except TimeoutError as error:
            raise EnvFailure(f"a {request_type} took longer than env.timeout_s={timeout_s:g}") from error
        except (ConnectionClosed, OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise EnvFailure(f"the server gave no answer to a {request_type} ({error})") from error

    def _read_result(self, message: Message) -> Result:
        """Return what the model is told of a message, and note whether the server is done."""
        if message.is_error:
            return error_result(_error_text(message.data))
        result = self._read_observation(message.data["observation"])
        self.done = bool(message.data.get("done"))
        return result._replace(done=self.done)

    def _read_observation(self, observation: dict[str, Any]) -> Result:
        fields = {name: value for name, value in observation.items() if name != "metadata" and value is not None}
        if self.has_mcp_tools:
            if "error" in fields:
                return error_result(fields["error"].get("message"))
            output = fields.get("result")
            if isinstance(output, dict) and "content" in output:
                return result_of(output["content"])._replace(failed=bool(output.get("is_error")))
        fields.pop("tool_name", None)
        if len(fields) > 1:
            return result_of(fields)
        return result_of(next(iter(fields.values()), ""))  # A single field is shown without its name.


def _error_text(data: dict[str, Any]) -> str:
    """Return an error's message, followed by each of its validation errors."""
    text = str(data.get("message"))
    for problem in data.get("errors", ()):
        argument = ".".join(map(str, problem.get("loc", ())))
        text += f" {argument}: {problem.get('msg')}"
    return text


@cache
def _warn_once_that_server_is_full(name: str) -> None:
    logger.warning("%s is full, so episodes wait for each other. Raise the server's max_concurrent_envs.", name)
