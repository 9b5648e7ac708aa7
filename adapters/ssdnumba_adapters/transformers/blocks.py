"""Puts the plain norms on our kernels, and with them the casts and the residual sums that they read.

Blocks run their own code, on a `Stream`. That leaves a block only if nothing but the next one, or the last norm, can
see it.
"""

import functools
import inspect
from typing import Any

import torch
from torch import Tensor

from ssdnumba_adapters._modules import has_global_hooks, has_hooks, is_plain
from ssdnumba_adapters._patches import Patches
from ssdnumba_adapters.transformers.caches import CACHE_NAMES
from ssdnumba_adapters.transformers.compiled import is_compiled, parts_handed_out, without_compile_wrapper
from ssdnumba_adapters.transformers.families import Family
from ssdnumba_adapters.transformers.functions import Function, beyond_kernels
from ssdnumba_adapters.transformers.stream import StandIn, Stream, as_tensor, normalise

_CARRIES = "ssdnumba_carries_stream"  # a keyword from the stack to its blocks
_WATCHING = "output_hidden_states", "output_attentions", "output_router_logits"


class Norms:
    """One family's plain norm. `promotes` says whether its result has the wider of the input's and weight's dtypes."""

    def __init__(self, kind: Any, promotes: bool) -> None:
        original = kind.forward

        @functools.wraps(original)
        def forward(norm: Any, hidden_states: Any) -> Any:
            weight, dtype = norm.weight, hidden_states.dtype
            if promotes and weight.dtype != dtype:
                dtype = torch.promote_types(weight.dtype, dtype)
            if isinstance(hidden_states, StandIn):
                return hidden_states.normalised(weight, norm.variance_epsilon, dtype)
            if beyond_kernels(hidden_states, weight) or weight.shape != hidden_states.shape[-1:]:
                return original(norm, hidden_states)
            return normalise(hidden_states, weight, norm.variance_epsilon, dtype)

        self.kind, self.forward = kind, forward

    def is_unchanged(self, norm: Any) -> bool:
        """Whether it runs our `forward` with nothing around it."""
        return is_plain(norm, self.kind) and self.kind.forward is self.forward and not has_global_hooks()

    def take_streams(self, owner: Any, names: tuple[str, ...]) -> bool:
        for name in names:
            norm = owner._modules.get(name)
            if not self.is_unchanged(norm) or beyond_kernels(norm.weight):
                return False
        return True


def _norms_of(module: Any, kind: Any) -> tuple[str, ...]:
    return tuple(name for name, child in module.named_children() if type(child) is kind)


class Blocks:
    """One family's blocks and their stack, as its tiny model has them."""

    def __init__(self, family: Family, norms: Norms, tiny: Any) -> None:
        self._family, self._norms, self._layer = family, norms, family.layer
        self._last_norms = _norms_of(tiny, norms.kind)
        # Zamba2's hybrid block has no norm of its own, so it gets a tensor.
        self.forwards = {
            type(block): self._on_a_stream(type(block).forward, _norms_of(block, norms.kind)) for block in tiny.layers
        }
        self.cache_name = next(name for name in CACHE_NAMES if name in inspect.signature(tiny.forward).parameters)
        self.stack_forward = self._carrying(family.stack.forward)

    def patches(self) -> Patches:
        return {(kind, "forward"): forward for kind, forward in self.forwards.items()}

    def _on_a_stream(self, original: Function, norms: tuple[str, ...]) -> Function:
        @functools.wraps(original)
        def forward(block: Any, hidden_states: Any, *arguments: Any, **keywords: Any) -> Any:
            carries = keywords.pop(_CARRIES, False)
            if not (norms and self._norms.take_streams(block, norms)):
                hidden_states = as_tensor(hidden_states)
            elif type(hidden_states) is Tensor and not beyond_kernels(hidden_states):
                hidden_states = Stream(hidden_states)
            found = original(block, hidden_states, *arguments, **keywords)
            if carries:
                return found
            return (as_tensor(found[0]), *found[1:]) if type(found) is tuple else as_tensor(found)

        return forward

    def _is_unwatched(self, stack: Any, given: dict[str, Any]) -> bool:
        """Whether only known code lies between one block's sum and the next norm."""
        for name in _WATCHING:
            if getattr(stack.config, name, False) if given.get(name) is None else given[name]:
                return False
        for outer in stack.layers:
            block = without_compile_wrapper(outer)
            kind = type(block)
            if not is_plain(block, kind) or self.forwards.get(kind) is not kind.forward:
                return False
            if (block.gradient_checkpointing and block.training) or (block is not outer and has_hooks(outer)):
                return False
        return self._norms.take_streams(stack, self._last_norms)

    def _carrying(self, original: Function) -> Function:
        _, *names = inspect.signature(original).parameters

        @functools.wraps(original)
        def forward(stack: Any, *arguments: Any, **keywords: Any) -> Any:
            given = dict(zip(names, arguments, strict=False)) | keywords
            if not self._is_unwatched(stack, given):
                return original(stack, *arguments, **keywords)
            if torch.compiler.is_compiling() or not any(map(is_compiled, stack.layers)):
                return original(stack, *arguments, **keywords, **{_CARRIES: True})
            if (cache := self._cache_of(stack, given)) is None:
                return original(stack, **given, **{_CARRIES: True})
            blocks = map(without_compile_wrapper, stack.layers)
            layers = [child for block in blocks for child in block.children() if is_plain(child, self._layer)]
            named = {name: value for name, value in given.items() if name not in CACHE_NAMES}
            with parts_handed_out(layers, cache):
                return original(stack, **named, **{self.cache_name: cache, _CARRIES: True})

        return forward

    def _cache_of(self, stack: Any, given: dict[str, Any]) -> Any:
        """The call's, or the one that the stack would make."""
        from transformers import DynamicCache

        for name in CACHE_NAMES:
            if given.get(name) is not None:
                return given[name]
        by_default = stack.config.use_cache and (self._family.has_attention or not stack.training)
        is_wanted = by_default if given.get("use_cache") is None else given["use_cache"]
        return DynamicCache(config=stack.config) if is_wanted else None
