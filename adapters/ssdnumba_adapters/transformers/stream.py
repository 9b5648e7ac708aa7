"""Stands in for the hidden states in a block's own code, and puts off each sum until the norm that reads it.

It has only what the blocks use. Code that does more with it raises, which the check of a tiny model finds.
"""

from typing import Any

import torch
from torch import Tensor

from ssdnumba_adapters.torch import add_rmsnorm, rmsnorm

_NARROW = torch.bfloat16, torch.float16


def normalise(x: Tensor, weight: Tensor, eps: float, dtype: torch.dtype) -> Any:
    if dtype == x.dtype:
        return rmsnorm(x, weight, eps=eps)
    # Only the backward reads this total, and bfloat16 has float32's range.
    total_dtype = "bfloat16" if dtype == torch.bfloat16 else None
    return add_rmsnorm(x, None, weight, eps=eps, total_dtype=total_dtype, out_dtype=dtype)[0]


class StandIn:
    dtype: torch.dtype

    def as_tensor(self) -> Tensor:
        raise NotImplementedError

    def normalised(self, weight: Tensor, eps: float, dtype: torch.dtype) -> Any:
        raise NotImplementedError

    def __add__(self, branch: Any) -> Any:
        total = self.as_tensor()
        can_wait = (
            type(branch) is Tensor
            and (branch.dtype == total.dtype or (total.dtype == torch.float32 and branch.dtype in _NARROW))
            and branch.shape == total.shape
        )
        return Stream(total, branch) if can_wait else total + branch

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        """`torch.compile` brings `+` here, with its operands in either order."""
        if function.__name__ not in ("add", "__add__", "__radd__") or keywords:
            return NotImplemented
        first, second = arguments
        return first.__add__(second) if isinstance(first, StandIn) else second.__add__(first)


class Stream(StandIn):
    """`total + branch`."""

    def __init__(self, total: Tensor, branch: Tensor | None = None) -> None:
        self.total, self.branch = total, branch
        self.dtype = total.dtype

    def to(self, dtype: torch.dtype) -> StandIn:
        return self if dtype == self.dtype else Cast(self, dtype)

    def as_tensor(self) -> Tensor:
        if self.branch is not None:
            self.total, self.branch = self.total + self.branch, None
        return self.total

    def normalised(self, weight: Tensor, eps: float, dtype: torch.dtype) -> Any:
        branch = self.branch
        if branch is None:
            return normalise(self.total, weight, eps, dtype)
        y, self.total = add_rmsnorm(
            branch, self.total, weight, eps=eps, out_dtype=None if dtype == branch.dtype else dtype,
            save_rounded=dtype == torch.bfloat16 and self.dtype == torch.float32,
        )  # fmt: skip
        self.branch = None
        return y


class Cast(StandIn):
    """A stream in another dtype. A norm reads it as it was."""

    def __init__(self, stream: Stream, dtype: torch.dtype) -> None:
        self.stream, self.dtype = stream, dtype

    def as_tensor(self) -> Tensor:
        return self.stream.as_tensor().to(self.dtype)

    def normalised(self, weight: Tensor, eps: float, dtype: torch.dtype) -> Any:
        return self.stream.normalised(weight, eps, dtype)


def as_tensor(hidden: Any) -> Any:
    return hidden.as_tensor() if type(hidden) is Stream else hidden
