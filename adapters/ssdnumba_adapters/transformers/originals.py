"""Finds the code that the fast path skips, and whether it is still that of `transformers`."""

import importlib
import inspect
from typing import Any, NamedTuple

import torch

from ssdnumba_adapters._patches import comes_from
from ssdnumba_adapters.transformers.families import Family
from ssdnumba_adapters.transformers.functions import REPLACEMENTS


class Binding(NamedTuple):
    owner: Any  # a module or a class
    name: str
    value: Any

    def __str__(self) -> str:
        return f"{self.owner.__name__.rpartition('.')[2]}.{self.name}"


class Originals(NamedTuple):
    forward: Binding
    of_layer: tuple[Binding, ...]  # the functions that `forward` reaches, and the norm's `forward`
    of_cache: tuple[Binding, ...]
    names: frozenset[str]  # of all the globals and attributes that they use

    @property
    def foreign(self) -> list[Binding]:
        return [each for each in (self.forward, *self.of_layer, *self.of_cache) if not is_original(each.value)]


def as_function(value: Any) -> Any:
    """The `kernels` package turns a function into a module."""
    if isinstance(value, torch.nn.Module):
        return inspect.getclosurevars(type(value).forward).nonlocals.get("func")
    return value


def is_original(value: Any, *decorators: str) -> bool:
    """`decorators` are more packages whose wrappers do not count."""
    return comes_from(as_function(value), "transformers", "kernels", *decorators)


def originals_of(family: Family) -> Originals:
    module, norm = family.module, getattr(family.module, family.norm_name)
    forward, of_layer = Binding(family.layer, "forward", family.layer.forward), [Binding(norm, "forward", norm.forward)]
    of_layer += [Binding(module, name, getattr(module, name)) for name in REPLACEMENTS]
    names, unread = set(REPLACEMENTS), [forward.value, norm.forward]
    while unread:
        code = getattr(inspect.unwrap(as_function(unread.pop())), "__code__", None)
        for name in [name for name in getattr(code, "co_names", ()) if name not in names]:
            names.add(name)
            if callable(value := vars(module).get(name)) and not inspect.isclass(value):
                of_layer.append(Binding(module, name, value))
                unread.append(value)
    caches = importlib.import_module("transformers.cache_utils")
    of_cache = [
        Binding(owner, name, value)
        for owner in vars(caches).values()
        if inspect.isclass(owner) and owner.__module__ == caches.__name__
        for name, value in vars(owner).items()
        if name in names and callable(value)
    ]
    return Originals(forward, tuple(of_layer), tuple(of_cache), frozenset(names))
