"""Brings a call's documents to every layer of a model, or refuses the call.

They go as the keyword `seq_idx`, which is replayed with a checkpointed layer.
"""

import functools
import importlib
import inspect
import threading
from collections import Counter
from typing import Any

from torch import Tensor

from ssdnumba import ArgumentError
from ssdnumba_adapters._patches import Patches
from ssdnumba_adapters.transformers import attention, caches
from ssdnumba_adapters.transformers.documents import MARKERS, RECEIPTS, Documents, Receipts, find_documents, masks_in
from ssdnumba_adapters.transformers.functions import CONVOLUTION, SCAN, Function
from ssdnumba_adapters.transformers.self_check import ENABLED, Support

# Keywords of our own: the call is one of `generate`'s steps; an outer wrapper has dealt with its documents.
_IS_STEP, _IS_DONE = "ssdnumba_is_step", "ssdnumba_is_done"
# TRL's tree packing. Its positions are depths in a tree, whose branches it keeps apart itself.
_TREE = "tree_segment_parents"


class _Dropped(threading.local):
    """The markers of the head that is running. `torch.compile` cannot follow a context variable."""

    def __init__(self) -> None:
        self.markers: dict[str, Any] = {}


_dropped = _Dropped()


def _refuse(reason: str) -> ArgumentError:
    return ArgumentError(f"this call has several documents in a row, but {reason}. Or give each document its own row")


class _Call:
    """One call of the stack of layers. `changes` are the arguments that it gets instead of the given ones."""

    def __init__(self, support: Support, stack: Any, given: dict[str, Any], inputs: Tensor, cache: Any) -> None:
        self.support, self.stack, self.given, self.cache = support, stack, given, cache
        self.past, self.has_attention = caches.past_of(cache, inputs), support.family.has_attention
        self.cached = (0 if self.past is None else cache.get_seq_length() + 0) if self.has_attention else None
        self.documents: Documents = find_documents({} if given.get(_IS_STEP) else given, inputs, self.past, self.cached)
        self.changes: dict[str, Any] = {"seq_idx": None}
        self.seq_idx: Tensor | None = None

        from transformers.utils import is_tracing

        # Only where the model may be unable to keep documents apart does the host wait to learn if there are any.
        starts = self.documents.starts
        is_sure = self._surely_reach_the_layers() and (
            not self.has_attention or (attention.takes_masks(stack.config) and is_tracing(starts))
        )
        has_starts = not given.get(_IS_STEP) and (is_sure or bool(starts.any()))
        self.has_several = self.has_attention and (has_starts or caches.holds_several(cache))
        if self.has_several:
            self._separate_in_attention()
        if has_starts and inputs.shape[1] > 1:
            self._separate_in_layers()
        if has_starts and self.past is not None:
            caches.restart(cache, starts[:, 0])

    def _surely_reach_the_layers(self) -> bool:
        return self.support.surely_takes_seq_idx(self.stack) and not caches.records_past(self.cache)

    def _separate_in_attention(self) -> None:
        config, documents = self.stack.config, self.documents
        if not self.support.attention_takes_masks:
            raise _refuse("this version of transformers would mix them in attention; install another")
        if reason := attention.against_attention(config, documents, self.past is not None):
            raise _refuse(reason)
        if attention.takes_masks(config):
            given = self.given.get("attention_mask")
            self.changes["attention_mask"] = attention.as_masks(
                self.stack, given, self.cache, self.cached, documents.first_keys
            )
        else:
            self.changes |= attention.as_offsets(documents)

    def _separate_in_layers(self) -> None:
        if not self._surely_reach_the_layers():
            if not self.documents.starts[:, 1:].any():
                return
            if not self.support.functions.keys() >= {CONVOLUTION, SCAN}:
                raise _refuse(f"its layers would mix them: {self.support.obstacle}")
            if caches.records_past(self.cache):
                raise _refuse("its cache records the past for drafts; prefill first, and start recording afterwards")
            self.changes[RECEIPTS] = Receipts()
        self.changes["seq_idx"] = self.seq_idx = self.documents.seq_idx

    def finish(self, outputs: Any) -> None:
        if (receipts := self.changes.get(RECEIPTS)) is not None:
            counts, layers = Counter(receipts.parts), sum(hasattr(each, "A_log") for each in self.stack.modules())
            if min(counts[CONVOLUTION], counts[SCAN]) < layers:
                raise _refuse(
                    "code that wraps or replaces a layer dropped the keyword seq_idx; have it pass on all keywords"
                )
        returned = outputs if isinstance(outputs, tuple) else outputs.values()
        cache = next((each for each in (self.cache, *returned) if hasattr(each, "has_previous_state")), None)
        if cache is not None and not self.given.get(_IS_STEP):
            caches.remember(cache, self.documents.past, self.has_several)
            if self.seq_idx is not None:
                caches.forget_earlier_inputs(cache, self.seq_idx)


def _keeping_documents_apart(call: Function, support: Support, names: list[str]) -> Function:
    """`call` takes the arguments of the stack's `forward`, which are `names` after the stack itself."""
    cache_names = [name for name in caches.CACHE_NAMES if name in names or "cache" in names]

    @functools.wraps(call)
    def separated(self: Any, *arguments: Any, **keywords: Any) -> Any:
        given = _dropped.markers | dict(zip(names, arguments, strict=False)) | keywords
        keywords.pop(_IS_STEP, None)
        cache = next((given[name] for name in cache_names if given.get(name) is not None), None)
        inputs = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
        if not ENABLED or _IS_DONE in given or _TREE in given or inputs is None or inputs.ndim < 2 or 0 in inputs.shape:
            return call(self, *arguments, **keywords)
        caches.forget_if_reset(cache)
        is_marked = any(given.get(name) is not None for name in MARKERS) or masks_in(given.get("attention_mask"), 4)
        if not (caches.holds_several(cache) or (is_marked and not given.get(_IS_STEP))):
            return call(self, *arguments, **keywords)
        found = _Call(support, self, given, inputs, cache)
        changes = found.changes | {_IS_DONE: True}
        arguments = tuple(changes.pop(name, value) for name, value in zip(names, arguments, strict=False))
        outputs = call(self, *arguments, **keywords | changes)
        found.finish(outputs)
        return outputs

    return separated


def _unless_forward_does(call: Function, adapted: Function, forward: Function) -> Function:
    """For `__call__`. accelerate may have bound the old `forward` to a model, and others replace ours."""

    @functools.wraps(call)
    def either(self: Any, *arguments: Any, **keywords: Any) -> Any:
        is_ours = type(self).forward is forward and "forward" not in self.__dict__
        return (call if is_ours else adapted)(self, *arguments, **keywords)

    return either


def _passing_on_markers(call: Function) -> Function:
    """For a head that does not pass its keywords on to the stack."""

    @functools.wraps(call)
    def passing(*arguments: Any, **keywords: Any) -> Any:
        markers = {name: keywords[name] for name in (*MARKERS, _IS_STEP) if keywords.get(name) is not None}
        if not markers:
            return call(*arguments, **keywords)
        try:
            _dropped.markers = markers
            return call(*arguments, **keywords)
        finally:
            _dropped.markers = {}

    return passing


def _naming_markers(forward: Function) -> Function:
    """`Trainer` drops each column of a dataset that `forward` does not name."""

    @functools.wraps(forward)
    def named(*arguments: Any, **keywords: Any) -> Any:
        return forward(*arguments, **keywords)

    signature = inspect.signature(forward)
    missing = [name for name in MARKERS if name not in signature.parameters]
    added = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None) for name in missing]
    parameters = sorted([*signature.parameters.values(), *added], key=lambda parameter: parameter.kind)
    named.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return named


def _flagging_steps(prepare: Function) -> Function:
    """A generated token never starts a document, so its step need not look. The prompt's markers do not fit it."""

    @functools.wraps(prepare)
    def prepared(*arguments: Any, **keywords: Any) -> Any:
        inputs = prepare(*arguments, **keywords)
        tokens = inputs.get("input_ids")
        if keywords.get("is_first_iteration") or tokens is None or tokens.shape[1] != 1:
            return inputs
        step = {name: value for name, value in inputs.items() if name not in ("seq_idx", "cu_seq_lens_q")}
        return step if step.get("position_ids") is None else step | {_IS_STEP: True}

    return prepared


def model_patches(support: Support) -> Patches:
    """PEFT calls `forward` itself, so both that and `__call__` are wrapped."""
    stack, (_, *names) = support.family.stack, inspect.signature(support.family.stack.forward).parameters
    inner = stack.forward if support.blocks is None else support.blocks.stack_forward
    forward = _naming_markers(_keeping_documents_apart(inner, support, names))
    call = _unless_forward_does(stack.__call__, _keeping_documents_apart(stack.__call__, support, names), forward)
    patches: Patches = {(stack, "forward"): forward, (stack, "__call__"): call}
    for head in support.family.heads:
        patches[head, "forward"] = _naming_markers(head.forward)
        if hasattr(head, "generate"):
            patches[head, "prepare_inputs_for_generation"] = _flagging_steps(head.prepare_inputs_for_generation)
        if not support.family.has_attention:
            patches[head, "forward"] = _naming_markers(_passing_on_markers(head.forward))
            patches[head, "__call__"] = _passing_on_markers(head.__call__)
            # Now that `forward` names positions, `generate` would make some up, from 0 even if it continues a cache.
            patches[head, "_prepare_position_ids_for_generation"] = lambda *_, **__: None
    return patches


def cache_patches() -> Patches:
    cache = importlib.import_module("transformers").Cache
    return {(cache, "reorder_cache"): caches.reordering_past(cache.reorder_cache)}
