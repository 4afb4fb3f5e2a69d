"""Real OpenEnv servers: python openenv_server.py actions|tools PORT CAPACITY."""

import random
import sys

import uvicorn
from fastmcp import FastMCP
from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app
from openenv.core.env_server.mcp_environment import MCPEnvironment
from openenv.core.env_server.mcp_types import CallToolAction, CallToolObservation


class Add(Action):
    """Count on."""

    times: int


class Seen(Observation):
    text: str


class Counter(Environment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def reset(self, seed=None, **_):
        self.left = random.Random(seed).randint(3, 6)
        return Seen(text=f"Count to {self.left}.")

    def step(self, action, **_):
        self.left -= action.times
        return Seen(text=f"{self.left} left", reward=0.25 + (self.left == 0), done=self.left <= 0)


class Tools(MCPEnvironment):
    SUPPORTS_CONCURRENT_SESSIONS = True
    state = State()

    def __init__(self):
        server = FastMCP("counter")

        @server.tool
        def echo(times: int) -> str:
            """Count on."""
            self.count += times
            return f"at {self.count}"

        super().__init__(server)

    def reset(self, **_):
        self.count = 0
        return Observation(metadata={"status": "ready"})

    def _step_impl(self, action, **_):
        raise NotImplementedError


kind, port, capacity = sys.argv[1:]
if kind == "actions":
    app = create_fastapi_app(Counter, Add, Seen, max_concurrent_envs=int(capacity))
else:
    app = create_fastapi_app(Tools, CallToolAction, CallToolObservation, max_concurrent_envs=int(capacity))
uvicorn.run(app, host="127.0.0.1", port=int(port), log_level="critical")
