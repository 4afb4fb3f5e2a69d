"""An OpenAI-compatible chat-completions endpoint on loopback. It hands each call to the episode whose key it has."""

import asyncio
import json
import secrets
import socket
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from typing import Any, NamedTuple

from aiohttp import web

from orarl.envs.agent_function import LOOPBACK

MODEL_NAME = "policy"  # A call may name any model.
MAX_BODY_BYTES = 64 * 2**20
BACKLOG = 1024


class ApiError(Exception):
    """A call that cannot be answered. The agent gets it as an HTTP error, in OpenAI's form."""

    def __init__(self, message: str, param: str | None = None, code: str | None = None, status: int = 400) -> None:
        super().__init__(message)
        self.status = status
        self.body = {"error": {"message": message, "type": "invalid_request_error", "param": param, "code": code}}


class ChatCall(NamedTuple):
    """A request's body, and the future that takes its chat completion or an `ApiError`."""

    body: dict[str, Any]
    answer: Future[dict[str, Any]]


class ChatServer:
    """Serves from a thread of its own, so that calls arrive while the engine decodes."""

    def __init__(self) -> None:
        self.receivers: dict[str, Callable[[ChatCall], None]] = {}  # by key
        listener = socket.create_server((LOOPBACK, 0), backlog=BACKLOG)
        self.base_url = f"http://{LOOPBACK}:{listener.getsockname()[1]}/v1"
        self.loop = asyncio.new_event_loop()
        self.thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self.thread.start()
        asyncio.run_coroutine_threadsafe(self._start(listener), self.loop).result()

    def issue_key(self, receiver: Callable[[ChatCall], None]) -> str:
        """Return a new key. The calls that have it go to `receiver`, in the server's thread."""
        key = secrets.token_urlsafe(32)
        self.receivers[key] = receiver
        return key

    def revoke_key(self, key: str) -> None:
        """Refuse all later calls with this key."""
        self.receivers.pop(key, None)

    def close(self) -> None:
        """Stop listening."""
        asyncio.run_coroutine_threadsafe(self.runner.cleanup(), self.loop).result()
        self.loop.call_soon_threadsafe(self.loop.stop)
        self.thread.join()
        self.loop.close()

    async def _start(self, listener: socket.socket) -> None:
        app = web.Application(client_max_size=MAX_BODY_BYTES)
        app.router.add_route("*", "/{path:.*}", self._handle)
        self.runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.1)
        await self.runner.setup()
        await web.SockSite(self.runner, listener, backlog=BACKLOG).start()

    async def _handle(self, request: web.Request) -> web.Response:
        try:
            self._receiver_of(request)
            if (request.method, request.path) == ("GET", "/v1/models"):
                return web.json_response({"object": "list", "data": [{"id": MODEL_NAME, "object": "model"}]})
            if (request.method, request.path) == ("POST", "/v1/chat/completions"):
                return await self._complete(request)
            raise ApiError(f"{request.path} is not served here. Use the Chat Completions API.", status=404)
        except ApiError as error:
            return web.json_response(error.body, status=error.status)

    def _receiver_of(self, request: web.Request) -> Callable[[ChatCall], None]:
        receiver = self.receivers.get(request.headers.get("Authorization", "").removeprefix("Bearer "))
        if receiver is None:
            message = "This key is wrong, or its episode has ended. Use the api_key that this episode was given."
            raise ApiError(message, code="invalid_api_key", status=401)
        return receiver

    async def _complete(self, request: web.Request) -> web.Response:
        try:
            body = await request.json()
        except (ValueError, RecursionError):
            body = None
        if not isinstance(body, dict):
            raise ApiError("The request's body is not a JSON object.")
        call = ChatCall(body, Future())
        call.answer.set_running_or_notify_cancel()  # It can then be answered although the client has left.
        self._receiver_of(request)(call)
        completion = await asyncio.wrap_future(call.answer)
        if not body.get("stream"):
            return web.json_response(completion)
        options = body.get("stream_options")
        chunks = _as_chunks(completion, with_usage=isinstance(options, dict) and bool(options.get("include_usage")))
        events = [*map(json.dumps, chunks), "[DONE]"]
        return web.Response(text="".join(f"data: {event}\n\n" for event in events), content_type="text/event-stream")


def _as_chunks(completion: dict[str, Any], with_usage: bool) -> Iterator[dict[str, Any]]:
    """Yield a finished completion as the chunks of a stream."""
    head = {key: completion[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
    (choice,) = completion["choices"]
    delta = dict(choice["message"])
    if "tool_calls" in delta:
        delta["tool_calls"] = [call | {"index": index} for index, call in enumerate(delta["tool_calls"])]
    yield head | {"choices": [{"index": 0, "delta": delta, "finish_reason": None}]}
    yield head | {"choices": [{"index": 0, "delta": {}, "finish_reason": choice["finish_reason"]}]}
    if with_usage:
        yield head | {"choices": [], "usage": completion["usage"]}
