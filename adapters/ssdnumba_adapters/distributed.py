"""Context parallelism: one sequence across the ranks of a `torch.distributed` group.

Each rank finds what its tokens add to the state and how much they decay it. One all-gather
exchanges these, each rank combines those before it, and the real pass starts from the result. The
backward is the mirror image. No rank waits on a chain of others.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ssdnumba import explain
from ssdnumba.errors import ArgumentError, PlatformError
from ssdnumba.ops.scan.plan import JOIN, SSD, SSD_BACKWARD, STATES, TOTAL_DECAY
from ssdnumba.ops.scan.spec import GradientsWithDecay
from ssdnumba.runtime.call import run_call
from ssdnumba_adapters.torch import state_gradient
from ssdnumba_adapters.torch.autograd import refuse_forward_mode, refuse_second_derivative
from ssdnumba_adapters.torch.operators import Named

__all__ = ["ssd"]


def _all_gather(message: Tensor, group: Any) -> Tensor:
    gathered = message.new_empty(dist.get_world_size(group), *message.shape)
    if dist.get_backend(group) == dist.Backend.NCCL:
        dist.all_gather_into_tensor(gathered, message, group)
    else:
        dist.all_gather(list(gathered), message, group)
    return gathered


def _join(added: Tensor, logs: Tensor, start: Tensor | None = None, reverse: bool = False) -> Any:
    """The state after all segments, from what each adds, as (segment, chain, value), and its total log decay."""
    return run_call(JOIN, {"added": added, "logs": logs, "start": start, "reverse": reverse})


class _ContextParallel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Any, options: Named, *inputs: Any) -> tuple[Tensor, Tensor]:
        scan, rank = dict(zip(GradientsWithDecay._fields, inputs, strict=True)), dist.get_rank(group)
        x, initial = scan["x"], scan["initial_state"]
        shape, chains = (len(x), *x.shape[2:], scan["B"].shape[3]), len(x) * x.shape[2]
        size = math.prod(shape)
        message = x.new_empty(size + chains, dtype=torch.promote_types(x.dtype, torch.float32))
        own = scan | options | {"D": None, "z": None, "initial_state": None if rank else initial}
        run_call(STATES, own | {"final_state": message[:size].view(shape)})
        run_call(TOTAL_DECAY, own | {"log": message[size:].view(shape[:2])})
        gathered = _all_gather(message, group)
        added, logs = gathered[:, :size].unflatten(1, (chains, math.prod(shape[2:]))), gathered[:, size:]
        before = _join(added[:rank], logs[:rank]) if rank else None
        final = _join(added[rank:], logs[rank:], before).view(shape)  # now, while its inputs are in L2
        scan["initial_state"] = initial if before is None else before.view(shape)
        y, _ = run_call(SSD, scan | options | {"return_final_state": False})
        if any(ctx.needs_input_grad):
            ctx.save_for_backward(*scan.values(), logs.clone())  # a view would keep every rank's state alive
        ctx.group, ctx.options = group, options
        return y, final

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dfinal: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            refuse_second_derivative(ctx)
        *tensors, logs = ctx.saved_tensors
        scan, rank = dict(zip(GradientsWithDecay._fields, tensors, strict=True)) | ctx.options, dist.get_rank(ctx.group)
        # What this rank's outputs ask of the state that enters it, and its share of the final state's gradient.
        g = dy if scan["z"] is None else dy * torch.nn.functional.silu(scan["z"].to(dfinal.dtype))
        asked = state_gradient(scan | {"dy": g, "D": None, "z": None, "initial_state": None})
        gathered = _all_gather(torch.stack([asked, dfinal]).flatten(3).flatten(1, 2), ctx.group)
        later, at_the_end = slice(rank + 1, None), gathered[:, 1].sum(0)
        leaving = _join(gathered[later, 0], logs[later], at_the_end, reverse=True).view(dfinal.shape)
        found = run_call(SSD_BACKWARD, scan | {"dy": dy, "dfinal_state": leaving})
        if rank > 0:  # its initial state was the ranks' before it, and not the caller's
            found = found._replace(initial_state=torch.zeros_like(dfinal) if ctx.needs_input_grad[-2] else None)
        return None, None, *(getattr(found, name) for name in GradientsWithDecay._fields)

    jvp = staticmethod(refuse_forward_mode)


@torch.compiler.disable(reason="context parallelism runs its own collectives")
def ssd(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    *,
    D: Tensor | None = None,
    z: Tensor | None = None,
    dt_bias: Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    initial_state: Tensor | None = None,
    batch_invariant: bool = False,
    backend: str | None = None,
    group: Any = None,
    log_decay: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Each rank passes its consecutive segment of the tokens, and gets its y and the whole sequence's final state.

    Segments may be unequal or empty. A, D, dt_bias and `initial_state` are the same on every rank, and
    their gradients are each rank's share, to be summed. Every rank must take part in the backward.
    """
    if not dist.is_initialized():
        raise PlatformError("torch.distributed is not initialised; call init_process_group first")
    if dist.get_rank(group) < 0:
        raise ArgumentError("this process is not a member of group")
    options = {"dt_softplus": dt_softplus, "dt_limit": dt_limit, "backend": backend, "batch_invariant": batch_invariant}
    with torch.no_grad():  # bad input must fail here, before the other ranks wait for this one's message
        explain(x, dt, A, B, C, D=D, z=z, dt_bias=dt_bias, initial_state=initial_state, log_decay=log_decay, **options)
    results: tuple[Tensor, Tensor] = _ContextParallel.apply(
        group, options, x, dt, A, B, C, D, z, dt_bias, initial_state, log_decay
    )
    return results
