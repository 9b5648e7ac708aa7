"""ssdnumba for PyTorch: autograd, autocast, `torch.compile` and CUDA graphs."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import ssdnumba
from ssdnumba.errors import ArgumentError, ArgumentTypeError
from ssdnumba.problem import read_options
from ssdnumba.runtime.frameworks import stream_handle
from ssdnumba.runtime.torch_framework import torch_stream
from ssdnumba_adapters._library import is_unwatched, naming_subclasses, operators
from ssdnumba_adapters._operators import SCAN_TENSORS, STEP_TENSORS, scan, settings_of

__all__ = ["ssd", "ssd_step"]

Indices = Tensor | Sequence[int] | None


def _require_tensors(**tensors: Any) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor) and (tensor is not None or name in ("state", "x", "dt", "A", "B", "C")):
            raise ArgumentTypeError(f"{name} is a {type(tensor).__name__}; a torch tensor is needed")


def _as_tensor(indices: Indices) -> Tensor | None:
    """What is on the host is copied, since a data loader may refill it before the backward."""
    if isinstance(indices, Tensor):
        return indices.clone() if indices.is_cpu else indices
    if isinstance(indices, Sequence) and not indices:
        return torch.empty(0, dtype=torch.int64, device="cpu")
    return None if indices is None else torch.as_tensor(indices, device="cpu").clone()


def _autocast(*tensors: Any) -> tuple[Any, ...]:
    """Like a matrix product's operands. The step sizes, the decay and the state keep their precision."""
    device = tensors[0].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return tensors
    dtype = torch.get_autocast_dtype(device)
    return tuple(tensor if tensor is None or tensor.dtype == torch.float64 else tensor.to(dtype) for tensor in tensors)


def _on(stream: Any, x: Tensor, *others: Tensor | None) -> Any:
    if stream is None or not x.is_cuda:
        return contextlib.nullcontext()
    if not isinstance(stream, torch.cuda.Stream):
        stream = torch_stream(stream_handle(stream), x.device)
    stream.wait_stream(torch.cuda.current_stream(x.device))
    for tensor in (x, *others):
        if tensor is not None and tensor.is_cuda:
            tensor.record_stream(stream)  # or its memory may be reused while we read it
    return torch.cuda.stream(stream)


def _refuse_gradients(why: str, *tensors: Tensor | None) -> None:
    if torch.is_grad_enabled() and any(isinstance(tensor, Tensor) and tensor.requires_grad for tensor in tensors):
        raise ArgumentError(
            f"an input requires a gradient, but {why} is not differentiable; call it under torch.no_grad()"
        )


def _count(x: Tensor, offsets: Tensor | None) -> int:
    """Of the sequences."""
    return x.shape[0] if offsets is None else offsets.shape[0] - 1


def _rows_of(pool: Tensor | None, rows: Tensor, nseqs: int) -> Tensor:
    if pool is None:
        raise ArgumentError("initial_state_indices is given, so initial_state is needed: the pool that it points into")
    if rows.is_cpu and not torch.compiler.is_compiling() and bool((rows >= len(pool)).any()):
        raise ArgumentError(
            f"initial_state_indices holds {int(rows.max())}, but initial_state has only {len(pool)} rows"
        )
    if rows.shape != (nseqs,):
        raise ArgumentError(f"initial_state_indices has shape {tuple(rows.shape)}; (nseqs) = ({nseqs},) is needed")
    if rows.dtype not in (torch.int32, torch.int64):
        raise ArgumentTypeError(f"initial_state_indices has dtype {rows.dtype}; int32 or int64 is needed")
    if rows.is_cpu and pool.is_cuda and not torch.compiler.is_compiling():
        rows = rows.pin_memory()
    rows = rows.to(pool.device, non_blocking=rows.is_cpu)
    is_real = (rows >= 0) & (rows < len(pool))
    return torch.where(is_real[:, None, None, None], pool[torch.where(is_real, rows, 0)], 0)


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
    cu_seqlens: Indices = None,
    batch_invariant: bool = False,
    backend: str | None = None,
    stream: Any = None,
    return_final_state: bool = True,
    out: Tensor | None = None,
    final_state: Tensor | None = None,
    state_indices: Indices = None,
    initial_state_indices: Indices = None,
) -> tuple[Tensor, Tensor | None]:
    """`ssdnumba.ssd` as an operator. It is differentiable unless it writes into `out`, `final_state` or a pool."""
    _require_tensors(x=x, dt=dt, A=A, B=B, C=C, D=D, z=z, dt_bias=dt_bias)
    _require_tensors(initial_state=initial_state, out=out, final_state=final_state)
    settings = settings_of(read_options(backend, dt_softplus, dt_limit, batch_invariant))
    offsets, rows, initial_rows = _as_tensor(cu_seqlens), _as_tensor(state_indices), _as_tensor(initial_state_indices)
    with _on(stream, x, dt, A, B, C, D, z, dt_bias, initial_state, out, final_state, offsets, rows, initial_rows):
        x, B, C, z = _autocast(x, B, C, z)
        inputs = x, dt, A, B, C, D, z, dt_bias
        if out is None and final_state is None and rows is None:
            start = initial_state if initial_rows is None else _rows_of(initial_state, initial_rows, _count(x, offsets))
            y, state = scan(*inputs, start, offsets, None, *settings, bool(return_final_state))
            return y, state if return_final_state else None

        _refuse_gradients(
            "a call that writes into out, final_state or a pool", *inputs, initial_state, out, final_state
        )
        out = x.new_empty(x.shape) if out is None else out
        if final_state is None and rows is None and return_final_state:
            shape = _count(x, offsets), *x.shape[2:], B.shape[-1]
            final_state = x.new_empty(shape, dtype=torch.promote_types(x.dtype, torch.float32))
        tensors = out, final_state, rows, initial_rows, *inputs, initial_state, offsets, None
        with naming_subclasses(
            ("out", "final_state", "state_indices", "initial_state_indices", *SCAN_TENSORS), tensors
        ):
            operators.ssd_into(*tensors, *settings)
        return out, final_state if return_final_state else None


def ssd_step(
    state: Tensor,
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
    state_indices: Indices = None,
    out: Tensor | None = None,
    backend: str | None = None,
    stream: Any = None,
) -> Tensor:
    """`ssdnumba.ssd_step` as an operator, which mutates `state`. It is not differentiable."""
    if type(x) is Tensor and is_unwatched((x, state)):
        try:
            y: Tensor = ssdnumba.ssd_step(
                state, x, dt, A, B, C, D=D, z=z, dt_bias=dt_bias, dt_softplus=dt_softplus, dt_limit=dt_limit,
                state_indices=state_indices, out=out, backend=backend, stream=stream,
            )  # fmt: skip
        except ArgumentError:  # the core refuses gradients too, but its advice is to use this adapter
            _refuse_gradients("ssd_step", state, x, dt, A, B, C, D, z, dt_bias, out)
            raise
        return y
    _require_tensors(state=state, x=x, dt=dt, A=A, B=B, C=C, D=D, z=z, dt_bias=dt_bias, out=out)
    _refuse_gradients("ssd_step", state, x, dt, A, B, C, D, z, dt_bias, out)
    options = read_options(backend, dt_softplus, dt_limit)
    inputs = x, dt, A, B, C, D, z, dt_bias, _as_tensor(state_indices)
    with _on(stream, *inputs, state, out), naming_subclasses(("state", "out", *STEP_TENSORS), (state, out, *inputs)):
        out = x.new_empty(x.shape) if out is None else out
        operators.ssd_step(state, out, *inputs, options.softplus, *options.limits, backend)
    return out
