"""What mamba-ssm's and causal-conv1d's functions share: other names for our arguments, `seq_idx`, and no autocast."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ssdnumba import ArgumentError, ArgumentTypeError


@contextlib.contextmanager
def in_their_names(**theirs: str) -> Iterator[None]:
    try:
        yield
    except (ArgumentError, ArgumentTypeError) as error:
        error.args = (re.sub(r"\w+", lambda word: theirs.get(word[0], word[0]), str(error)),)
        raise


def without_autocast(x: Tensor) -> Any:
    """Theirs keep the dtypes that they are given."""
    is_on = isinstance(x, Tensor) and not x.is_meta and torch.is_autocast_enabled(x.device.type)
    return torch.autocast(x.device.type, enabled=False) if is_on else contextlib.nullcontext()


def as_labels(seq_idx: Any) -> Any:
    """A tensor of any type becomes one that the kernels read."""
    return seq_idx.long() if isinstance(seq_idx, Tensor) and seq_idx.dtype != torch.int32 else seq_idx
