"""From the FILE:FUNCTION or MODULE:FUNCTION of py: to the function."""

import functools
import importlib
import importlib.util
import sys
import types
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from typing import Any

from attncheck._kernel import describe_exception


class _Pinned:
    """A finder for one module, which then wins over a file of its name."""

    def __init__(self, spec: ModuleSpec) -> None:
        self._spec = spec

    def find_spec(self, name: str, _path: object, _target: object = None, /) -> ModuleSpec | None:
        return self._spec if name == self._spec.name else None


def _installed_namesake(path: Path) -> ModuleSpec | None:
    """Such as the package `kernels`, which transformers imports."""
    own_folders = (path.parent.resolve(), Path.cwd())
    elsewhere = [entry for entry in sys.path if Path(entry).resolve() not in own_folders]
    spec = PathFinder.find_spec(path.stem, elsewhere)
    # A bare folder of that name has no origin.
    return spec if spec is not None and spec.origin is not None else None


def _run_file(path: Path) -> types.ModuleType:
    namesake = _installed_namesake(path)
    if namesake is not None:
        sys.meta_path.insert(0, _Pinned(namesake))
    is_taken = namesake is not None or path.stem in sys.modules
    name = f"{path.stem}_kernel" if is_taken else path.stem
    spec = importlib.util.spec_from_loader(name, SourceFileLoader(name, str(path)))
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    # Importing it would leave a __pycache__ beside it, which a quick edit may not invalidate.
    exec(compile(path.read_bytes(), path, "exec"), module.__dict__)
    return module


def load_function(target: str) -> Callable[..., Any]:
    source, _, name = target.rpartition(":")
    if not source or not name:
        raise ValueError("expected py:FILE:FUNCTION or py:MODULE:FUNCTION")
    path = Path(source).expanduser()
    is_file = path.suffix == ".py" or "/" in source
    if is_file and not path.is_file():
        raise ValueError(f"there is no file {source}")
    sys.argv = [source]
    try:
        module = _run_file(path.absolute()) if is_file else importlib.import_module(source)
    except (Exception, SystemExit) as error:
        hint = ""
        if isinstance(error, ModuleNotFoundError):
            hint = f"\nThis is {sys.executable}. ATTNCHECK_PYTHON chooses another Python"
        raise ValueError(f"it did not load: {describe_exception(error)[1]}{hint}") from None
    try:
        function: object = functools.reduce(getattr, name.split("."), module)
    except AttributeError:
        own = [
            n for n, v in vars(module).items() if getattr(v, "__module__", "") == module.__name__
        ]
        raise ValueError(f"{source} has no '{name}'. It has: {', '.join(own)}") from None
    if not callable(function) or isinstance(function, type):
        raise ValueError(f"'{name}' is a {type(function).__name__}, not a function")
    return function
