"""`mixer`, `mixer_backward`, `mixer_step` and `mixer_flush`."""

import math
from typing import Any

from ssdnumba.ops.mixer.examples import mixer_examples, step_examples
from ssdnumba.ops.mixer.plan import MIXER, MIXER_BACKWARD, MIXER_FLUSH, MIXER_STEP
from ssdnumba.ops.mixer.spec import MixerGradients
from ssdnumba.plan.catalogue import public
from ssdnumba.runtime.call import run_call


@public(MIXER, mixer_examples)
def mixer(
    zxbcdt: Any,
    conv_weight: Any,
    conv_bias: Any,
    A: Any,
    *,
    headdim: int,
    ngroups: int = 1,
    D: Any = None,
    dt_bias: Any = None,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    activation: str | None = "silu",
    norm_weight: Any = None,
    eps: float = 1e-5,
    group_size: int | None = None,
    norm_before_gate: bool = False,
    initial_conv_state: Any = None,
    initial_state: Any = None,
    cu_seqlens: Any = None,
    batch_invariant: bool = False,
    backend: str | None = None,
    stream: Any = None,
    return_final_state: bool = True,
    out: Any = None,
    final_conv_state: Any = None,
    final_state: Any = None,
    state_indices: Any = None,
    initial_state_indices: Any = None,
    checkpoint_offsets: Any = None,
    checkpoint_indices: Any = None,
    seq_idx: Any = None,
    mask: Any = None,
    A_is_log: bool = False,
) -> tuple[Any, Any, Any]:
    """`conv1d` of x, B and C, `ssd` with softplus, and `rmsnorm`. Returns `(y, final_conv_state, final_state)`.

    Args:
        zxbcdt: the input projection's result, (batch, seqlen, row). A row holds z and x (nheads x headdim
            each), B and C (ngroups x dstate each), and dt (nheads). y is (batch, seqlen, nheads x headdim).
        conv_weight: (channels of x, B and C, width), or with an axis of 1 between, as a depthwise `Conv1d` has
            it. `conv_bias` may be None.
        A: (nheads,). With `A_is_log` it is a layer's `A_log`, and stands for -exp(A_log).
        norm_weight: (nheads x headdim,). Without it there is no norm, and z gates the scan's output.
        group_size: of the norm. By default, the channels of one group of B.

    States, packing, documents, `mask`, pools and checkpoints are as in `conv1d` and `ssd`. One index picks a row
    of both pools.
    """
    return run_call(MIXER, locals())


@public(MIXER_BACKWARD)
def mixer_backward(
    dy: Any,
    zxbcdt: Any,
    conv_weight: Any,
    conv_bias: Any,
    A: Any,
    *,
    headdim: int,
    ngroups: int = 1,
    D: Any = None,
    dt_bias: Any = None,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    activation: str | None = "silu",
    norm_weight: Any = None,
    eps: float = 1e-5,
    group_size: int | None = None,
    norm_before_gate: bool = False,
    dfinal_conv_state: Any = None,
    dfinal_state: Any = None,
    initial_conv_state: Any = None,
    initial_state: Any = None,
    cu_seqlens: Any = None,
    batch_invariant: bool = False,
    backend: str | None = None,
    stream: Any = None,
    seq_idx: Any = None,
    mask: Any = None,
    A_is_log: bool = False,
) -> MixerGradients:
    """The gradients of `mixer`'s inputs, from those of y and, optionally, of the final states.

    It needs only the forward's inputs.
    """
    return run_call(MIXER_BACKWARD, locals())


@public(MIXER_STEP, step_examples)
def mixer_step(
    conv_state: Any,
    state: Any,
    zxbcdt: Any,
    conv_weight: Any,
    conv_bias: Any,
    A: Any,
    *,
    headdim: int,
    ngroups: int = 1,
    D: Any = None,
    dt_bias: Any = None,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    activation: str | None = "silu",
    norm_weight: Any = None,
    eps: float = 1e-5,
    group_size: int | None = None,
    norm_before_gate: bool = False,
    state_indices: Any = None,
    out: Any = None,
    backend: str | None = None,
    stream: Any = None,
    buffer: Any = None,
    accepted: Any = None,
    A_is_log: bool = False,
) -> Any:
    """One token of `mixer`, with zxbcdt as (batch, row). Updates both states in place and returns y.

    zxbcdt may also be (batch, tokens, row). More than one token needs a `buffer`, which with `accepted` is as in
    `ssd_step`. Rejected tokens leave the convolution's state too, which needs no extra length for that.
    """
    return run_call(MIXER_STEP, locals())


@public(MIXER_FLUSH)
def mixer_flush(
    conv_state: Any,
    state: Any,
    buffer: Any,
    A: Any,
    *,
    state_indices: Any = None,
    accepted: Any = None,
    backend: str | None = None,
    stream: Any = None,
    A_is_log: bool = False,
) -> None:
    """`ssd_flush`, which also takes the rejected tokens out of the convolution's state."""
    run_call(MIXER_FLUSH, locals())
