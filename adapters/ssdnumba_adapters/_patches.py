"""Replaces attributes of another library, and puts them back."""

import inspect
from collections.abc import Iterator
from typing import Any

Patches = dict[tuple[Any, str], Any]  # by module or class, and attribute

_INHERITED = object()


def layers_of(function: Any) -> Iterator[Any]:
    """A decorated function, and each that it wraps."""
    while function is not None:
        yield function
        function = getattr(function, "__wrapped__", None)


def comes_from(function: Any, *packages: str) -> bool:
    """Whether they wrote it and all that it wraps. `functools.wraps` hides a wrapper's name, but not its globals."""
    return function is not None and all(
        inspect.isfunction(each) and each.__globals__.get("__name__", "").partition(".")[0] in packages
        for each in layers_of(function)
    )


class Patcher:
    def __init__(self) -> None:
        self._patches: dict[tuple[Any, str], tuple[Any, Any]] = {}  # each original and its replacement

    def apply(self, patches: Patches) -> None:
        for (owner, name), replacement in patches.items():
            self._patches[owner, name] = vars(owner).get(name, _INHERITED), replacement
            setattr(owner, name, replacement)

    def restore(self) -> None:
        """What someone else has since put over a replacement stays. If they take it off, a later call restores that."""
        for (owner, name), (original, replacement) in self._patches.items():
            if vars(owner).get(name) is not replacement:
                continue
            if original is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
