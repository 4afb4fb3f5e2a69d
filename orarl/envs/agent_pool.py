"""Run a rank's agents, each in a process with a key of its own, and report what each does next."""

import queue
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

from orarl.envs.agent_function import AgentInstance
from orarl.envs.base import EnvFailure
from orarl.envs.chat_server import ApiError, ChatCall, ChatServer
from orarl.envs.processes import ForkServer, ProcessEnvironment
from orarl.envs.settings import EnvConfig

START_TIMEOUT_S = 600  # for the agent's imports, which do not count against `env.timeout_s`


class Returned(NamedTuple):
    """The agent's function has ended."""

    value: float | str | None


class AgentPool:
    """Starts the endpoint and the fork server, and reuses the processes of agents that did not fail."""

    def __init__(self, settings: EnvConfig) -> None:
        assert settings.agent
        self.timeout_s = settings.timeout_s
        self.threads = ThreadPoolExecutor(2 * settings.concurrency)  # One runs an agent, and one waits for its events.
        self.fork_server = ForkServer(settings.agent, AgentInstance)
        self.server = ChatServer()
        self.idle: list[ProcessEnvironment] = []
        self.sessions: set[AgentSession] = set()

    def acquire(self) -> ProcessEnvironment:
        """Take an idle process, or fork one."""
        try:
            return self.idle.pop()  # Several threads get here, so a test for emptiness would be a race.
        except IndexError:
            return ProcessEnvironment(self.fork_server, timeout_s=None)

    def close(self) -> None:
        """End every agent, including those in the middle of an episode."""
        for session in list(self.sessions):
            session.close()
        for process in self.idle:
            process.close()
        self.fork_server.close()
        self.server.close()
        self.threads.shutdown(wait=False, cancel_futures=True)


class AgentSession:
    """One episode of an agent. Calls that it makes at the same time are reported one after another."""

    def __init__(self, pool: AgentPool, record: dict[str, Any], seed: int) -> None:
        self.pool = pool
        self.events: queue.SimpleQueue[ChatCall | Returned | EnvFailure] = queue.SimpleQueue()
        self.key = pool.server.issue_key(self.events.put)
        self.process: ProcessEnvironment | None = None  # while the agent runs in it
        self.has_started: Future[None] = Future()
        pool.sessions.add(self)
        pool.threads.submit(self._run, record, seed)

    def next_event(self) -> Future[ChatCall | Returned]:
        """Wait for the agent's next call, or for its end. The future raises `EnvFailure` if it fails or hangs."""
        return self.pool.threads.submit(self._wait)

    def close(self) -> None:
        """Revoke the key, and kill the agent if it still runs."""
        self.pool.server.revoke_key(self.key)
        self.pool.sessions.discard(self)
        process, self.process = self.process, None
        if process is not None:
            process.close()
        while not self.events.empty():
            event = self.events.get()
            if isinstance(event, ChatCall):
                event.answer.set_exception(ApiError("The episode has ended.", code="invalid_api_key", status=401))
        self.events.put(EnvFailure("the job has ended"))  # for a thread that still waits

    def _run(self, record: dict[str, Any], seed: int) -> None:
        try:
            try:
                process = self.process = self.pool.acquire()
            finally:
                self.has_started.set_result(None)
            value = process.call("run", record, self.pool.server.base_url, self.key, seed, label="the agent")
        except Exception as error:  # It may also be a record that cannot be pickled.
            self.events.put(EnvFailure(str(error)))
            return
        if self.process is process:
            self.process = None
            self.pool.idle.append(process)
        self.events.put(Returned(value))

    def _wait(self) -> ChatCall | Returned:
        self.has_started.result(START_TIMEOUT_S)
        try:
            event = self.events.get(timeout=self.pool.timeout_s)
        except queue.Empty:
            raise EnvFailure(f"the agent made no call for env.timeout_s={self.pool.timeout_s:g}") from None
        if isinstance(event, EnvFailure):
            raise event
        return event
