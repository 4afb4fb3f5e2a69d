"""Load a user's function or class, named as `file.py:name` or by import path."""

import hashlib
import importlib
import importlib.util
import inspect
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

from orarl import redaction
from orarl.errors import InputError, suggest


def is_reference(name: str) -> bool:
    """Whether `name` points at code, as opposed to naming something built in."""
    return ":" in name or "." in name


def short_name(reference: str) -> str:
    return reference.replace(":", ".").rpartition(".")[2]


def check_call(function: Any, settings: dict[str, Any], key: str) -> None:
    """Fail now if `function(first argument, **settings)` would not fit its signature."""
    try:
        inspect.signature(function).bind(None, **settings)
    except TypeError as error:
        raise InputError(f"{key}={redaction.hide(settings)} does not fit {function.__name__}: {error}.") from error


def absolute(reference: str) -> str:
    """The same reference, usable from any working directory."""
    file, _, name = reference.rpartition(":")
    return f"{Path(file).expanduser().absolute()}:{name}" if file.endswith(".py") else reference


def load(reference: str, key: str) -> Any:
    """The callable that `reference` names. `key` is the setting that it came from, for messages."""
    module, (source, name) = load_module(reference, key), _split(reference)
    found = getattr(module, name, None)
    if not callable(found):
        raise InputError(f"{key}={reference}: {source} has no function {name!r}.{suggest(name, vars(module))}")
    return found


def load_module(reference: str, key: str) -> ModuleType:
    source = _split(reference)[0]
    if not source or reference.endswith(".py"):
        raise InputError(f"{key}={reference} names no function. Write file.py:function or package.module:function.")
    if source.endswith(".py") and not Path(source).is_file():
        raise InputError(f"{key}={reference}: there is no file {source}. Check the path.")
    try:
        module = _import_file(Path(source).absolute()) if source.endswith(".py") else importlib.import_module(source)
    except Exception as error:
        raise InputError(f"{key}={reference}: importing {source} raised {type(error).__name__}: {error}") from error
    redaction.learn_environment(vars(module))  # it may have read a .env file, or hold a key itself
    return module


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
            spec.loader.exec_module(module)
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]
