"""Lets blocks that are compiled one by one share their code, although each has its own place in the cache.

`torch.compile` would specialise on a layer's index. So for the length of a call, each layer holds a cache of which it
is layer 0.
"""

import copy
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

_SLOT = "ssdnumba_slot"


class _Slot(threading.local):
    def __init__(self) -> None:
        self.cache: Any = None

    def __reduce__(self) -> Any:
        """A copied or saved layer has none."""
        return type(None), ()


def without_compile_wrapper(block: Any) -> Any:
    return block._modules["_orig_mod"] if type(block).__name__ == "OptimizedModule" else block


def is_compiled(block: Any) -> bool:
    return block._compiled_call_impl is not None or without_compile_wrapper(block) is not block


def own_part(layer: Any, cache: Any) -> tuple[Any, int]:
    """A cache that has the layer's states, and their index there."""
    slot = layer.__dict__.get(_SLOT)
    if slot is not None and torch.compiler.is_compiling() and slot.cache is not None:
        return slot.cache, 0
    return cache, layer.layer_idx


@contextmanager
def parts_handed_out(layers: Iterable[Any], cache: Any) -> Iterator[None]:
    slots = []
    try:
        for layer in layers:
            if layer.__dict__.get(_SLOT) is None:
                layer.__dict__[_SLOT] = _Slot()
            slots.append(slot := layer.__dict__[_SLOT])
            slot.cache = copy.copy(cache)
            slot.cache.layers = [cache.layers[layer.layer_idx]]
        yield
    finally:
        for slot in slots:
            slot.cache = None
