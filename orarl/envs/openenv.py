"""An OpenEnv server, spoken to in its own protocol: JSON on a WebSocket, with one environment per connection."""

import json
import logging
import re
import threading
import time
from contextlib import ExitStack, closing, suppress
from functools import cache
from typing import Any

from orarl.envs.base import Broken, Described, Final
from orarl.envs.settings import EnvConfig
from orarl.errors import InputError
from orarl.runtime.redaction import redact_message
from orarl.tools.functions import Result, failure, result_of
from orarl.types import Call

logger = logging.getLogger(__name__)
STEP = "step"  # the one tool of a server that has actions, and no tools of its own
QUEUE_S = 600  # how long a full server may give this rank no connection
_queue = threading.Lock()  # while the server is full, one episode at a time asks for a place


def _address(url: str, scheme: str, path: str) -> str:
    return re.sub(r"^(http|ws)", scheme, url.rstrip("/").removesuffix("/ws")) + path


def describe(settings: EnvConfig) -> Described:
    import httpx

    try:
        answer = httpx.get(_address(str(settings.url), "http", "/schema"), timeout=settings.timeout_s)
        action = answer.raise_for_status().json()["action"]
        fields = {name: own for name, own in action.get("properties", {}).items() if name != "metadata"}
        if "tool_name" in fields or fields.keys() <= {"type"}:
            with closing(Remote(settings, ())) as remote:
                listed = remote.connect("step", {"type": "list_tools"})["data"]["observation"]["tools"]
            return Described(
                tuple(
                    {"name": t["name"], "description": t["description"], "parameters": t["input_schema"]}
                    for t in listed
                ),
                True,
            )
    except (httpx.HTTPError, httpx.InvalidURL, Broken, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{settings.name} does not answer as an OpenEnv server: {error}. Start it, or check the address."
        ) from error
    fields = {name: {key: value for key, value in own.items() if key != "title"} for name, own in fields.items()}
    parameters = {"type": "object", "properties": fields} | {
        key: action[key] for key in ("required", "$defs") if key in action
    }
    return Described(
        ({"name": STEP, "description": action.get("description", "Take an action."), "parameters": parameters},), True
    )


class Remote:
    """It holds a connection only during an episode. The reward is the sum of the steps' rewards."""

    def __init__(self, settings: EnvConfig, schemas: tuple[dict[str, Any], ...]) -> None:
        self.settings, self.has_tools = settings, [schema["name"] for schema in schemas] != [STEP]
        self.socket: Any = None
        self.connection = ExitStack()
        self.reward, self.done, self.abandoned = 0.0, False, False

    def reset(self, row: dict[str, Any], seed: int) -> Result:
        if (result := self._result(self.connect("reset", row | {"seed": seed}))).failed:
            raise Broken(redact_message(f"reset gave {result.text}"))
        self.reward = 0.0
        return result

    def step(self, call: Call) -> Result:
        wrapped = {"type": "call_tool", "tool_name": call.name, "arguments": call.arguments}
        return self._result(self._ask("step", wrapped if self.has_tools else call.arguments))

    def finish(self) -> Final:
        self._hang_up()
        return Final(self.reward, finished=self.done)

    def connect(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        """The answer to a connection's first message, which is also where a server says that it is full."""
        if not _is_full(answer := self._first(kind, data)):
            return answer
        _say_full(str(self.settings.name))
        with _queue:
            deadline = time.monotonic() + max(QUEUE_S, self.settings.timeout_s)
            while _is_full(answer := self._first(kind, data)):
                if time.monotonic() > deadline or self.abandoned:
                    raise Broken("the server stayed full")
                time.sleep(0.05)
        return answer

    def _first(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        from websockets.exceptions import WebSocketException
        from websockets.sync.client import connect

        self._hang_up()
        try:
            address = _address(str(self.settings.url), "ws", "/ws")
            self.socket = self.connection.enter_context(
                connect(
                    address, open_timeout=self.settings.timeout_s, close_timeout=1, max_size=2**27, ping_interval=None
                )
            )
        except (OSError, WebSocketException) as error:
            raise Broken(f"the server cannot be reached ({error})") from error
        return self._ask(kind, data)

    def _ask(self, kind: str, data: dict[str, Any]) -> dict[str, Any]:
        from websockets.exceptions import ConnectionClosed

        try:
            with suppress(ConnectionClosed):  # a full server has answered and closed by now
                self.socket.send(json.dumps({"type": kind, "data": data}, default=str))
            answer = json.loads(self.socket.recv(self.settings.timeout_s))
            return {"type": answer["type"], "data": dict(answer["data"])}
        except TimeoutError as error:
            raise Broken(f"a {kind} took longer than env.timeout_s={self.settings.timeout_s:g}") from error
        except (ConnectionClosed, OSError, ValueError, KeyError, TypeError, RecursionError) as error:
            raise Broken(f"the server gave no answer to a {kind} ({error})") from error

    def _result(self, answer: dict[str, Any]) -> Result:
        data = answer["data"]
        if answer["type"] == "error":
            details = (f" {'.'.join(map(str, own.get('loc', ())))}: {own.get('msg')}" for own in data.get("errors", ()))
            return failure(f"{data.get('message')}{''.join(details)}")
        self.reward += float(data.get("reward") or 0)
        seen = {key: value for key, value in data["observation"].items() if key != "metadata" and value is not None}
        if self.has_tools and "error" in seen:
            result = failure(seen["error"].get("message"))
        elif self.has_tools and isinstance(own := seen.get("result"), dict) and "content" in own:
            result = result_of(own["content"])._replace(failed=bool(own.get("is_error")))
        else:
            seen.pop("tool_name", None)
            result = result_of(seen if len(seen) > 1 else next(iter(seen.values()), ""))
        self.done = bool(data.get("done"))
        return result._replace(done=self.done)

    def close(self) -> None:
        self.abandoned = True
        self._hang_up()

    def _hang_up(self) -> None:
        self.connection.close()


def _is_full(answer: dict[str, Any]) -> bool:
    return answer["type"] == "error" and answer["data"].get("code") == "CAPACITY_REACHED"


@cache
def _say_full(name: str) -> None:
    logger.warning("%s is full, so episodes wait for each other. Raise the server's max_concurrent_envs.", name)
