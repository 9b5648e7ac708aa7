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
from ssdnumba.ops.slices import join, summarise
from ssdnumba.problem import Options, read_options
from ssdnumba_adapters._library import operators
from ssdnumba_adapters._operators import refuse_forward_mode, refuse_second_derivative, scan, settings_of

__all__ = ["ssd"]


def _all_gather(message: Tensor, group: Any) -> Tensor:
    gathered = message.new_empty(dist.get_world_size(group), *message.shape)
    if dist.get_backend(group) == dist.Backend.NCCL:
        dist.all_gather_into_tensor(gathered, message, group)
    else:
        dist.all_gather(list(gathered), message, group)
    return gathered


class _ContextParallel(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, group: Any, options: Options, *inputs: Any) -> tuple[Tensor, Tensor]:
        *tensors, initial = inputs
        x, dt, A, B, C, _, _, dt_bias = tensors
        rank = dist.get_rank(group)
        shape, chains = (len(x), *x.shape[2:], B.shape[3]), len(x) * x.shape[2]
        size, settings = math.prod(shape), settings_of(options)
        message = x.new_empty(size + chains, dtype=torch.promote_types(x.dtype, torch.float32))
        own = {"x": x, "dt": dt, "A": A, "B": B, "C": C, "dt_bias": dt_bias, "initial_state": None if rank else initial}
        summarise(own, options, message[:size].view(shape), message[size:].view(shape[:2]))
        gathered = _all_gather(message, group)
        added, logs = gathered[:, :size].unflatten(1, (chains, math.prod(shape[2:]))), gathered[:, size:]
        before = join(added[:rank], logs[:rank]) if rank else None
        final = join(added[rank:], logs[rank:], before).view(shape)  # now, while its inputs are in L2
        start = initial if before is None else before.view(shape)
        y, _ = scan(*tensors, start, None, None, *settings, False)
        if any(ctx.needs_input_grad):
            ctx.save_for_backward(*tensors, start, logs.clone())  # a view would keep every rank's state alive
        ctx.group, ctx.settings = group, settings
        return y, final

    @staticmethod
    def backward(ctx: Any, dy: Tensor, dfinal: Tensor) -> tuple[Tensor | None, ...]:
        if torch.is_grad_enabled():
            refuse_second_derivative(ctx)
        *tensors, start, logs = ctx.saved_tensors
        rank = dist.get_rank(ctx.group)
        # What this rank's outputs ask of the state that enters it, and its share of the final state's gradient.
        x, dt, A, B, C, _, z, dt_bias = tensors
        g = dy if z is None else dy * torch.nn.functional.silu(z.to(dfinal.dtype))
        asked = operators.ssd_state_gradient(g, x, dt, A, B, C, None, None, dt_bias, None, None, None, *ctx.settings)
        gathered = _all_gather(torch.stack([asked, dfinal]).flatten(3).flatten(1, 2), ctx.group)
        later, at_the_end = slice(rank + 1, None), gathered[:, 1].sum(0)
        leaving = join(gathered[later, 0], logs[later], at_the_end, reverse=True).view(dfinal.shape)
        found = iter(operators.ssd_backward(dy, leaving, *tensors, start, None, None, *ctx.settings))
        *gradients, dstart = (None if tensor is None else next(found) for tensor in (*tensors, start))
        if rank > 0:
            dstart = torch.zeros_like(dfinal) if ctx.needs_input_grad[-1] else None
        return None, None, *gradients, dstart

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
) -> tuple[Tensor, Tensor]:
    """Each rank passes its consecutive slice of the tokens, and gets its y and the whole sequence's final state.

    Slices may be unequal or empty. A, D, dt_bias and `initial_state` are the same on every rank, and
    their gradients are each rank's share, to be summed. Every rank must take part in the backward.
    """
    if not dist.is_initialized():
        raise PlatformError("torch.distributed is not initialised; call init_process_group first")
    if dist.get_rank(group) < 0:
        raise ArgumentError("this process is not a member of group")
    options = read_options(backend, dt_softplus, dt_limit, batch_invariant)
    with torch.no_grad():  # bad input must fail here, before the other ranks wait for this one's message
        explain(x, dt, A, B, C, D=D, z=z, dt_bias=dt_bias, initial_state=initial_state, backend=backend)
    results: tuple[Tensor, Tensor] = _ContextParallel.apply(
        group, options, x, dt, A, B, C, D, z, dt_bias, initial_state
    )
    return results
