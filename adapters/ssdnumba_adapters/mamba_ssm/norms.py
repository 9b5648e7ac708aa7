"""mamba-ssm's norms, with their signatures."""

from typing import Any

import torch
from torch import Tensor

from ssdnumba import ArgumentError
from ssdnumba_adapters.torch import add_rmsnorm, rmsnorm


def rmsnorm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    z: Tensor | None = None,
    eps: float = 1e-6,
    group_size: int | None = None,
    norm_before_gate: bool = True,
) -> Any:
    return rmsnorm(x, weight, bias, z=z, eps=eps, group_size=group_size, norm_before_gate=norm_before_gate)


class NotComputedError(ArgumentError):
    """For what mamba-ssm's norm does and ours does not."""


def layer_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    is_rms_norm: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    """Returns y, or with `prenorm` `(y, x + residual)`. It needs `is_rms_norm`, and has no dropout or second branch."""
    if not is_rms_norm:
        raise NotComputedError("is_rms_norm is False, but ssdnumba's norm subtracts no mean")
    for name, given in (("x1", x1), ("weight1", weight1), ("bias1", bias1), ("rowscale", rowscale)):
        if given is not None:
            raise NotComputedError(f"{name} is given, but ssdnumba's norm has none")
    if dropout_p or return_dropout_mask:
        raise NotComputedError(
            f"{'dropout_p' if dropout_p else 'return_dropout_mask'} is set, but ssdnumba's norm has no dropout"
        )
    widens = residual is None and residual_in_fp32 and x.itemsize < 4
    if residual is None and not (widens and prenorm):
        y = rmsnorm(x, weight, bias, eps=eps)
        return (y, x) if prenorm else y
    is_wider = x.dtype == torch.bfloat16 and (residual is None or residual.dtype == torch.float32)
    total_dtype = "float32" if widens else None
    y, total = add_rmsnorm(x, residual, weight, bias, eps=eps, total_dtype=total_dtype, save_rounded=is_wider)
    return (y, total) if prenorm else y


def rms_norm_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None = None,
    x1: Tensor | None = None,
    weight1: Tensor | None = None,
    bias1: Tensor | None = None,
    eps: float = 1e-6,
    dropout_p: float = 0.0,
    rowscale: Tensor | None = None,
    prenorm: bool = False,
    residual_in_fp32: bool = False,
    return_dropout_mask: bool = False,
) -> Any:
    return layer_norm_fn(
        x, weight, bias, residual, x1, weight1, bias1, eps, dropout_p, rowscale, prenorm, residual_in_fp32,
        is_rms_norm=True, return_dropout_mask=return_dropout_mask,
    )  # fmt: skip
