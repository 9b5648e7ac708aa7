"""ssdnumba for PyTorch: autograd, autocast, `torch.compile` and CUDA graphs."""

import math
from collections.abc import Callable
from typing import Any

from torch import Tensor

import ssdnumba
from ssdnumba.ops.scan.plan import SSD_SNAPSHOTS, STATE_GRADIENT, STATES
from ssdnumba_adapters.torch.eager import Entry, for_torch
from ssdnumba_adapters.torch.operators import Operator
from ssdnumba_adapters.torch.pool import MixerPool

__all__ = [
    "MixerPool",
    "add_rmsnorm",
    "conv1d",
    "conv1d_step",
    "mamba3",
    "mamba3_step",
    "mixer",
    "mixer_flush",
    "mixer_step",
    "rmsnorm",
    "ssd",
    "ssd_flush",
    "ssd_snapshots",
    "ssd_step",
    "step_buffer",
]

ssd: Callable[..., tuple[Any, Any]] = for_torch(ssdnumba.ssd, "save_states")
ssd_step = for_torch(ssdnumba.ssd_step)
conv1d = for_torch(ssdnumba.conv1d)
conv1d_step = for_torch(ssdnumba.conv1d_step)
rmsnorm = for_torch(ssdnumba.rmsnorm)
add_rmsnorm: Callable[..., tuple[Any, Any]] = for_torch(ssdnumba.add_rmsnorm, "save_rounded")
mixer: Callable[..., tuple[Any, Any, Any]] = for_torch(ssdnumba.mixer, "save_states")
mixer_step = for_torch(ssdnumba.mixer_step)
mamba3: Callable[..., tuple[Any, Any]] = for_torch(ssdnumba.mamba3)
mamba3_step = for_torch(ssdnumba.mamba3_step)
ssd_flush = for_torch(ssdnumba.ssd_flush)
mixer_flush = for_torch(ssdnumba.mixer_flush)
step_buffer = ssdnumba.step_buffer  # it only allocates, so it needs no operator

_snapshots = Entry(SSD_SNAPSHOTS, writing=None)
state_gradient = Operator("ssd_state_gradient", STATE_GRADIENT).with_derivative()  # for context parallelism
Operator("ssd_states", STATES).with_derivative()  # programs in format version 1 name it


def ssd_snapshots(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    snapshot_offsets: Tensor,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    initial_state: Tensor | None = None,
    seq_idx: Tensor | None = None,
    log_decay: Tensor | None = None,
    backend: str | None = None,
    stream: Any = None,
    return_final_state: bool = True,
) -> Any:
    """`ssd` on a batch of 1, with states from inside it. Returns `(y, final_state, snapshots)`.

    `snapshot_offsets` cut the tokens into spans, as `cu_seqlens` would, but reset nothing. Each span's snapshot
    is the state after its last token, or zeros if it is empty. No gradient flows through the snapshots.
    """
    return _snapshots({
        "x": x, "dt": dt, "A": A, "B": B, "C": C, "snapshot_offsets": snapshot_offsets, "D": D, "z": z,
        "dt_bias": dt_bias, "dt_softplus": dt_softplus, "dt_limit": dt_limit, "initial_state": initial_state,
        "seq_idx": seq_idx, "log_decay": log_decay, "backend": backend, "stream": stream,
        "return_final_state": return_final_state,
    })  # fmt: skip
