"""`conv1d`, `conv1d_backward` and `conv1d_step`."""

from typing import Any

from ssdnumba.ops.conv1d.plan import CONV1D, CONV1D_BACKWARD, CONV1D_STEP, conv1d_examples
from ssdnumba.ops.conv1d.spec import Conv1dGradients
from ssdnumba.plan.catalogue import public
from ssdnumba.runtime.call import run_call


@public(CONV1D, conv1d_examples)
def conv1d(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    activation: str | None = None,
    initial_state: Any = None,
    cu_seqlens: Any = None,
    return_final_state: bool = True,
    out: Any = None,
    final_state: Any = None,
    state_indices: Any = None,
    initial_state_indices: Any = None,
    checkpoint_offsets: Any = None,
    checkpoint_indices: Any = None,
    backend: str | None = None,
    stream: Any = None,
    seq_idx: Any = None,
    mask: Any = None,
) -> tuple[Any, Any]:
    """The causal depthwise convolution, in float32 and rounded once. Returns `(y, final_state)`.

        y_t = activation(bias + sum over k of weight[:, k] x_(t - width + 1 + k))

    Args:
        x: (batch, seqlen, channels). `out` has this shape too.
        weight: (channels, width), with a width of 2 to 4. `bias` is (channels,).
        activation: "silu" or None.
        initial_state: (nseqs, channels, length): the last `length >= width - 1` inputs, oldest first.
        final_state: a buffer like it. A new one has x's dtype and a length of `width - 1`.
        mask: (batch, seqlen) floats that multiply y. Unlike padding, a masked token is still an input of the next.

    Packing, documents, pools and checkpoints are as in `ssd`. No tap reaches into another sequence.
    """
    return run_call(CONV1D, locals())


@public(CONV1D_BACKWARD)
def conv1d_backward(
    dy: Any,
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    dfinal_state: Any = None,
    activation: str | None = None,
    initial_state: Any = None,
    cu_seqlens: Any = None,
    backend: str | None = None,
    stream: Any = None,
    seq_idx: Any = None,
    mask: Any = None,
) -> Conv1dGradients:
    """The gradients of `conv1d`'s inputs, from those of y and, optionally, of the final state."""
    return run_call(CONV1D_BACKWARD, locals())


@public(CONV1D_STEP)
def conv1d_step(
    state: Any,
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    activation: str | None = None,
    state_indices: Any = None,
    out: Any = None,
    backend: str | None = None,
    stream: Any = None,
) -> Any:
    """One token of `conv1d`, with x as (batch, channels). Updates `state` in place and returns y.

    `state_indices` gives each token's row of a pool. Negative marks padding: no state changes, and y is 0.
    """
    return run_call(CONV1D_STEP, locals())
