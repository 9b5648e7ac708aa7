"""The scan's `ssdnumba::` operators, and their derivatives."""

from typing import Any

import torch
from torch import Tensor

from ssdnumba.errors import ArgumentError, PlatformError
from ssdnumba.ops.backward import BACKWARD
from ssdnumba.ops.call import Operation, outside_torch_compile, run_call
from ssdnumba.ops.ssd import FORWARD
from ssdnumba.ops.states import STATE_GRADIENT, STATES
from ssdnumba.ops.step import STEP
from ssdnumba.problem import DIFFERENTIABLE, Options, gradient_name, read_options
from ssdnumba_adapters._library import in_transform, is_unwatched, naming_subclasses, operators, register

# `log_decay` is added to dt A. The mamba-ssm adapter resets states with it.
SCAN_TENSORS = (*DIFFERENTIABLE, "cu_seqlens", "log_decay")
STEP_TENSORS = ("x", "dt", "A", "B", "C", "D", "z", "dt_bias", "state_indices")
_REQUIRED = ("x", "dt", "A", "B", "C")
_OPTIONS = "bool dt_softplus, float dt_min, float dt_max, str? backend"


def _declare(names: tuple[str, ...]) -> str:
    return ", ".join(f"Tensor {name}" if name in _REQUIRED else f"Tensor? {name}" for name in names)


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


def _gradients(dy: Tensor, dfinal_state: Tensor | None, *arguments: Any) -> tuple[Tensor | None, ...]:
    results = _run(BACKWARD, SCAN_TENSORS, arguments, dy=dy, dfinal_state=dfinal_state)
    return tuple(results.get(gradient_name(name)) for name in DIFFERENTIABLE)


def _fake_gradients(dy: Tensor, dfinal_state: Tensor | None, *arguments: Any) -> tuple[Tensor | None, ...]:
    return tuple(
        None if tensor is None else tensor.new_empty(tensor.shape) for tensor in arguments[: len(DIFFERENTIABLE)]
    )


def _as_list(function: Any) -> Any:
    return lambda *arguments: [gradient for gradient in function(*arguments) if gradient is not None]


def _as_tuple(function: Any) -> Any:
    """`is_grads_batched` cannot take a list from an operator."""
    return lambda dy, *rest: tuple(_absent(dy) if gradient is None else gradient for gradient in function(dy, *rest))


def _forward_into(
    out: Tensor, final_state: Tensor | None, rows: Tensor | None, initial_rows: Tensor | None, *arguments: Any
) -> None:
    written = {"out": out, "final_state": final_state}
    _run(FORWARD, SCAN_TENSORS, (*arguments, False), **written, state_indices=rows, initial_state_indices=initial_rows)


def _step(state: Tensor, out: Tensor, *arguments: Any) -> None:
    _run(STEP, STEP_TENSORS, arguments, state=state, out=out)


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
    arguments: Any = dy, dfinal_state, *tensors, *ctx.options
    if not torch.is_grad_enabled() and is_unwatched((dy, dfinal_state, *tensors)) and _have_memory(dy, dfinal_state):
        found = _gradients(*arguments)
    else:
        with naming_subclasses(("the gradient of y", "the gradient of the final state"), arguments):
            found = _Gradients.apply(*arguments) if in_transform() else operators.ssd_gradients(*arguments)
    gradients = [None if tensor is None else gradient for tensor, gradient in zip(tensors, found, strict=False)]
    return *gradients, *[None] * (len(SCAN_TENSORS) - len(DIFFERENTIABLE) + len(ctx.options) + 1)


def _have_memory(*gradients: Tensor | None) -> bool:
    """Those of `is_grads_batched` look plain, and have none."""
    try:
        return all(gradient is None or gradient.data_ptr() for gradient in gradients)
    except RuntimeError:
        return False


def refuse_second_derivative(ctx: Any, *gradients: Any) -> Any:
    raise PlatformError("ssd has no second derivative: its backward is a kernel that cannot be differentiated again")


def refuse_forward_mode(ctx: Any, *gradients: Any) -> Any:
    raise ArgumentError("an input has a tangent, but ssdnumba has no forward-mode derivative; use reverse mode")


class _UnwatchedScan(torch.autograd.Function):
    """Without the dispatcher, and without `setup_context`, which costs 30 us."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        results = _forward(*arguments)
        _save_inputs(ctx, arguments, results)
        return results

    backward, jvp = staticmethod(_differentiate), staticmethod(refuse_forward_mode)


class _Scan(torch.autograd.Function):
    """`torch.func` takes no derivative that is registered with an operator."""

    generate_vmap_rule = True
    forward = staticmethod(lambda *arguments: operators.ssd(*arguments))
    setup_context = staticmethod(_save_inputs)
    backward, jvp = staticmethod(_differentiate), staticmethod(refuse_forward_mode)


class _Gradients(torch.autograd.Function):
    generate_vmap_rule = True
    forward = staticmethod(lambda *arguments: operators.ssd_gradients(*arguments))
    setup_context = staticmethod(lambda ctx, inputs, output: None)
    backward = jvp = staticmethod(refuse_second_derivative)


def _apply_scan(*arguments: Any) -> Any:
    return _Scan.apply(*arguments)


def scan(*arguments: Any) -> Any:
    """`operators.ssd`, by the shortest way that whatever watches it can follow."""
    if is_unwatched(arguments[: len(SCAN_TENSORS)]):
        return _UnwatchedScan.apply(*arguments)
    with naming_subclasses(SCAN_TENSORS, arguments):
        if in_transform() and not torch.jit.is_tracing():
            return outside_torch_compile(_apply_scan)(*arguments)
        return operators.ssd(*arguments)


_SCAN = f"{_declare(SCAN_TENSORS)}, {_OPTIONS}, bool batch_invariant"
register(
    f"ssd({_SCAN}, bool return_final_state) -> (Tensor, Tensor)", _forward, _fake_forward, _differentiate, _save_inputs
)
for _name, _returns, _form in (
    ("ssd_backward", "Tensor[]", _as_list),
    ("ssd_gradients", f"({', '.join(['Tensor'] * len(DIFFERENTIABLE))})", _as_tuple),
):
    _schema = f"{_name}(Tensor dy, Tensor? dfinal_state, {_SCAN}) -> {_returns}"
    register(_schema, _form(_gradients), _form(_fake_gradients), refuse_second_derivative)
register(
    f"ssd_states({_SCAN}) -> Tensor",
    lambda *arguments: _run(STATES, SCAN_TENSORS, arguments)["final_state"],
    _fake_state,
)
register(
    f"ssd_state_gradient(Tensor dy, {_SCAN}) -> Tensor",
    lambda dy, *arguments: _run(STATE_GRADIENT, SCAN_TENSORS, arguments, dy=dy)["dinitial_state"],
    lambda dy, *arguments: _fake_state(*arguments),
)
register(
    "ssd_into(Tensor(a!) out, Tensor(b!)? final_state, Tensor? state_indices, Tensor? initial_state_indices,"
    f" {_SCAN}) -> ()",
    _forward_into,
    lambda *_: None,
)
register(
    f"ssd_step(Tensor(a!) state, Tensor(b!) out, {_declare(STEP_TENSORS)}, {_OPTIONS}) -> ()", _step, lambda *_: None
)
