"""Links an operation to its backward, for autograd, `torch.compile` and `torch.func`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ssdnumba.errors import ArgumentError, PlatformError
from ssdnumba.plan.operation import Operation
from ssdnumba.runtime.call import outside_torch_compile, run_call
from ssdnumba.spec.args import gradient_name
from ssdnumba_adapters._library import Named, Operator, in_transform, is_unwatched, naming_subclasses


def refuse_second_derivative(ctx: Any, *gradients: Any) -> Any:
    raise PlatformError(
        "ssdnumba has no second derivative: its backward is a kernel that cannot be differentiated again"
    )


def refuse_forward_mode(ctx: Any, *tangents: Any) -> Any:
    raise ArgumentError("an input has a tangent, but ssdnumba has no forward-mode derivative; use reverse mode")


def _have_memory(gradients: Iterable[Tensor | None]) -> bool:
    """Those of `is_grads_batched` look plain, and have none."""
    try:
        return all(gradient is None or gradient.data_ptr() for gradient in gradients)
    except RuntimeError:
        return False


def _function(name: str, forward: Any, backward: Any, setup_context: Any = None) -> Any:
    methods = {"forward": forward, "backward": backward, "jvp": refuse_forward_mode, "setup_context": setup_context}
    members = {key: staticmethod(method) for key, method in methods.items() if method is not None}
    function: Any = type(name, (torch.autograd.Function,), members | {"generate_vmap_rule": setup_context is not None})
    return function.apply


class Differentiable:
    """The forward saves only its inputs."""

    def __init__(self, operation: Operation) -> None:
        assert operation.backward is not None
        self.spec, name = operation.spec, operation.spec.name
        self.forward = Operator(name, operation).with_derivative(self._differentiate, self._save_inputs)
        # It returns a tuple, because `is_grads_batched` cannot take a list from an operator.
        self.backward = Operator(f"{name}_gradients", operation.backward).with_derivative(refuse_second_derivative)
        self._cotangents = [gradient_name(out.name) for out in self.spec.outputs]
        self._differentiable = [out.like for out in operation.backward.spec.outputs]
        # Without the dispatcher, and without `setup_context`, which costs 30 us.
        self._unwatched = _function(name, self._run_unwatched, self._differentiate)
        # `torch.func` takes no derivative that is registered with an operator.
        transformed = _function(name, lambda *a: self.forward.dispatch(*a), self._differentiate, self._save_inputs)
        self._transformed = lambda *arguments: transformed(*arguments)
        self._transformed_backward = _function(
            name, lambda *a: self.backward.dispatch(*a), refuse_second_derivative, lambda *_, **__: None
        )

    def __call__(self, named: Named) -> Any:
        """By the shortest way that whatever watches can follow. Returns what the core function does."""
        arguments = self.forward.in_order(named)
        if is_unwatched(arguments[: len(self.forward.tensors)]):
            found = self._unwatched(*arguments)
        else:
            with naming_subclasses(named):
                is_transformed = in_transform() and not torch.jit.is_tracing()
                found = (outside_torch_compile(self._transformed) if is_transformed else self.forward.dispatch)(
                    *arguments
                )
        if len(self.spec.outputs) == 1:
            return found
        return tuple(
            [
                None if out.flag and not named[out.flag] else each
                for out, each in zip(self.spec.outputs, found, strict=True)
            ]
        )

    def _run_unwatched(self, ctx: Any, *arguments: Any) -> Any:
        results = self.forward.run(*arguments, expects_backward=any(ctx.needs_input_grad))
        self._save_inputs(ctx, arguments, results)
        return results

    def _save_inputs(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        count, results = len(self.forward.tensors), output if isinstance(output, tuple) else (output,)
        ctx.save_for_backward(*inputs[:count])
        ctx.set_materialize_grads(False)
        ctx.options, ctx.y_shape, named = inputs[count:], results[0].shape, self.forward.by_name(inputs)
        ctx.has_output = [not out.flag or named[out.flag] for out in self.spec.outputs]
        if not all(ctx.has_output):
            ctx.mark_non_differentiable(
                *(each for each, is_real in zip(results, ctx.has_output, strict=True) if not is_real)
            )

    def _differentiate(self, ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors = ctx.saved_tensors
        named = self.forward.by_name((*tensors, *ctx.options))
        named |= {
            name: each
            for name, each, is_real in zip(self._cotangents, gradients, ctx.has_output, strict=True)
            if is_real
        }
        if named["dy"] is None:
            named["dy"] = named[self.spec.leader].new_zeros(()).expand(ctx.y_shape)
        if not torch.is_grad_enabled() and is_unwatched((*gradients, *tensors)) and _have_memory(gradients):
            found = run_call(self.backward.operation, named)
        elif in_transform():
            found = self._transformed_backward(*self.backward.in_order(named))
        else:
            found = self.backward(named)
        by_input = dict(zip(self._differentiable, found, strict=True))
        return *(None if named[name] is None else by_input.get(name) for name in self.forward.tensors), *[None] * len(
            ctx.options
        )
