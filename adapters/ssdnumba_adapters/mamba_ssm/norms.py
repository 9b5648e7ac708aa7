"""mamba-ssm's gated norm, with its signature."""

from typing import Any

from torch import Tensor

from ssdnumba_adapters.torch import rmsnorm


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
