"""Fingerprint code that was passed as an object, such as a lambda. It is the same only if its whole pickle is equal."""

import functools
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import xxhash

from orarl import plugins

CachedFunction = type(functools.cache(len))


def pickle_digest(part: Any) -> str:
    """Hash an object with all the code and values that it refers to. One that cannot be pickled equals no other."""
    user_modules = plugins.user_modules()
    with suppress(Exception), _pickling_by_value(user_modules):
        return _digest(part, user_modules, by_source=False)
    # One of the user's modules holds something like a client, so their source has to stand for their values.
    with suppress(Exception):
        return _digest(part, user_modules, by_source=True)
    return uuid.uuid4().hex


@contextmanager
def _pickling_by_value(modules: dict[str, ModuleType]) -> Iterator[None]:
    """Make cloudpickle write out what is imported from these modules, where it would otherwise write only the name."""
    registered = cloudpickle.list_registry_pickle_by_value()
    with ExitStack() as stack:
        for name, module in modules.items():
            if name not in registered:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _digest(part: Any, user_modules: dict[str, ModuleType], by_source: bool) -> str:
    hasher = xxhash.xxh3_128()
    sink = SimpleNamespace(write=hasher.update)  # the pickle may be large, and is never held whole
    pickler = _StablePickler(sink, user_modules, by_source)
    pickler.dump(part)
    for module in sorted(pickler.modules_by_name):
        for path in plugins.source_files(f"{module}:").values():
            hasher.update(path.read_bytes())
    return hasher.hexdigest()


class _StablePickler(cloudpickle.Pickler):
    """A pickler that leaves out what differs between two runs of the same program. Its output is never loaded."""

    def __init__(self, file: Any, user_modules: dict[str, ModuleType], by_source: bool) -> None:
        super().__init__(file, protocol=5)
        self.user_modules = user_modules
        self.by_source = by_source
        self.modules_by_name: set[str] = set()  # the user's modules of which the pickle holds only names

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) in (set, frozenset) and all(type(item) is str for item in obj):
            return type(obj).__name__, sorted(obj)  # the order of a set of strings differs in each process
        return None

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):  # a notebook's cell gets another file name in each kernel
            return self.dispatch_table[CodeType](obj.replace(co_filename="", co_firstlineno=1))
        if isinstance(obj, ModuleType) and obj.__name__ in self.user_modules and not self.by_source:
            members = {name: value for name, value in vars(obj).items() if not name.startswith("__")}
            return dict, (), members  # without __file__, so that a project can move
        if isinstance(obj, CachedFunction):  # it would be pickled as a bare name
            return dict, (), [obj.__wrapped__]

        module = obj.__name__ if isinstance(obj, ModuleType) else getattr(obj, "__module__", None)
        if self.by_source and module in self.user_modules:
            self.modules_by_name.add(module)

        reduced = super().reducer_override(obj)
        is_class_by_value = isinstance(obj, type) and reduced is not NotImplemented and len(reduced) > 2
        if is_class_by_value:
            make_class, arguments, *state = reduced
            # The last two arguments are a random id, by which cloudpickle tracks the class, and a spare one.
            return make_class, tuple(arguments[:-2]), *state
        return reduced
