"""Keeps documents apart in a hybrid's attention. `transformers` needs positions for that, and no mask or cache."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask

from ssdnumba_adapters.transformers.documents import Documents, masks_in, visible_in

_TAKE_MASKS = ("sdpa", "eager", "flex_attention")


def takes_masks(config: Any) -> bool:
    return config._attn_implementation in _TAKE_MASKS


def against_attention(config: Any, documents: Documents, is_continued: bool) -> str | None:
    """Why it cannot keep this call's documents apart, if so. It may wait for the GPU."""
    name, advice = config._attn_implementation, 'load the model with attn_implementation="sdpa"'
    if takes_masks(config):
        return None
    if "flash" not in name:
        return f"ssdnumba cannot tell the attention {name!r} of them; {advice}"
    if is_continued or not documents.is_real.all():
        return f"{name} would mix them when there is padding or a cache to continue; do without those, or {advice}"
    return None


def as_offsets(documents: Documents) -> dict[str, Any]:
    """The keywords for flash attention."""
    starts = documents.starts.clone()
    starts[:, 0] = True
    offsets = torch.nn.functional.pad(starts.flatten().nonzero()[:, 0], (0, 1), value=starts.numel()).int()
    longest = int(offsets.diff().max())
    bounds = {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets, "max_length_q": longest, "max_length_k": longest}
    return bounds | {"attention_mask": None}


def as_masks(stack: Any, attention_mask: Any, cache: Any, cached: Any, first_keys: Tensor) -> dict[str, Any]:
    """The masks that the stack would use, but no token sees a key before its `first_keys`."""
    from transformers.masking_utils import create_causal_mask, create_recurrent_attention_mask

    embeddings = torch.empty(*first_keys.shape, 0, dtype=stack.dtype, device=first_keys.device)
    if isinstance(attention_mask, dict):
        masks = dict(attention_mask)
    else:
        padding = next(iter(masks_in(attention_mask, 2)), None)
        recurrent = create_recurrent_attention_mask(stack.config, embeddings, padding)
        masks = {"full_attention": attention_mask, "linear_attention": recurrent}

    def is_in_document(batch: Tensor, _: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return key >= first_keys[batch, (query - cached).clamp(0, first_keys.shape[1] - 1)]

    full: Any = masks.get("full_attention")
    if not masks_in(full, 4):
        full = create_causal_mask(stack.config, embeddings, full, cache, and_mask_function=is_in_document)
        return masks | {"full_attention": full}
    lowest = torch.finfo(full.dtype if isinstance(full, Tensor) and full.is_floating_point() else stack.dtype).min
    if isinstance(full, BlockMask):
        full = torch.where(visible_in(full), 0, lowest).to(stack.dtype)
    is_earlier = torch.arange(full.shape[3], device=full.device) < first_keys[:, None, :, None].to(full.device)
    return masks | {
        "full_attention": torch.where(is_earlier, full.new_full((), lowest if full.is_floating_point() else 0), full)
    }
