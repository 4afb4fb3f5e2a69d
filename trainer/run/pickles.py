"""Tell whether code that was passed as an object is the same as before: only if its whole pickle is equal."""

import functools
import uuid
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import CodeType, ModuleType, SimpleNamespace
from typing import Any

import cloudpickle
import xxhash

from orarl import plugins

CACHED_FUNCTION = type(functools.cache(len))


def pickle_digest(part: Any) -> str:
    """Hash an object with all the code and values that it refers to. One that cannot be pickled equals no other."""
    modules = plugins.user_modules()
    with suppress(Exception), _by_value(modules):
        return _digest(part, modules)
    with suppress(Exception):  # a module holds something like a client, so its source has to stand for it
        return _digest(part, modules, by_source=True)
    return uuid.uuid4().hex


@contextmanager
def _by_value(modules: dict[str, ModuleType]) -> Iterator[None]:
    """Make the pickle hold what is imported from these modules, of which it would otherwise hold only the name."""
    registered = cloudpickle.list_registry_pickle_by_value()
    with ExitStack() as stack:
        for name, module in modules.items():
            if name not in registered:
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        yield


def _digest(part: Any, modules: dict[str, ModuleType], by_source: bool = False) -> str:
    hasher = xxhash.xxh3_128()
    pickler = _Pickler(SimpleNamespace(write=hasher.update), modules, by_source)
    pickler.dump(part)
    for name in sorted(pickler.named_modules):
        for path in plugins.source_files(f"{name}:").values():
            hasher.update(path.read_bytes())
    return hasher.hexdigest()


class _Pickler(cloudpickle.Pickler):
    """Leaves out what differs between two processes that run the same program. Its output is never loaded."""

    def __init__(self, file: Any, modules: dict[str, ModuleType], by_source: bool) -> None:
        super().__init__(file, protocol=5)
        self.modules, self.by_source = modules, by_source
        self.named_modules: set[str] = set()  # the user's modules of which the pickle holds only names

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) in (set, frozenset) and all(type(item) is str for item in obj):
            return type(obj).__name__, sorted(obj)  # the order of a set of strings is random
        return None

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, CodeType):  # a notebook's cell gets another file name in each kernel
            return self.dispatch_table[CodeType](obj.replace(co_filename="", co_firstlineno=1))
        if isinstance(obj, ModuleType) and obj.__name__ in self.modules and not self.by_source:
            return dict, (), {name: value for name, value in vars(obj).items() if not name.startswith("__")}
        if isinstance(obj, CACHED_FUNCTION):  # which is pickled as a bare name
            return dict, (), [obj.__wrapped__]
        module = obj.__name__ if isinstance(obj, ModuleType) else getattr(obj, "__module__", None)
        if self.by_source and module in self.modules:
            self.named_modules.add(module)
        reduced = super().reducer_override(obj)
        if isinstance(obj, type) and reduced is not NotImplemented and len(reduced) > 2:
            make, (*arguments, _random_id, _), *state = reduced
            return make, tuple(arguments), *state
        return reduced
