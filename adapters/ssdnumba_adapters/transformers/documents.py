"""Finds the documents of a call, by one rule, and never waits for the GPU.

A real token starts a document if anything that the call gives parts it from the real token before it:

| Evidence | Within the call | From the cache's last token |
|---|---|---|
| `seq_idx` | The value changes | The same |
| `cu_seq_lens_q` | An offset lies between them | |
| `position_ids` | It is not the next, whether or not padding counts | It is back where the cached document began |
| A mask with four axes | It sees no earlier token | The same |

Positions that go back less far may follow a rollback of the cache. Padding belongs to the document before it.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, create_mask

from ssdnumba import ArgumentError

MARKERS = ("position_ids", "seq_idx", "cu_seq_lens_q")
RECEIPTS = "ssdnumba_receipts"

_NO_LABEL = torch.iinfo(torch.int64).min
_HIDDEN = -1000.0  # an additive mask below this leaves no weight


class Past(NamedTuple):
    """What a cache knows of each row's last document. Each is (batch, 1)."""

    label: Tensor  # its `seq_idx`
    position: Tensor  # of its first token
    first_key: Tensor  # that token's place in the cache


class Documents(NamedTuple):
    """Each tensor is (batch, token)."""

    starts: Tensor
    is_real: Tensor
    seq_idx: Tensor  # the canonical one, which layers get
    first_keys: Tensor  # the place in the cache of each token's document's start
    past: Past  # for the next call


class Receipts:
    """Goes to the layers beside `seq_idx`. Where foreign code lies in between, it shows that `seq_idx` got through."""

    def __init__(self) -> None:
        self.parts: list[str] = []


def give_receipt(keywords: dict[str, Any], *parts: str) -> None:
    if (receipts := keywords.get(RECEIPTS)) is not None:
        receipts.parts += parts


def has_boundaries(seq_idx: Tensor) -> bool:
    """It waits for the GPU."""
    return bool(seq_idx.diff().any())


def last_labels(seq_idx: Tensor, tokens: int) -> Tensor:
    """Of the last `tokens` tokens. Earlier ones, from a cache, belong to the first document."""
    return torch.cat([seq_idx[:, :1].expand(-1, max(0, tokens - seq_idx.shape[1])), seq_idx], 1)[:, -tokens:]


def masks_in(attention_mask: Any, axes: int) -> list[Any]:
    """`generate` may have prepared one for each kind of layer."""
    masks = attention_mask.values() if isinstance(attention_mask, dict) else [attention_mask]
    return [mask for mask in masks if isinstance(mask, Tensor | BlockMask) and len(mask.shape) == axes]


def visible_in(mask: Any) -> Tensor:
    """A mask with four axes as booleans."""
    if isinstance(mask, BlockMask):
        batch, heads, queries, keys = mask.shape
        return create_mask(mask.mask_mod, batch, heads, queries, keys, mask.kv_num_blocks.device)
    visible: Tensor = mask > _HIDDEN if mask.is_floating_point() else mask != 0
    return visible


def _by_token(name: str, values: Any, like: Tensor) -> Tensor:
    given, (batch, tokens) = torch.as_tensor(values, device=like.device).long(), like.shape
    rows = given[None] if given.ndim == 1 else given
    if rows.ndim != 2 or len(rows) not in (1, batch) or rows.shape[1] != tokens:
        raise ArgumentError(f"{name} has shape {tuple(given.shape)}; ({batch} or 1, {tokens}) is needed")
    return rows.expand(batch, -1)


def _numbers_between(given: Any, index: Tensor) -> Tensor:
    """One list of offsets counts over the flattened batch. A collator may also stack one for each row."""
    offsets, (batch, tokens) = torch.as_tensor(given, device=index.device).long(), index.shape
    if offsets.ndim == 2 and len(offsets) == batch:
        return (offsets[:, None] <= index[..., None]).sum(2)
    if offsets.numel() != offsets.shape[-1]:
        raise ArgumentError(f"cu_seq_lens_q has shape {tuple(offsets.shape)}; one axis, or {batch} rows, are needed")
    places = index + tokens * torch.arange(batch, device=index.device)[:, None]
    return torch.bucketize(places, offsets.flatten(), right=True)


def no_past(batch: int, device: torch.device) -> Past:
    """Of a cache that no call with markers has filled."""
    zeros = torch.zeros(batch, 1, dtype=torch.int64, device=device)
    return Past(zeros + _NO_LABEL, zeros, zeros)


def find_documents(given: dict[str, Any], inputs: Tensor, past: Past | None, cached: Any) -> Documents:
    """`past` is None unless the call continues a cache. `cached` counts the tokens in that, if the cache can."""
    (batch, tokens), device = inputs.shape[:2], inputs.device
    index = torch.arange(tokens, device=device).expand(batch, -1)
    is_real, has_past = (
        torch.ones_like(index, dtype=torch.bool),
        torch.full((batch, 1), past is not None, device=device),
    )
    last, sees_nothing = past or no_past(batch, device), ~is_real

    for mask in masks_in(given.get("attention_mask"), 2):
        is_real = is_real & (mask[:, -tokens:] != 0).to(device)
        if mask.shape[1] > tokens:
            has_past = has_past & (mask[:, :-tokens] != 0).any(1, keepdim=True).to(device)
    for mask in masks_in(given.get("attention_mask"), 4):
        visible = visible_in(mask).any(1).to(device).expand(batch, tokens, -1)
        own = (index + (visible.shape[2] - tokens if cached is None else cached))[..., None]
        is_real = is_real & visible.gather(2, own)[..., 0]
        sees_nothing = sees_nothing | ~(visible & (torch.arange(visible.shape[2], device=device) < own)).any(2)

    latest = torch.where(is_real, index, -1).cummax(1).values
    previous = torch.nn.functional.pad(latest[:, :-1], (1, 0), value=-1)
    within = across = sees_nothing
    labels = positions = None

    def before(values: Tensor) -> Tensor:
        return values.gather(1, previous.clamp(min=0))

    if given.get("seq_idx") is not None:
        labels = _by_token("seq_idx", given["seq_idx"], index)
        within = within | (labels != before(labels))
        across = across | ((labels != last.label) & (last.label != _NO_LABEL))
    if given.get("cu_seq_lens_q") is not None:
        numbers = _numbers_between(given["cu_seq_lens_q"], index)
        within = within | (numbers != before(numbers))
    if given.get("position_ids") is not None:
        positions = _by_token("position_ids", given["position_ids"], index)
        steps = positions - before(positions)
        within = within | (steps < 1) | (steps > index - previous)
        across = across | (positions <= last.position)
    starts = is_real & torch.where(previous >= 0, within, across & has_past)

    seq_idx = starts.cumsum(1, dtype=torch.int32)
    if labels is not None:
        seq_idx = seq_idx.masked_fill(is_real & (labels < 0), -1)
    first_keys = torch.where(starts, index + (0 if cached is None else cached), last.first_key).cummax(1).values
    beginning = torch.where(starts | (is_real & (previous < 0) & ~has_past), index, -1).amax(1, keepdim=True)
    label = (
        torch.where(beginning < 0, last.label, _NO_LABEL) if labels is None else _at(labels, latest[:, -1:], last.label)
    )
    position = _at(torch.zeros_like(index) if positions is None else positions, beginning, last.position)
    return Documents(starts, is_real, seq_idx, first_keys, Past(label, position, first_keys[:, -1:]))


def _at(values: Tensor, token: Tensor, otherwise: Tensor) -> Tensor:
    return torch.where(token < 0, otherwise, values.gather(1, token.clamp(min=0)))
