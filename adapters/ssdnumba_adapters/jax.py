"""ssdnumba for JAX: `jit`, `grad`, `vmap` and `shard_map`.

The kernels run in a `buffer_callback`, on XLA's stream and in XLA's buffers. The plan is made while
tracing, so that XLA allocates the workspace too.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from ssdnumba.dtypes import BYTE, DType
from ssdnumba.errors import ArgumentTypeError, PlatformError
from ssdnumba.layout import ALIGNMENT, HOST, Layout, dense_strides
from ssdnumba.ops.backward import BACKWARD
from ssdnumba.ops.call import Operation, run_in
from ssdnumba.ops.ssd import FORWARD
from ssdnumba.problem import DIFFERENTIABLE, Options, gradient_name, read_options
from ssdnumba.runtime.driver import gpu_at
from ssdnumba.runtime.frameworks import Framework
from ssdnumba.runtime.views import View, device_of, view_any

__all__ = ["ssd"]

Arrays = dict[str, Any]


class _XlaBuffers(Framework):
    """Hands out the result buffers that XLA made for this call, in the plan's order and then the workspace."""

    def __init__(self, device: int, stream: int, buffers: Iterator[Any]) -> None:
        super().__init__(device, stream)
        self._buffers = buffers

    def view(self, name: str, tensor: Any) -> View:
        if self.device == HOST:
            return view_any(name, np.asarray(tensor), 0)
        # DLPack would order two streams, and XLA's buffers need none of that.
        address = tensor.__cuda_array_interface__["data"][0]
        strides, dtype = dense_strides(tensor.shape), np.dtype(tensor.dtype)
        return (tensor.shape, strides, dtype, self.device, address % ALIGNMENT, True), address, tensor

    def empty(self, shape: tuple[int, ...], dtype: DType) -> tuple[Any, int]:
        buffer = next(self._buffers)
        if math.prod(shape) * dtype.itemsize > math.prod(buffer.shape) * buffer.dtype.itemsize:
            raise PlatformError("this GPU needs another plan than the one that was traced for the first GPU")
        _, address, owner = self.view("a result", buffer)
        return owner, address


def _callback(
    operation: Operation, names: tuple[str, ...], options: Options, context: Any, results: Any, *inputs: Any
) -> None:
    device = device_of("x", inputs[0])
    framework = _XlaBuffers(device, 0 if device == HOST else context.stream, iter(results))
    run_in(framework, operation, dict(zip(names, inputs, strict=True)), options)


def _call_on(device: int, operation: Operation, options: Options, names: tuple[str, ...], *arrays: Any) -> Arrays:
    layouts = {
        name: Layout(array.shape, dense_strides(array.shape), np.dtype(array.dtype), device, 0, True)
        for name, array in zip(names, arrays, strict=True)
    }
    plan = operation.plan(layouts, options, None if device == HOST else gpu_at(device))
    outputs = [
        jax.ShapeDtypeStruct(*result) for result in (*plan.results.values(), ((max(1, plan.workspace_bytes),), BYTE))
    ]
    call = buffer_callback(functools.partial(_callback, operation, names, options), outputs, vmap_method="sequential")
    return dict(zip(plan.results, call(*arrays), strict=False))


def _call(operation: Operation, options: Options, arrays: Arrays) -> Arrays:
    """Which device runs it is known only when XLA compiles, so with a GPU present both are traced."""
    names = ("x", *sorted(arrays.keys() - {"x"}))
    values = [arrays[name] for name in names]

    def branch(device: int) -> Any:
        return functools.partial(_call_on, device, operation, options, names)

    if options.backend == "cpu" or jax.default_backend() == "cpu":
        results = branch(HOST)(*values)
    elif options.backend is not None:
        results = branch(0)(*values)
    else:
        results = jax.lax.platform_dependent(*values, cpu=branch(HOST), cuda=branch(0))
    axes = _varying_axes(arrays["x"])
    return {name: _varying(result, axes) for name, result in results.items()}


def _varying_axes(array: Any) -> frozenset[Any]:
    """The mesh axes along which a value differs inside `shard_map`."""
    kind = jax.typeof(array)
    return frozenset(kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma)


def _varying(array: Any, axes: frozenset[Any]) -> Any:
    missing = tuple(axes - _varying_axes(array))
    return jax.lax.pcast(array, missing, to="varying") if missing else array


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _scan(options: Options, arrays: Arrays) -> Arrays:
    return _call(FORWARD, options, arrays)


def _scan_forward(options: Options, arrays: Arrays) -> tuple[Arrays, Arrays]:
    return _scan(options, arrays), arrays


def _scan_backward(options: Options, arrays: Arrays, cotangents: Arrays) -> tuple[Arrays]:
    incoming = {"dy": cotangents["out"]} | ({"dfinal_state": cotangents["final_state"]} if options.final_state else {})
    found = _call(BACKWARD, options, arrays | incoming)
    return ({name: found[gradient_name(name)] if name in DIFFERENTIABLE else None for name in arrays},)


_scan.defvjp(_scan_forward, _scan_backward)
_compiled_scan = jax.jit(_scan, static_argnums=0)  # or each eager call would compile its callback again


def ssd(
    x: Any,
    dt: Any,
    A: Any,
    B: Any,
    C: Any,
    *,
    D: Any = None,
    z: Any = None,
    dt_bias: Any = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    initial_state: Any = None,
    cu_seqlens: Any = None,
    batch_invariant: bool = False,
    backend: str | None = None,
    return_final_state: bool = True,
) -> tuple[Any, Any]:
    """`ssdnumba.ssd` for JAX's transformations. Arrays are immutable, so there is no `out` and there are no pools."""
    given = zip(
        (*DIFFERENTIABLE, "cu_seqlens"), (x, dt, A, B, C, D, z, dt_bias, initial_state, cu_seqlens), strict=True
    )
    # JAX may alias an array on the host, and its owner may refill it before the backward.
    arrays = {name: (jnp.array if name == "cu_seqlens" else jnp.asarray)(a) for name, a in given if a is not None}
    if "x" not in arrays:
        raise ArgumentTypeError("x is None; a tensor is needed")
    # A value that is the same along a mesh axis gets the sum of its gradients along it from this.
    axes = frozenset().union(*map(_varying_axes, arrays.values()))
    arrays = {name: _varying(array, axes) for name, array in arrays.items()}
    results = _compiled_scan(read_options(backend, dt_softplus, dt_limit, batch_invariant, return_final_state), arrays)
    return results["out"], results.get("final_state")
