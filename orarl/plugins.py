"""The one way to name a user's part: as `file.py:name`, by import path, or from Python as the object itself."""

import ast
import hashlib
import importlib
import importlib.util
import inspect
import os
import pickle
import sys
import sysconfig
import uuid
from collections.abc import Iterator
from contextlib import suppress
from functools import cache, cached_property
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType
from typing import Any

import psutil

from orarl.errors import InputError, suggest
from orarl.runtime import redaction

INLINE = "python:"
STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_checked: set[str] = set()  # the sources whose modules this job has compared with their files
_imported: dict[Path, bytes] = {}  # what each of the user's files held when it was last imported


class Inline(str):
    """A name that carries its part, such as a lambda or a list of records, so that it can stand in any setting."""

    part: Any
    token: str  # tells apart two parts of one name, also in another process
    digest = ""  # of its pickle, taken before a training run first calls it

    def __new__(cls, part: Any, name: str | None = None, token: str | None = None) -> "Inline":
        own = getattr(part, "__name__", type(part).__name__).strip("<>")
        self = super().__new__(cls, INLINE + (name or own))
        self.part, self.token = part, token or uuid.uuid4().hex
        return self

    def __eq__(self, other: object) -> bool:
        return self.token == other.token if isinstance(other, Inline) else super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    @cached_property
    def pickled(self) -> bytes:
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


@cache
def _received(name: str, token: str, pickled: bytes) -> Inline:
    return Inline(pickle.loads(pickled), name, token)


def is_reference(name: str) -> bool:
    """Whether `name` points at code, as opposed to naming something built in."""
    return ":" in name or "." in name


def short_name(reference: str) -> str:
    return _split(reference)[1]


def check_call(function: Any, settings: dict[str, Any], key: str) -> None:
    """Fail now if `function(first argument, **settings)` would not fit its signature."""
    try:
        inspect.signature(function).bind(None, **settings)
    except TypeError as error:
        name = getattr(function, "__name__", type(function).__name__)
        raise InputError(f"{key}={redaction.hide(settings)} does not fit {name}: {error}.") from error


def absolute(reference: str) -> str:
    """The same reference, usable from any working directory."""
    file, _, name = reference.rpartition(":")
    return f"{Path(file).expanduser().absolute()}:{name}" if file.endswith(".py") else reference


def load(reference: str, key: str) -> Any:
    """The callable that `reference` names. `key` is the setting that it came from, for messages."""
    if isinstance(reference, Inline):
        return reference.part
    module, (source, name) = load_module(reference, key), _split(reference)
    found = getattr(module, name, None)
    if not callable(found):
        raise InputError(f"{key}={reference}: {source} has no function {name!r}.{suggest(name, vars(module))}")
    return found


def load_subclass(reference: str, key: str, base: type) -> Any:
    found = load(reference, key)
    if not (inspect.isclass(found) and issubclass(found, base)):
        raise InputError(f"{key}={reference} is not a class made from {base.__name__}. Subclass that.")
    return found


def load_module(reference: str, key: str) -> ModuleType:
    source = _split(reference)[0]
    if reference.startswith(INLINE):
        raise InputError(
            f"{key}={reference} was an object in a Python call. Pass it again, or name it as file.py:name."
        )
    if not source or reference.endswith(".py"):
        raise InputError(f"{key}={reference} names no function. Write file.py:function or package.module:function.")
    if source.endswith(".py") and not Path(source).is_file():
        raise InputError(f"{key}={reference}: there is no file {source}. Check the path.")
    if source not in _checked:
        _forget_edited_modules(reference)
        _checked.add(source)
    try:
        module = _import_file(Path(source).absolute()) if source.endswith(".py") else importlib.import_module(source)
    except Exception as error:
        raise InputError(f"{key}={reference}: importing {source} raised {type(error).__name__}: {error}") from error
    redaction.learn_environment()  # it may have read a .env file
    return module


def source_files(reference: str) -> dict[str, Path]:
    """Find the user's modules that loading `reference` would import, by name, without running any of them.

    A file that is named by its path has the name "". Import statements are followed, but not into installed packages.
    """
    source = _split(reference)[0]
    if reference.startswith(INLINE) or not source:
        return {}
    if source.endswith(".py"):
        path = Path(source).absolute()
        search_path = [*sys.path, str(path.parent)]
        waiting = [("", path)] if path.is_file() else []
    else:
        search_path = sys.path
        waiting = list(_module_files(source, search_path))
    found: dict[str, Path] = {}
    while waiting:
        name, path = waiting.pop()
        if name in found:
            continue
        found[name] = path
        for imported in _imports(name, path):
            waiting += [(module, file) for module, file in _module_files(imported, search_path) if not _installed(file)]
    return dict(sorted(found.items()))


def user_modules() -> dict[str, ModuleType]:
    """Return the imported modules that belong neither to Python, to an installed package, nor to orarl."""
    found = {}
    for name, module in list(sys.modules.items()):
        file = vars(module).get("__file__") if isinstance(module, ModuleType) else None
        ours = name.partition(".")[0] in ("orarl", "__main__")
        if isinstance(file, str) and os.path.isabs(file) and module.__name__ == name and not (ours or _installed(file)):
            found[name] = module
    return found


def _installed(file: Path | str) -> bool:
    return str(file).startswith(STANDARD_LIBRARY) or "/site-packages/" in str(file) or "/dist-packages/" in str(file)


def _imports(module: str, path: Path) -> Iterator[str]:
    """Yield each name that may be a module which this one imports."""
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # a compiled module, or a fault that its import will report
        return
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= len(package.split(".")) and (package or not node.level):
            parent = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{parent}.{alias.name}" for alias in node.names)


def _module_files(module: str, search_path: list[str]) -> Iterator[tuple[str, Path]]:
    """Yield the file of each package on the way to a module, and then the module's, as far as they exist."""
    top, *inner = module.split(".")
    if not top or top in ("orarl", "__main__", *sys.stdlib_module_names):
        return
    spec = PathFinder.find_spec(top, search_path)
    if spec is None:  # an editable installation has a finder of its own
        spec = next(filter(None, (finder.find_spec(top, None) for finder in sys.meta_path)), None)
    name = top
    while spec:
        if spec.origin and spec.has_location and Path(spec.origin).is_file():
            yield name, Path(spec.origin)
        if not inner or not spec.submodule_search_locations:
            return
        folders = list(spec.submodule_search_locations)
        name = f"{name}.{inner[0]}"
        spec = PathFinder.find_spec(inner.pop(0), folders)


def forget_files() -> None:
    """Make the next job import users' files anew. In a notebook they may have been edited since the last one."""
    _checked.clear()
    for name in [name for name in sys.modules if name.startswith("orarl_user_")]:
        del sys.modules[name]


def _forget_edited_modules(reference: str) -> None:
    """If Python holds an outdated version of one of the user's modules that this needs, have them all imported anew."""
    importlib.invalidate_caches()
    files = {name: path for name, path in source_files(reference).items() if name and not _installed(path)}
    if any(_is_outdated(name, path) for name, path in files.items()):
        for name, path in files.items():
            sys.modules.pop(name, None)
            with suppress(OSError):  # cached bytecode misses an edit that keeps the size, within one second
                os.unlink(importlib.util.cache_from_source(str(path)))
    _imported.update({path: path.read_bytes() for path in files.values()})


def _is_outdated(name: str, path: Path) -> bool:
    if name in sys.modules and Path(getattr(sys.modules[name], "__file__", None) or path).resolve() != path.resolve():
        return True
    if path in _imported:
        return _imported[path] != path.read_bytes()
    # The caller imported it, at some time since the process began.
    return name in sys.modules and path.stat().st_mtime > psutil.Process().create_time()


def _split(reference: str) -> tuple[str, str]:
    source, _, name = reference.rpartition(":" if ":" in reference else ".")
    return source, name


def _import_file(path: Path) -> ModuleType:
    name = f"orarl_user_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    if name not in sys.modules:
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # last: the file can import its siblings, and they shadow nothing
        spec = importlib.util.spec_from_file_location(name, path)
        assert spec is not None and spec.loader is not None
        sys.modules[name] = module = importlib.util.module_from_spec(spec)
        try:
            exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))  # no stale bytecode
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
