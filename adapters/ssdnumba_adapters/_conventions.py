"""What mamba-ssm's and causal-conv1d's functions share: `seq_idx`, and other names for our arguments."""

import contextlib
import re
from collections.abc import Iterator

import torch
from torch import Tensor

from ssdnumba.errors import ArgumentError, ArgumentTypeError

_FORGETS = -1000.0  # a log decay whose exp is 0 in float64 too, and which sums can still hold


@contextlib.contextmanager
def in_their_names(**theirs: str) -> Iterator[None]:
    try:
        yield
    except (ArgumentError, ArgumentTypeError) as error:
        error.args = (re.sub(r"\w+", lambda word: theirs.get(word[0], word[0]), str(error)),)
        raise


def resets_of(seq_idx: Tensor | None, x: Tensor) -> Tensor | None:
    """An extra log decay, as (batch, seqlen), that erases the state wherever the index changes.

    The host then need not know how many sequences there are, so it does not wait.
    """
    if seq_idx is None:
        return None
    if not isinstance(seq_idx, Tensor):
        raise ArgumentTypeError(f"seq_idx is a {type(seq_idx).__name__}; a torch tensor is needed")
    if seq_idx.shape != x.shape[:2]:
        raise ArgumentError(
            f"seq_idx has shape {tuple(seq_idx.shape)}; (batch, seqlen) = {tuple(x.shape[:2])} is needed"
        )
    return (seq_idx != torch.cat([seq_idx[:, :1], seq_idx[:, :-1]], 1)).float() * _FORGETS


def marks_of(seq_idx: Tensor | None, x: Tensor) -> dict[str, Tensor | None]:
    """For a convolution, which gives 0 where the index is negative."""
    return {} if seq_idx is None else {"resets": resets_of(seq_idx, x), "mask": (seq_idx >= 0).float()}
