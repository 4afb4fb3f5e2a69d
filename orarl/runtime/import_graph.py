"""Find the user's files that a module imports, by reading its import statements and without running it."""

import ast
import importlib.util
import sys
import sysconfig
from collections.abc import Iterator
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

STANDARD_LIBRARY = sysconfig.get_path("stdlib")


def is_installed(file: Path | str) -> bool:
    """Say whether a file belongs to Python or to an installed package, as opposed to the user."""
    path = str(file)
    return path.startswith(STANDARD_LIBRARY) or "/site-packages/" in path or "/dist-packages/" in path


def imported_files(source: str) -> dict[str, Path]:
    """Return the files that importing `source` would run, by module name. Installed packages are not followed into.

    `source` is a module's name or a `.py` file's path. In the second case, that file has the name "".
    """
    search_path = list(sys.path)
    if source.endswith(".py"):
        path = Path(source).absolute()
        search_path.append(str(path.parent))
        pending = [("", path)] if path.is_file() else []
    else:
        pending = list(_module_files(source, search_path))

    found: dict[str, Path] = {}
    while pending:
        name, path = pending.pop()
        if name in found:
            continue
        found[name] = path
        for imported in _imported_names(name, path):
            for module, file in _module_files(imported, search_path):
                if not is_installed(file):
                    pending.append((module, file))
    return dict(sorted(found.items()))


def _imported_names(module: str, path: Path) -> Iterator[str]:
    """Yield each dotted name that a file imports. In `from a import b`, `a.b` may or may not be a module."""
    try:
        tree = ast.parse(path.read_bytes())
    except (SyntaxError, ValueError):  # a compiled module, or a fault that its import will report
        return
    package = module if path.name == "__init__.py" else module.rpartition(".")[0]
    package_depth = len(package.split(".")) if package else 0
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.level <= package_depth:
            relative_name = "." * node.level + (node.module or "")
            parent = importlib.util.resolve_name(relative_name, package)
            yield from (f"{parent}.{alias.name}" for alias in node.names)


def _module_files(module: str, search_path: list[str]) -> Iterator[tuple[str, Path]]:
    """Yield the file of each package on the way to a module, and then the module's, as far as they exist."""
    name, *inner_names = module.split(".")
    if not name or name in ("orarl", "__main__") or name in sys.stdlib_module_names:
        return
    spec = _find_top_level(name, search_path)
    while spec is not None:
        if spec.origin and spec.has_location and Path(spec.origin).is_file():
            yield name, Path(spec.origin)
        if not inner_names or not spec.submodule_search_locations:
            return
        inner_name = inner_names.pop(0)
        name = f"{name}.{inner_name}"
        spec = PathFinder.find_spec(inner_name, list(spec.submodule_search_locations))


def _find_top_level(name: str, search_path: list[str]) -> ModuleSpec | None:
    spec = PathFinder.find_spec(name, search_path)
    if spec is not None:
        return spec
    for finder in sys.meta_path:  # an editable installation has a separate finder
        spec = finder.find_spec(name, None)
        if spec is not None:
            return spec
    return None
