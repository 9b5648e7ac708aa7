"""`mamba3`, `mamba3_backward` and `mamba3_step`."""

from typing import Any

from ssdnumba.ops.mamba3.examples import mamba3_examples
from ssdnumba.ops.mamba3.plan import MAMBA3, MAMBA3_BACKWARD, MAMBA3_STEP
from ssdnumba.ops.mamba3.spec import Mamba3Gradients, Mamba3State
from ssdnumba.plan.catalogue import public
from ssdnumba.runtime.call import run_call


@public(MAMBA3, mamba3_examples)
def mamba3(
    x: Any,
    dt: Any,
    log_decay: Any,
    B: Any,
    C: Any,
    trap: Any,
    angles: Any,
    *,
    B_bias: Any = None,
    C_bias: Any = None,
    D: Any = None,
    z: Any = None,
    initial_state: tuple[Any, Any, Any, Any] | None = None,
    cu_seqlens: Any = None,
    return_final_state: bool = True,
    batch_invariant: bool = False,
    backend: str | None = None,
    stream: Any = None,
) -> tuple[Any, Mamba3State | None]:
    """Mamba-3's scan with a single input and output, on any DLPack tensors. Returns `(y, final_state)`.

    For each head, with l = sigmoid(trap) and a state S of shape (headdim, dstate):

        phi_t = phi_{t-1} + dt_t pi tanh(angles_t)
        q_t   = Rot(phi_t) (C_t + C_bias),    k_t = Rot(phi_t) (B_t + B_bias)
        S_t   = exp(log_decay_t) (S_{t-1} + (1 - l_t) dt_t x_{t-1} k_{t-1}^T) + l_t dt_t x_t k_t^T
        y_t   = (S_t q_t + D x_t) silu(z_t)

    Rot turns the channels 2i and 2i + 1 by angle i, and leaves those past the last angle alone.

    Args:
        dt: (batch, seqlen, nheads), taken as it is. `log_decay` and `trap` have this shape too.
        angles: (batch, seqlen, nheads or 1, nangles), with at most dstate / 2.
        B_bias: (nheads, dstate). `C_bias` has this shape too.
        initial_state: a `Mamba3State`, or any tuple of its four tensors.

    The other arguments are those of `ssd`.
    """
    return run_call(MAMBA3, locals())


@public(MAMBA3_BACKWARD)
def mamba3_backward(
    dy: Any,
    x: Any,
    dt: Any,
    log_decay: Any,
    B: Any,
    C: Any,
    trap: Any,
    angles: Any,
    *,
    dfinal_state: tuple[Any, Any, Any, Any] | None = None,
    B_bias: Any = None,
    C_bias: Any = None,
    D: Any = None,
    z: Any = None,
    initial_state: tuple[Any, Any, Any, Any] | None = None,
    cu_seqlens: Any = None,
    batch_invariant: bool = False,
    backend: str | None = None,
    stream: Any = None,
) -> Mamba3Gradients:
    """The gradients of `mamba3`'s inputs, from those of y and of any of the four final states. The rest are None.

    It needs only the forward's inputs. The same call gives the same bits.
    """
    return run_call(MAMBA3_BACKWARD, locals())


@public(MAMBA3_STEP)
def mamba3_step(
    state: tuple[Any, Any, Any, Any],
    x: Any,
    dt: Any,
    log_decay: Any,
    B: Any,
    C: Any,
    trap: Any,
    angles: Any,
    *,
    B_bias: Any = None,
    C_bias: Any = None,
    D: Any = None,
    z: Any = None,
    state_indices: Any = None,
    out: Any = None,
    backend: str | None = None,
    stream: Any = None,
) -> Any:
    """One token of `mamba3`, computed in float32. Updates the four tensors of `state` in place and returns y.

    The tensors are those of `mamba3` without the axis seqlen.

    Args:
        state_indices: each token's row of `state`, which is then a pool. Negative marks padding: y is 0.
    """
    return run_call(MAMBA3_STEP, locals())
