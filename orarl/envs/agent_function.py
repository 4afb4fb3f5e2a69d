"""The user's function that `env.agent` names: `async def agent(record, base_url, api_key)`."""

import asyncio
import importlib
import inspect
import os
import random
import sys
from numbers import Real
from typing import Any

import numpy as np

from orarl import plugins
from orarl.envs.base import EnvSpec
from orarl.errors import InputError, brief
from orarl.runtime.python_values import to_python

LOOPBACK = "127.0.0.1"


def load_agent(import_path: str) -> Any:
    """Import the agent's function."""
    function = plugins.load(import_path, "env.agent")
    if "openai" in sys.modules:
        # The client imports this at its first call. Each episode's process would otherwise do so for itself.
        importlib.import_module("openai.resources.chat")
    return function


def describe_agent(import_path: str) -> EnvSpec:
    """Check that the function can be called as an agent."""
    signature = inspect.signature(load_agent(import_path))
    try:
        signature.bind({}, "base_url", "api_key")
    except TypeError as error:
        raise InputError(
            f"env.agent={import_path} takes {signature}. Make that (record, base_url, api_key)."
        ) from error
    return EnvSpec(schemas=(), rewards=True, writes_prompts=True)


class AgentInstance:
    """Runs one episode after another in a process of its own, and keeps one event loop for the agent's clients."""

    load = staticmethod(load_agent)

    def __init__(self, import_path: str) -> None:
        self.function = load_agent(import_path)
        self.loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self.loop)
        exceptions = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")  # A proxy must not get the model's calls.
        os.environ["no_proxy"] = os.environ["NO_PROXY"] = f"{exceptions},{LOOPBACK}" if exceptions else LOOPBACK

    def run(self, record: dict[str, Any], base_url: str, api_key: str, seed: int) -> float | str | None:
        """Play an episode, and return its reward, its final answer or None."""
        random.seed(seed)  # A group's episodes then make the same random choices.
        np.random.seed(seed % 2**32)
        result = self.function(record, base_url, api_key)
        if inspect.isawaitable(result):
            result = self.loop.run_until_complete(result)
        result = to_python(result)
        if isinstance(result, Real):
            return float(result)
        if result is None or isinstance(result, str):
            return result
        raise TypeError(f"it returned {brief(result)}. Return the reward, the final answer as text, or nothing")
