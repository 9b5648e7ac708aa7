"""Finds the documents of a packed `transformers` batch, and brings them to every layer as `seq_idx`.

As a keyword it is replayed with a checkpointed layer. Nothing here waits for the GPU.
"""

import functools
import inspect
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ssdnumba.errors import ArgumentError

MARKERS = ("seq_idx", "position_ids", "cu_seq_lens_q")

Forward = Callable[..., Any]


class _Dropped(threading.local):
    """The markers of the head that is running. `torch.compile` cannot follow a context variable."""

    def __init__(self) -> None:
        self.markers: dict[str, Tensor] = {}


_dropped = _Dropped()


def documents_of(keywords: dict[str, Any], tokens: int) -> Tensor | None:
    """A number for each token, as (batch or 1, token), that changes wherever a document starts."""
    seq_idx, positions, offsets = (keywords.get(name) for name in MARKERS)
    if seq_idx is not None:
        return torch.as_tensor(seq_idx)
    if tokens == 1:
        return None
    if positions is None:
        return (
            None
            if offsets is None
            else torch.bucketize(torch.arange(tokens, device=offsets.device), offsets, right=True)[None]
        )
    if positions.ndim != 2 or positions.shape[1] != tokens:
        raise ArgumentError(f"position_ids has shape {tuple(positions.shape)}; (batch or 1, {tokens}) is needed")
    starts, mask = positions == 0, keywords.get("attention_mask")
    if isinstance(mask, Tensor) and mask.ndim == 2:  # padding has position 0 too
        is_real = mask.to(starts.device) != 0
        starts = starts & (is_real & (is_real.cumsum(1) > 1))[:, -tokens:]
    return torch.cumsum(starts, 1, dtype=torch.int32)


def numbered(seq_idx: Tensor, tokens: int) -> Tensor:
    """The last `tokens` tokens' documents, counted from 0. Earlier ones, from a cache, belong to the first."""
    numbers = seq_idx.diff().ne(0).cumsum(1)
    return torch.nn.functional.pad(numbers, (tokens - numbers.shape[1], 0))


def _forget_earlier_documents(cache: Any, seq_idx: Tensor) -> None:
    """A last document may be shorter than the inputs that the convolution keeps for the next token."""
    stale = {}
    for layer in getattr(cache, "layers", ()):
        for state in getattr(layer, "conv_states", {}).values():
            if state is not None and (length := state.shape[-1]) > 0:
                if length not in stale:
                    numbers = numbered(seq_idx, length)
                    stale[length] = (numbers != numbers[:, -1:])[:, None]
                state.masked_fill_(stale[length].to(state.device), 0)


def marking_documents(call: Forward, forward: Forward) -> Forward:
    """For the stack of layers. `call` takes the arguments of `forward`."""
    names = list(inspect.signature(forward).parameters)

    @functools.wraps(call)
    def marked(*arguments: Any, **keywords: Any) -> Any:
        given = _dropped.markers | dict(zip(names, arguments, strict=False)) | keywords
        inputs = given.get("inputs_embeds") if given.get("input_ids") is None else given["input_ids"]
        if inputs is None or (seq_idx := documents_of(given, inputs.shape[1])) is None:
            return call(*arguments, **keywords)
        outputs = call(*arguments, **keywords | {"seq_idx": seq_idx})
        for output in outputs if isinstance(outputs, tuple) else outputs.values():
            _forget_earlier_documents(output, seq_idx)
        return outputs

    return marked


def remembering_markers(forward: Forward) -> Forward:
    """For a head that does not pass its keywords on to the stack."""

    @functools.wraps(forward)
    def remembered(*arguments: Any, **keywords: Any) -> Any:
        markers = {name: keywords[name] for name in MARKERS if keywords.get(name) is not None}
        if not markers:
            return forward(*arguments, **keywords)
        try:
            _dropped.markers = markers
            return forward(*arguments, **keywords)
        finally:
            _dropped.markers = {}

    return remembered
