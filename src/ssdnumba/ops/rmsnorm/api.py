"""`rmsnorm` and `rmsnorm_backward`."""

from typing import Any

from ssdnumba.ops.rmsnorm.plan import RMSNORM, RMSNORM_BACKWARD, rmsnorm_examples
from ssdnumba.ops.rmsnorm.spec import RMSNormGradients
from ssdnumba.plan.catalogue import public
from ssdnumba.runtime.call import run_call


@public(RMSNORM, rmsnorm_examples)
def rmsnorm(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    z: Any = None,
    eps: float = 1e-5,
    group_size: int | None = None,
    norm_before_gate: bool = False,
    out: Any = None,
    backend: str | None = None,
    stream: Any = None,
) -> Any:
    """x / sqrt(mean(x^2) + eps) weight + bias over each `group_size` channels, in float32 and rounded once.

    Args:
        x: any leading axes, then the channels. `z` and `out` have this shape too.
        weight: (channels,). `bias` has this shape too.
        z: silu(z) multiplies x first, or with `norm_before_gate` the result.
        group_size: by default, all channels.
    """
    return run_call(RMSNORM, locals())


@public(RMSNORM_BACKWARD)
def rmsnorm_backward(
    dy: Any,
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    z: Any = None,
    eps: float = 1e-5,
    group_size: int | None = None,
    norm_before_gate: bool = False,
    backend: str | None = None,
    stream: Any = None,
) -> RMSNormGradients:
    """The gradients of `rmsnorm`'s inputs, from that of y."""
    return run_call(RMSNORM_BACKWARD, locals())
