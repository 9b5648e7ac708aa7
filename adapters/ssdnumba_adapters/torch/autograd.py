"""Links an operation to its backward, for autograd, `torch.compile` and `torch.func`."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from ssdnumba.errors import ArgumentError, PlatformError
from ssdnumba.plan.operation import Operation
from ssdnumba.runtime.call import run_checked, untraced
from ssdnumba.spec.args import gradient_name
from ssdnumba_adapters.torch.operators import Named, Operator, in_transform, is_unwatched, naming_subclasses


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
    """The forward saves those of its inputs and outputs that the backward takes."""

    def __init__(self, operation: Operation) -> None:
        assert operation.backward is not None
        self.spec, name = operation.spec, operation.spec.name
        self.forward = Operator(name, operation).with_derivative(self._differentiate, self._save_inputs)
        self.backward = Operator(f"{name}_gradients", operation.backward).with_derivative(refuse_second_derivative)
        # By the outputs' places. One that the backward takes no gradient of has none.
        named, taken = list(enumerate(out.name for out in self.spec.outputs)), operation.backward.spec.args
        self._cotangents = [(place, gradient_name(name)) for place, name in named if gradient_name(name) in taken]
        self._kept = [place for place, name in named if name in taken]
        self._returned = [
            (out.name, out.flag)
            for out in self.spec.outputs
            if out.name not in taken or gradient_name(out.name) in taken
        ]
        inputs = list(enumerate(self.forward.tensors))
        self._taken = [place for place, name in inputs if name in taken]
        self._typed = [
            (place, name) for place, name in inputs if f"{name}_dtype" in operation.backward.spec.options._fields
        ]
        self._saved = [*(name for _, name in inputs if name in taken), *(named[place][1] for place in self._kept)]
        # The gradient of each argument, in a call without the dispatcher and in the schema.
        self._unwatched_gradients = [gradient_name(name) for name in (*self.forward.tensors, "options")]
        self._schema_gradients = [gradient_name(name) for name in self.forward.parameters]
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
        if is_unwatched(list(map(named.get, self.forward.tensors))):
            return self.unwatched(named)
        with naming_subclasses(named):
            is_transformed = in_transform() and not torch.jit.is_tracing()
            run = untraced(self._transformed) if is_transformed else self.forward.dispatch
            found = run(*self.forward.in_order(named))
        if len(self.spec.outputs) == 1:
            return found
        return self.spec.returns(
            *[None if flag and not named[flag] else found[place] for place, (_, flag) in enumerate(self._returned)]
        )

    def unwatched(self, named: Named) -> Any:
        found = self._unwatched(*map(named.get, self.forward.tensors), self.spec.read_options(named))
        return found if len(self.spec.outputs) == 1 else self.spec.returns(*found[: len(self._returned)])

    def _run_unwatched(self, ctx: Any, *arguments: Any) -> Any:
        """The last argument is the options."""
        tensors = dict(zip(self.forward.tensors, arguments, strict=False))
        results = untraced(run_checked)(self.forward.operation, tensors, arguments[-1], True in ctx.needs_input_grad)
        outputs = [results.get(out.name) for out in self.spec.outputs]
        self._save(ctx, arguments[:-1], outputs, arguments[-1], self._unwatched_gradients)
        return tuple(outputs) if len(outputs) > 1 else outputs[0]

    def _save_inputs(self, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        named, outputs = self.forward.by_name(inputs), output if isinstance(output, tuple) else (output,)
        tensors = [named.get(name) for name in self.forward.tensors]
        self._save(ctx, tensors, outputs, self.spec.read_options(named), self._schema_gradients)

    def _save(self, ctx: Any, tensors: Sequence[Any], outputs: Sequence[Any], options: Any, wanted: list[str]) -> None:
        ctx.save_for_backward(*[tensors[place] for place in self._taken], *[outputs[place] for place in self._kept])
        ctx.set_materialize_grads(False)
        # Where the options ask for no final states, an operator's are empty stand-ins.
        cotangents = self._cotangents if getattr(options, "return_final_state", True) else self._cotangents[:1]
        if self._typed:
            dtypes = {name: tensors[place].dtype for place, name in self._typed if tensors[place] is not None}
            options = self.forward.operation.backward_options(options, dtypes)
        ctx.call = options, (outputs[0].shape, outputs[0].dtype), cotangents, wanted
        if constants := [output for output in outputs[len(cotangents) :] if output is not None]:
            ctx.mark_non_differentiable(*constants)

    def _differentiate(self, ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        tensors, backward = ctx.saved_tensors, self.backward
        options, (y_shape, y_dtype), cotangents, wanted = ctx.call
        named = dict(zip(self._saved, tensors, strict=True))
        for place, name in cotangents:
            named[name] = gradients[place]
        if named["dy"] is None:
            named["dy"] = tensors[0].new_zeros((), dtype=y_dtype).expand(y_shape)
        if not torch.is_grad_enabled() and is_unwatched(gradients + tensors) and _have_memory(gradients):
            results = untraced(run_checked)(backward.operation, named, options)
        else:
            named |= options._asdict()
            found = self._transformed_backward(*backward.in_order(named)) if in_transform() else backward(named)
            outputs = zip(backward.operation.spec.outputs, found, strict=True)
            results = {
                out.name: each
                for out, each in outputs
                if named[out.like] is not None and (not out.flag or named[out.flag])
            }
        return tuple(map(results.get, wanted))
