"""Registers the `ssdnumba::` operators with PyTorch.

They are defined through `Library`, whose dispatch costs a third of `custom_op`'s.
"""

from typing import Any

import torch
from torch import Tensor

from ssdnumba.errors import PlatformError
from ssdnumba.ops.backward import BACKWARD
from ssdnumba.ops.call import Operation, run_call
from ssdnumba.ops.ssd import FORWARD
from ssdnumba.ops.states import STATE_GRADIENT, STATES
from ssdnumba.ops.step import STEP
from ssdnumba.problem import DIFFERENTIABLE, Options, gradient_name, read_options

# `log_decay` is added to dt A. The mamba-ssm adapter resets states with it.
SCAN_TENSORS = (*DIFFERENTIABLE, "cu_seqlens", "log_decay")
STEP_TENSORS = ("x", "dt", "A", "B", "C", "D", "z", "dt_bias", "state_indices")
_REQUIRED = ("x", "dt", "A", "B", "C")
_OPTIONS = "bool dt_softplus, float dt_min, float dt_max, str? backend"
_PLAIN_TYPES = {Tensor, torch.nn.Parameter, type(None)}

_library = torch.library.Library("ssdnumba", "DEF")


def _declare(names: tuple[str, ...]) -> str:
    return ", ".join(f"Tensor {name}" if name in _REQUIRED else f"Tensor? {name}" for name in names)


def _register(schema: str, real: Any, fake: Any) -> None:
    name = schema.partition("(")[0]
    _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"ssdnumba::{name}", fake, lib=_library)


def settings_of(options: Options) -> tuple[Any, ...]:
    """What follows the tensors in a scan's schema."""
    return options.softplus, *options.limits, options.backend, options.batch_invariant


def _run(
    operation: Operation, names: tuple[str, ...], arguments: tuple[Any, ...], **more: Tensor | None
) -> dict[str, Any]:
    """`arguments` are the named tensors, then the options."""
    softplus, lower, upper, backend, *rest = arguments[len(names) :]
    options = read_options(backend, softplus, (lower, upper), *rest)
    return run_call(operation, dict(zip(names, arguments, strict=False)) | more, options, None)


def is_untraced(*arguments: Any) -> bool:
    """Whether nothing watches operators. A call may then skip the dispatcher, which costs more than our own code."""
    return not (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._are_functorch_transforms_active()
        or torch._C._get_tracing_state()
        or torch.overrides.has_torch_function(arguments)
        or not _PLAIN_TYPES.issuperset(map(type, arguments))
        or arguments[0].is_meta
    )


def _absent(x: Tensor) -> Tensor:
    """An operator cannot return None."""
    return x.new_empty(0)


def _fake_state(*arguments: Any) -> Tensor:
    given = dict(zip(SCAN_TENSORS, arguments, strict=False))
    x, offsets = given["x"], given["cu_seqlens"]
    shape = x.shape[0] if offsets is None else offsets.shape[0] - 1, *x.shape[2:], given["B"].shape[-1]
    return torch.empty(shape, dtype=torch.promote_types(x.dtype, torch.float32), device=x.device)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    results = _run(FORWARD, SCAN_TENSORS, arguments)
    return results["out"], results["final_state"] if arguments[-1] else _absent(arguments[0])


def _fake_forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    x = arguments[0]
    return x.new_empty(x.shape), _fake_state(*arguments) if arguments[-1] else _absent(x)


def _backward(dy: Tensor, dfinal_state: Tensor | None, *arguments: Any) -> list[Tensor]:
    results = _run(BACKWARD, SCAN_TENSORS, arguments, dy=dy, dfinal_state=dfinal_state)
    return [results[name] for name in map(gradient_name, DIFFERENTIABLE) if name in results]


def _fake_backward(dy: Tensor, dfinal_state: Tensor | None, *arguments: Any) -> list[Tensor]:
    return [tensor.new_empty(tensor.shape) for tensor in arguments[: len(DIFFERENTIABLE)] if tensor is not None]


def _forward_into(
    out: Tensor, final_state: Tensor | None, rows: Tensor | None, initial_rows: Tensor | None, *arguments: Any
) -> None:
    written = {"out": out, "final_state": final_state}
    _run(FORWARD, SCAN_TENSORS, (*arguments, False), **written, state_indices=rows, initial_state_indices=initial_rows)
    torch.autograd.graph.increment_version([out] if final_state is None else [out, final_state])


def _step(state: Tensor, out: Tensor, *arguments: Any) -> None:
    _run(STEP, STEP_TENSORS, arguments, state=state, out=out)
    torch.autograd.graph.increment_version([state, out])


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[: len(SCAN_TENSORS)])
    *ctx.options, ctx.has_final_state = inputs[len(SCAN_TENSORS) :]
    ctx.set_materialize_grads(False)
    if not ctx.has_final_state:
        ctx.mark_non_differentiable(output[1])


def _differentiate(ctx: Any, dy: Tensor | None, dfinal_state: Tensor | None) -> tuple[Tensor | None, ...]:
    tensors = ctx.saved_tensors
    dy = tensors[0].new_zeros(()).expand_as(tensors[0]) if dy is None else dy
    dfinal_state = dfinal_state if ctx.has_final_state else None
    is_direct = not torch.is_grad_enabled() and is_untraced(dy, dfinal_state, *tensors)
    found = iter((_backward if is_direct else operators.ssd_backward)(dy, dfinal_state, *tensors, *ctx.options))
    gradients = [None if tensor is None else next(found) for tensor in tensors[: len(DIFFERENTIABLE)]]
    return *gradients, *[None] * (len(SCAN_TENSORS) - len(DIFFERENTIABLE) + len(ctx.options) + 1)


class _UntracedScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        results = _forward(*arguments)
        _save_inputs(ctx, arguments, results)
        return results

    backward = staticmethod(_differentiate)


def scan(*arguments: Any) -> Any:
    """`operators.ssd`, or its rules without the dispatcher."""
    return (_UntracedScan.apply if is_untraced(*arguments[: len(SCAN_TENSORS)]) else operators.ssd)(*arguments)


def refuse_second_derivative(*_: Any) -> None:
    raise PlatformError("ssd has no second derivative: its backward is a kernel that cannot be differentiated again")


_SCAN = f"{_declare(SCAN_TENSORS)}, {_OPTIONS}, bool batch_invariant"
_register(f"ssd({_SCAN}, bool return_final_state) -> (Tensor, Tensor)", _forward, _fake_forward)
_register(f"ssd_backward(Tensor dy, Tensor? dfinal_state, {_SCAN}) -> Tensor[]", _backward, _fake_backward)
_register(
    f"ssd_states({_SCAN}) -> Tensor",
    lambda *arguments: _run(STATES, SCAN_TENSORS, arguments)["final_state"],
    _fake_state,
)
_register(
    f"ssd_state_gradient(Tensor dy, {_SCAN}) -> Tensor",
    lambda dy, *arguments: _run(STATE_GRADIENT, SCAN_TENSORS, arguments, dy=dy)["dinitial_state"],
    lambda dy, *arguments: _fake_state(*arguments),
)
_register(
    "ssd_into(Tensor(a!) out, Tensor(b!)? final_state, Tensor? state_indices, Tensor? initial_state_indices,"
    f" {_SCAN}) -> ()",
    _forward_into,
    lambda *_: None,
)
_register(
    f"ssd_step(Tensor(a!) state, Tensor(b!) out, {_declare(STEP_TENSORS)}, {_OPTIONS}) -> ()", _step, lambda *_: None
)
torch.library.register_autograd("ssdnumba::ssd", _differentiate, setup_context=_save_inputs, lib=_library)
torch.library.register_autograd("ssdnumba::ssd_backward", refuse_second_derivative, lib=_library)

operators: Any = torch.ops.ssdnumba
