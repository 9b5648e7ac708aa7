"""Replaces attributes of another library, and puts them back."""

from typing import Any

Patches = dict[tuple[Any, str], Any]  # by module or class, and attribute

_INHERITED = object()


class Patcher:
    def __init__(self) -> None:
        self._originals: Patches = {}

    def apply(self, patches: Patches) -> None:
        for (owner, name), replacement in patches.items():
            self._originals.setdefault((owner, name), vars(owner).get(name, _INHERITED))
            setattr(owner, name, replacement)

    def restore(self) -> None:
        while self._originals:
            (owner, name), original = self._originals.popitem()
            if original is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, original)
