"""`rmsnorm`, `add_rmsnorm` and their backwards."""

from typing import Any

from ssdnumba.ops.rmsnorm.plan import (
    ADD_RMSNORM,
    ADD_RMSNORM_BACKWARD,
    RMSNORM,
    RMSNORM_BACKWARD,
    add_rmsnorm_examples,
    rmsnorm_examples,
)
from ssdnumba.ops.rmsnorm.spec import AddRMSNormGradients, RMSNormGradients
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


@public(ADD_RMSNORM, add_rmsnorm_examples)
def add_rmsnorm(
    x: Any,
    residual: Any,
    weight: Any,
    bias: Any = None,
    *,
    eps: float = 1e-5,
    total_dtype: Any = None,
    out_dtype: Any = None,
    out: Any = None,
    total: Any = None,
    backend: str | None = None,
    stream: Any = None,
) -> tuple[Any, Any]:
    """x + residual in float32, and `rmsnorm` of that total before it is rounded. Returns `(y, total)`.

    Args:
        residual: of x's shape, or None.
        total_dtype: by default the residual's, or else x's.
        out_dtype: that of y. By default x's.
        out: where to write y. `total` is the same for the total.
    """
    return run_call(ADD_RMSNORM, locals())


@public(ADD_RMSNORM_BACKWARD)
def add_rmsnorm_backward(
    dy: Any,
    total: Any,
    weight: Any,
    bias: Any = None,
    *,
    dtotal: Any = None,
    eps: float = 1e-5,
    x_dtype: Any = None,
    residual_dtype: Any = None,
    backend: str | None = None,
    stream: Any = None,
) -> AddRMSNormGradients:
    """The gradients of `add_rmsnorm`'s inputs, from its total and the gradients of y and, optionally, of that total.

    x and the residual have the same gradient. It comes in `x_dtype`, by default dy's, and with a `residual_dtype` in
    that too.
    """
    return run_call(ADD_RMSNORM_BACKWARD, locals())
