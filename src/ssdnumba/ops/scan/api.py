"""`ssd`, `ssd_backward` and `ssd_chunked`."""

import math
from typing import Any

from ssdnumba.ops.scan.examples import scan_examples
from ssdnumba.ops.scan.plan import SSD, SSD_BACKWARD, SSD_CHUNKED
from ssdnumba.ops.scan.spec import Gradients, GradientsWithDecay
from ssdnumba.plan.catalogue import public
from ssdnumba.runtime.call import run_call


@public(SSD, scan_examples)
def ssd(
    x: Any,
    dt: Any,
    A: Any,
    B: Any,
    C: Any,
    *,
    D: Any = None,
    z: Any = None,
    dt_bias: Any = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    initial_state: Any = None,
    cu_seqlens: Any = None,
    batch_invariant: bool = False,
    backend: str | None = None,
    stream: Any = None,
    return_final_state: bool = True,
    out: Any = None,
    final_state: Any = None,
    state_indices: Any = None,
    initial_state_indices: Any = None,
    checkpoint_offsets: Any = None,
    checkpoint_indices: Any = None,
    seq_idx: Any = None,
    log_decay: Any = None,
) -> tuple[Any, Any]:
    """Mamba-2's scan, on any DLPack tensors. Returns `(y, final_state)` in x's framework.

    For each head, with a state S of shape (headdim, dstate):

        dt_t = clip(softplus(dt_t + dt_bias), *dt_limit)     softplus only if `dt_softplus`
        S_t  = exp(dt_t A + log_decay_t) S_{t-1} + dt_t x_t B_t^T
        y_t  = (S_t C_t + D x_t) silu(z_t)

    Args:
        x: (batch, seqlen, nheads, headdim). `z` and `out` have this shape too.
        dt: (batch, seqlen, nheads). `log_decay` has this shape too.
        A: (nheads,). `dt_bias` has this shape too.
        B: (batch, seqlen, ngroups, dstate). `C` has this shape too.
        D: (nheads,), (nheads, headdim) or (nheads, 1).
        initial_state: (nseqs, nheads, headdim, dstate). `final_state` is a buffer of this shape.
        cu_seqlens: nseqs + 1 offsets of sequences that are packed into a batch of 1.
        batch_invariant: keep a sequence's bits the same whatever else is in the call.
        backend: "hopper", "portable" or "cpu". By default the tensors decide.
        stream: a CUDA stream or its handle. By default, the framework's current one.
        state_indices: the row of the pool `final_state` that each sequence writes. Negative marks padding.
        initial_state_indices: the row of `initial_state` that each reads. Negative starts from zero.
        checkpoint_offsets: for each sequence, after how many of its own tokens to save its state too.
        checkpoint_indices: the row of `final_state` that gets that state. Negative saves none.
        seq_idx: (batch, seqlen) integers. A document starts, from a state of zeros, wherever the value changes.
            A negative one marks padding, which gives 0. States in and out stay one for each batch row.
    """
    return run_call(SSD, locals())


@public(SSD_BACKWARD)
def ssd_backward(
    dy: Any,
    x: Any,
    dt: Any,
    A: Any,
    B: Any,
    C: Any,
    *,
    dfinal_state: Any = None,
    D: Any = None,
    z: Any = None,
    dt_bias: Any = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    initial_state: Any = None,
    cu_seqlens: Any = None,
    batch_invariant: bool = False,
    backend: str | None = None,
    stream: Any = None,
    seq_idx: Any = None,
    log_decay: Any = None,
) -> Gradients | GradientsWithDecay:
    """The gradients of `ssd`'s inputs, from those of y and, optionally, of the final state.

    It needs only the forward's inputs. The same call gives the same bits. There are nine, and a tenth with `log_decay`.
    """
    return run_call(SSD_BACKWARD, locals())


@public(SSD_CHUNKED)
def ssd_chunked(
    x: Any,
    delta: Any,
    delta_a: Any,
    B: Any,
    C: Any,
    *,
    D: Any = None,
    z: Any = None,
    initial_state: Any = None,
    out: Any = None,
    final_state: Any = None,
    backend: str | None = None,
    stream: Any = None,
) -> tuple[Any, Any]:
    """The scan on the tensors of CUTLASS's example 111. Returns `(y, final_state)`.

    Args:
        x: (batch, nheads, headdim, nchunks, chunk). `z` and `out` have this shape too.
        delta: (batch, nheads, nchunks, chunk): the step sizes, taken as they are.
        delta_a: the same shape: each token's log decay, independent of `delta`.
        B: (batch, ngroups, dstate, nchunks, chunk). `C` has this shape too.

    The other arguments are those of `ssd`.
    """
    return run_call(SSD_CHUNKED, locals())
