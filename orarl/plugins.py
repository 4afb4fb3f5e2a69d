"""Load a user's part, such as a reward or a task, from the import path that a setting gives.

An import path is `file.py:name`, `package.module:name` or `package.module.name`. From Python, a setting may also hold
the object itself, which `Inline` wraps so that it passes for an import path.
"""

import functools
import importlib
import importlib.util
import inspect
import os
import pickle
import sys
import uuid
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import ModuleType
from typing import Any, TypeVar, cast

import psutil

from orarl import redaction
from orarl.errors import InputError, suggest
from orarl.runtime.digests import text_digest
from orarl.runtime.import_graph import imported_files, is_installed

Function = TypeVar("Function", bound=Callable[..., Any])

INLINE = "python:"  # starts the name of an object that was passed from Python
FILE_MODULE_PREFIX = "orarl_user_"  # starts the name in `sys.modules` of a file that was imported by its path

_checked: set[str] = set()  # the modules and files that this job has compared with what is on disk
_imported: dict[Path, bytes] = {}  # what each of the user's files held when it was last imported
_cache_clearers: list[Callable[[], None]] = []


class Inline(str):
    """A name that carries its object, such as a lambda or a list of records, so that it can stand in any setting."""

    part: Any
    token: str  # tells apart two objects of one name, also in another process
    digest = ""  # of its pickle, taken before a training run first calls it

    def __new__(cls, part: Any, name: str | None = None, token: str | None = None) -> "Inline":
        default_name = getattr(part, "__name__", type(part).__name__).strip("<>")
        self = super().__new__(cls, INLINE + (name or default_name))
        self.part = part
        self.token = token or uuid.uuid4().hex
        return self

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Inline):
            return self.token == other.token
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    @functools.cached_property
    def pickled(self) -> bytes:
        """The object's pickle, which is taken once. Raises `InputError` if the object cannot be pickled."""
        import cloudpickle

        try:
            return cloudpickle.dumps(self.part)
        except Exception as error:
            raise InputError(
                f"{short_name(self)} cannot be sent to another process: {error}. Create that object inside it, or run "
                "it in this process with reward.processes=0 or tools.processes=0."
            ) from error

    def __reduce__(self) -> tuple:
        return _received, (short_name(self), self.token, self.pickled)


@functools.cache
def _received(name: str, token: str, pickled: bytes) -> Inline:
    """Unpickle an `Inline` once in each process, so that its object keeps its state from call to call."""
    return Inline(pickle.loads(pickled), name, token)


def is_import_path(name: str) -> bool:
    """Say whether `name` is an import path, as opposed to the name of something built in."""
    return ":" in name or "." in name


def short_name(import_path: str) -> str:
    """Return the name of the function or class, without its file or module."""
    _, name = _split(import_path)
    return name


def absolute(import_path: str) -> str:
    """Return an import path that means the same from any working directory."""
    file, _, name = import_path.rpartition(":")
    if not file.endswith(".py"):
        return import_path
    return f"{Path(file).expanduser().absolute()}:{name}"


def load(import_path: str, key: str) -> Any:
    """Return the function or class that an import path names. `key` is its setting, for messages."""
    if isinstance(import_path, Inline):
        return import_path.part
    module = load_module(import_path, key)
    source, name = _split(import_path)
    part = getattr(module, name, None)
    if not callable(part):
        raise InputError(f"{key}={import_path}: {source} has no function {name!r}.{suggest(name, vars(module))}")
    return part


def load_subclass(import_path: str, key: str, base: type) -> Any:
    """Return the class that an import path names, which must be a subclass of `base`."""
    part = load(import_path, key)
    if not (inspect.isclass(part) and issubclass(part, base)):
        raise InputError(f"{key}={import_path} is not a class made from {base.__name__}. Subclass that.")
    return part


def load_module(import_path: str, key: str) -> ModuleType:
    """Import the file or module of an import path. It is imported anew if it was edited since an earlier job."""
    source, _ = _split(import_path)
    is_file = source.endswith(".py")
    if import_path.startswith(INLINE):
        raise InputError(
            f"{key}={import_path} was an object in a Python call. Pass it again, or name it as file.py:name."
        )
    if not source or import_path.endswith(".py"):
        raise InputError(f"{key}={import_path} names no function. Write file.py:function or package.module:function.")
    if is_file and not Path(source).is_file():
        raise InputError(f"{key}={import_path}: there is no file {source}. Check the path.")

    if source not in _checked:
        _forget_edited_modules(source)
        _checked.add(source)
    try:
        module = _import_file(Path(source).absolute()) if is_file else importlib.import_module(source)
    except Exception as error:
        raise InputError(f"{key}={import_path}: importing {source} raised {type(error).__name__}: {error}") from error
    redaction.register_environment()  # the module may have read a .env file
    return module


def check_call(function: Any, settings: dict[str, Any], key: str) -> None:
    """Check that `function(first_argument, **settings)` would fit the function's signature."""
    try:
        inspect.signature(function).bind(None, **settings)
    except TypeError as error:
        name = getattr(function, "__name__", type(function).__name__)
        raise InputError(f"{key}={redaction.hide(settings)} does not fit {name}: {error}.") from error


def source_files(import_path: str) -> dict[str, Path]:
    """Return the user's files that loading an import path would run, by module name, without running any of them.

    A file that is named by its path has the name "". Import statements are followed, but not into installed packages.
    """
    source, _ = _split(import_path)
    if import_path.startswith(INLINE) or not source:
        return {}
    return imported_files(source)


def user_modules() -> dict[str, ModuleType]:
    """Return the imported modules that belong neither to Python, to an installed package, nor to orarl."""
    found = {}
    for name, module in list(sys.modules.items()):
        if not isinstance(module, ModuleType) or name.partition(".")[0] in ("orarl", "__main__"):
            continue
        file = vars(module).get("__file__")  # `getattr` would make a lazy module import its contents
        if isinstance(file, str) and os.path.isabs(file) and module.__name__ == name and not is_installed(file):
            found[name] = module
    return found


def cache_user_code(function: Function) -> Function:
    """Like `functools.cache`, for a function that returns something of the user's. `forget_user_code` clears it."""
    cached = functools.cache(function)
    _cache_clearers.append(cached.cache_clear)
    return cast(Function, cached)


def forget_user_code() -> None:
    """Make the next job load the user's code anew. In a notebook, it may have been edited since the last job."""
    _checked.clear()
    for name in list(sys.modules):
        if name.startswith(FILE_MODULE_PREFIX):
            del sys.modules[name]
    for clear_cache in _cache_clearers:
        clear_cache()


def _split(import_path: str) -> tuple[str, str]:
    """Return the file or module of an import path, and the name in it."""
    separator = ":" if ":" in import_path else "."
    source, _, name = import_path.rpartition(separator)
    return source, name


def _import_file(path: Path) -> ModuleType:
    name = FILE_MODULE_PREFIX + text_digest(bytes(path), length=12)
    if name in sys.modules:
        return sys.modules[name]
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # last, so that the file can import its siblings, and they shadow nothing
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    try:
        code = compile(path.read_bytes(), path, "exec", dont_inherit=True)  # the loader might use stale bytecode
        exec(code, vars(module))
    except BaseException:
        del sys.modules[name]
        raise
    return sys.modules[name]


def _forget_edited_modules(source: str) -> None:
    """If Python holds an outdated version of any user's module that `source` needs, have them all imported anew."""
    importlib.invalidate_caches()
    files = {name: path for name, path in imported_files(source).items() if name and not is_installed(path)}
    if any(_is_outdated(name, path) for name, path in files.items()):
        for name, path in files.items():
            sys.modules.pop(name, None)
            with suppress(OSError):  # cached bytecode misses an edit that keeps the size, within one second
                os.unlink(importlib.util.cache_from_source(str(path)))
    for path in files.values():
        _imported[path] = path.read_bytes()


def _is_outdated(name: str, path: Path) -> bool:
    """Say whether the module that was imported under this name may differ from the file at `path`."""
    loaded_file = getattr(sys.modules.get(name), "__file__", None)
    if loaded_file and Path(loaded_file).resolve() != path.resolve():
        return True
    if path in _imported:
        return _imported[path] != path.read_bytes()
    # The caller imported it, at some time since the process began.
    return name in sys.modules and path.stat().st_mtime > psutil.Process().create_time()
