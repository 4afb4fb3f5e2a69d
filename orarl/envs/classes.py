"""An environment that is a Python class, as in TRL: `reset(**row)`, public methods as tools, and `get_reward()`."""

import asyncio
import inspect
import io
import pickle
import random
from contextlib import suppress
from typing import Any, NamedTuple

import cloudpickle
import numpy as np

from orarl import plugins
from orarl.envs.base import EnvSpec, EpisodeEnd
from orarl.errors import InputError
from orarl.tools.functions import Result, exception_result, result_of
from orarl.types import Call

MAX_ATTRIBUTE_BYTES = 2**20


def load_factory(import_path: str) -> Any:
    """Import the class or function that `env.factory` names."""
    return plugins.load(import_path, "env.factory")


def describe_class(import_path: str) -> EnvSpec:
    """Return the schemas that TRL would show for a class's tools. A factory that is not a class is called once."""
    from transformers.utils import get_json_schema

    setting = f"env.factory={import_path}"
    factory = load_factory(import_path)
    try:
        env_class = factory if inspect.isclass(factory) else type(factory())
    except Exception as error:
        raise InputError(f"{setting} raised {error!r}. It is called without arguments.") from error
    methods = dict(inspect.getmembers(env_class, inspect.isfunction))
    if "reset" not in methods:
        raise InputError(f"{setting} has no method reset. Add reset(self, **row), which starts an episode.")

    schemas = []
    for name, method in methods.items():
        if name.startswith("_") or name in ("reset", "get_reward"):
            continue
        try:
            schemas.append(get_json_schema(method)["function"])
        except Exception as error:  # transformers raises several types, which have no common base.
            raise InputError(
                f"{setting}: its method {name} is a tool, and {error}. Give it type hints and a docstring "
                "with an Args section, or start its name with an underscore."
            ) from error
    if not schemas:
        raise InputError(f"{setting} has no tool. Add a public method that the model may call.")
    return EnvSpec(tuple(schemas), "get_reward" in methods)


class ClassInstance:
    """Drives one instance of the user's class, inside the process that holds it. Its methods may be sync or async."""

    load = staticmethod(load_factory)

    def __init__(self, import_path: str) -> None:
        self.import_path = import_path
        self.loop = asyncio.new_event_loop()
        asyncio.set_event_loop(self.loop)
        self.env = load_factory(import_path)()

    def reset(self, row: dict[str, Any], seed: int) -> Result:
        """Call `reset` with those of the record's fields that it takes, and return the first observation."""
        # With the global generators seeded, a group's episodes start alike even if `reset` takes no seed.
        random.seed(seed)
        np.random.seed(seed % 2**32)

        parameters = inspect.signature(self.env.reset).parameters
        arguments = dict(row)
        if "seed" in parameters or "seed" in row:
            arguments["seed"] = seed
        takes_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        if not takes_kwargs:
            arguments = {name: value for name, value in arguments.items() if name in parameters}
        observation = self._resolve(self.env.reset(**arguments))
        return result_of("" if observation is None else observation, str)

    def step(self, call: Call) -> Result:
        """Call a tool method. An exception becomes a failed result, and a true attribute `done` ends the episode."""
        try:
            method = getattr(self.env, call.name)
            result = result_of(self._resolve(method(**call.arguments)), str)
        except Exception as error:
            result = exception_result(error)
        done = getattr(self.env, "done", False)
        is_flag = isinstance(done, bool | np.bool_)  # It could also be a tool that is named `done`.
        return result._replace(done=is_flag and bool(done))

    def finish(self) -> EpisodeEnd:
        """Return the reward, if the class gives one, and a snapshot of the instance."""
        reward = None
        if hasattr(self.env, "get_reward"):
            reward = self._resolve(self.env.get_reward())
        if reward is not None:
            reward = float(reward)
        return EpisodeEnd(reward, Snapshot.take(self.import_path, self.env))

    def _resolve(self, value: Any) -> Any:
        if inspect.isawaitable(value):
            return self.loop.run_until_complete(value)
        return value


class _LimitedBuffer(io.BytesIO):
    """Raises once it would hold too much, so that a huge attribute is never pickled whole."""

    def write(self, data: Any) -> int:
        if self.tell() + len(data) > MAX_ATTRIBUTE_BYTES:
            raise ValueError("The attribute is too large.")
        return super().write(data)


class Snapshot(NamedTuple):
    """A pickled environment instance, without the attributes that are large or cannot leave their process."""

    import_path: str
    pickled_class: bytes
    attributes: dict[str, bytes]

    @classmethod
    def take(cls, import_path: str, env: Any) -> "Snapshot":
        """Pickle each attribute of `env` apart, so that one that fails, such as a connection, costs only itself."""
        attributes = {}
        for name, value in getattr(env, "__dict__", {}).items():
            buffer = _LimitedBuffer()
            with suppress(Exception):
                cloudpickle.dump(value, buffer)
                attributes[name] = buffer.getvalue()
        return cls(import_path, cloudpickle.dumps(type(env)), attributes)

    def restore(self) -> Any:
        """Return a copy of the instance, without calling its `__init__`."""
        load_factory(self.import_path)  # This imports the module in which pickle looks for the class.
        env = object.__new__(pickle.loads(self.pickled_class))
        for name, pickled in self.attributes.items():
            with suppress(Exception):
                vars(env)[name] = pickle.loads(pickled)
        return env
