"""An environment that is a Python class, as TRL has it: `reset(**row)`, public methods as tools, and `get_reward()`."""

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
from orarl.envs.base import Described, Final
from orarl.errors import InputError
from orarl.tools.functions import Result, raised, result_of
from orarl.types import Call

KEY = "env.factory"
ATTRIBUTE_BYTES = 2**20


def describe(reference: str) -> Described:
    """The schemas are those that TRL would show. A factory that is no class is called once."""
    from transformers.utils import get_json_schema

    factory = plugins.load(reference, KEY)
    try:
        kind = factory if inspect.isclass(factory) else type(factory())
    except Exception as error:
        raise InputError(f"{KEY}={reference} raised {error!r}. It is called without arguments.") from error
    methods = dict(inspect.getmembers(kind, inspect.isfunction))
    if "reset" not in methods:
        raise InputError(f"{KEY}={reference} has no method reset. Add reset(self, **row), which starts an episode.")
    schemas = []
    for name, method in methods.items():
        if not name.startswith("_") and name not in ("reset", "get_reward"):
            try:
                schemas.append(get_json_schema(method)["function"])
            except Exception as error:  # transformers has several kinds of its own
                raise InputError(
                    f"{KEY}={reference}: its method {name} is a tool, and {error}. Give it type hints and a docstring "
                    "with an Args section, or start its name with an underscore."
                ) from error
    if not schemas:
        raise InputError(f"{KEY}={reference} has no tool. Add a public method that the model may call.")
    return Described(tuple(schemas), "get_reward" in methods)


class Instance:
    """The user's object, in a process of its own."""

    def __init__(self, reference: str) -> None:
        self.reference, self.loop = reference, asyncio.new_event_loop()
        asyncio.set_event_loop(self.loop)
        self.source_settings = plugins.load(reference, KEY)()

    def _awaited(self, value: Any) -> Any:
        return self.loop.run_until_complete(value) if inspect.isawaitable(value) else value

    def reset(self, row: dict[str, Any], seed: int) -> Result:
        """The global generators are seeded too, so that a group starts alike even if `reset` takes no seed."""
        random.seed(seed)
        np.random.seed(seed % 2**32)
        parameters = inspect.signature(self.source_settings.reset).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        given = row | ({"seed": seed} if "seed" in parameters or "seed" in row else {})
        value = self._awaited(
            self.source_settings.reset(**{key: item for key, item in given.items() if takes_all or key in parameters})
        )
        return result_of("" if value is None else value, str)

    def step(self, call: Call) -> Result:
        try:
            result = result_of(self._awaited(getattr(self.source_settings, call.name)(**call.arguments)), str)
        except Exception as error:
            result = raised(error)
        return result._replace(
            done=isinstance(done := getattr(self.source_settings, "done", False), bool | np.bool_) and bool(done)
        )

    def finish(self) -> Final:
        reward = (
            self._awaited(self.source_settings.get_reward()) if hasattr(self.source_settings, "get_reward") else None
        )
        return Final(None if reward is None else float(reward), Snapshot.of(self.reference, self.source_settings))


class _Small(io.BytesIO):
    def write(self, data: Any) -> int:
        if self.tell() + len(data) > ATTRIBUTE_BYTES:
            raise ValueError("too large")
        return super().write(data)


class Snapshot(NamedTuple):
    """An environment's object without the attributes that cannot leave its process, or are large."""

    reference: str
    kind: bytes
    attributes: dict[str, bytes]

    @classmethod
    def of(cls, reference: str, own: Any) -> "Snapshot":
        attributes = {}
        for name, value in getattr(own, "__dict__", {}).items():
            with suppress(Exception):  # such as a connection
                cloudpickle.dump(value, file := _Small())
                attributes[name] = file.getvalue()
        return cls(reference, cloudpickle.dumps(type(own)), attributes)

    def restored(self) -> Any:
        plugins.load(self.reference, KEY)  # its module, in which pickle looks for the class
        own = object.__new__(pickle.loads(self.kind))
        for name, value in self.attributes.items():
            with suppress(Exception):
                vars(own)[name] = pickle.loads(value)
        return own
