"""The one way to import late. Every other import stands at the top of its file.

It keeps torch out of processes that need none, and optional packages out of installs that lack them.
"""

from collections.abc import Callable, Mapping
from pkgutil import resolve_name
from typing import Any


class _Lazy:
    def __init__(self, target: str) -> None:
        self._target = target
        self._object: Any = None

    def _resolve(self) -> Any:
        if self._object is None:
            self._object = resolve_name(self._target)
        return self._object

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):  # inspecting or copying it imports nothing
            raise AttributeError(name)
        return getattr(self._resolve(), name)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._resolve()(*arguments, **keywords)


def lazy(target: str) -> Any:
    """Stands for `module` or `module:name`, which is imported when it is first called or asked for an attribute."""
    return _Lazy(target if ":" in target else f"{target}:")


def lazy_exports(modules: Mapping[str, str]) -> Callable[[str], Any]:
    """A module's `__getattr__`, for names that it passes on from these modules."""

    def export(name: str) -> Any:
        if name not in modules:
            raise AttributeError(name)
        return resolve_name(f"{modules[name]}:{name}")

    return export
