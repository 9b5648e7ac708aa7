"""Keeps documents apart in a cache. It holds the last one's states, and remembers where that began."""

import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ssdnumba_adapters.transformers.documents import Past, last_labels, no_past
from ssdnumba_adapters.transformers.functions import Function

CACHE_NAMES = "cache", "past_key_values", "cache_params"  # of the argument
# Attributes of a cache. They are plain values, so that it can be copied and saved as before.
_PAST, _HOLDS_SEVERAL = "ssdnumba_past", "ssdnumba_holds_several"


def _states_in(cache: Any, *kinds: str) -> Iterator[Tensor]:
    for layer in getattr(cache, "layers", ()):
        for kind in kinds:
            yield from (state for state in getattr(layer, kind, {}).values() if state is not None)


def is_continued(cache: Any) -> bool:
    return any(any(getattr(layer, "has_previous_state", {}).values()) for layer in getattr(cache, "layers", ()))


def records_past(cache: Any) -> bool:
    return any(getattr(layer, "record_past", False) for layer in getattr(cache, "layers", ()))


def holds_several(cache: Any) -> bool:
    """Whether attention may find the keys of an earlier document in it."""
    return bool(getattr(cache, _HOLDS_SEVERAL, False))


def forget_if_reset(cache: Any) -> None:
    if (known := getattr(cache, _PAST, None)) is not None and not is_continued(cache):
        known.copy_(torch.stack(no_past(known.shape[1], known.device)))
        setattr(cache, _HOLDS_SEVERAL, False)


def past_of(cache: Any, inputs: Tensor) -> Past | None:
    if not is_continued(cache):
        return None
    known = getattr(cache, _PAST, None)
    return no_past(len(inputs), inputs.device) if known is None else Past(*known.to(inputs.device).unbind())


def remember(cache: Any, past: Past, has_several: bool) -> None:
    """In place, for a CUDA graph."""
    if (known := getattr(cache, _PAST, None)) is not None:
        known.copy_(torch.stack(past))
    else:
        setattr(cache, _PAST, known := torch.stack(past))
        if not torch.compiler.is_compiling():
            torch._dynamo.mark_static_address(known)
    setattr(cache, _HOLDS_SEVERAL, has_several)


def restart(cache: Any, rows: Tensor) -> None:
    """Before a call whose first token starts a document in these rows."""
    for state in _states_in(cache, "conv_states", "recurrent_states"):
        state.masked_fill_(rows.to(state.device).view(-1, *[1] * (state.ndim - 1)), 0)


def forget_earlier_inputs(cache: Any, seq_idx: Tensor) -> None:
    """After a call. Its last document may be shorter than the inputs that the convolution keeps for the next token."""
    stale = {}
    for state in _states_in(cache, "conv_states"):
        if (length := state.shape[-1]) not in stale:
            labels = last_labels(seq_idx, length)
            stale[length] = ((labels != labels[:, -1:]) | (labels < 0)).flip(1).cummax(1).values.flip(1)[:, None]
        state.masked_fill_(stale[length].to(state.device), 0)


def reordering_past(reorder: Function) -> Function:
    @functools.wraps(reorder)
    def reordered(self: Any, beam_idx: Tensor) -> Any:
        if (known := getattr(self, _PAST, None)) is not None:
            setattr(self, _PAST, known.index_select(1, beam_idx.to(known.device)))
        return reorder(self, beam_idx)

    return reordered
