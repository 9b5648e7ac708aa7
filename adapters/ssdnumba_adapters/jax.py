"""ssdnumba for JAX: `jit`, `grad`, `vmap` and `shard_map`.

The kernels run in a `buffer_callback`, on XLA's stream and in XLA's buffers. The plan is made while
tracing, so that XLA allocates the workspace too.
"""

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

import ssdnumba
from ssdnumba.dtypes import BYTE, DType
from ssdnumba.errors import ArgumentError, ArgumentTypeError, PlatformError
from ssdnumba.layout import ALIGNMENT, HOST, Layout, dense_strides
from ssdnumba.plan.catalogue import OPERATIONS
from ssdnumba.plan.operation import Operation
from ssdnumba.runtime.call import run_in
from ssdnumba.runtime.driver import gpu_at
from ssdnumba.runtime.frameworks import Framework
from ssdnumba.runtime.views import View, device_of, view_any
from ssdnumba.spec.args import Indices, gradient_name
from ssdnumba_adapters._binding import with_signature
from ssdnumba_adapters._versions import require_supported

__all__ = ["add_rmsnorm", "conv1d", "mamba3", "mixer", "rmsnorm", "ssd"]

require_supported(jax)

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
    operation: Operation, names: tuple[str, ...], options: Any, context: Any, results: Any, *inputs: Any
) -> None:
    device = device_of(names[0], inputs[0])
    framework = _XlaBuffers(device, 0 if device == HOST else context.stream, iter(results))
    run_in(framework, operation, dict(zip(names, inputs, strict=True)), options)


def _call_on(device: int, operation: Operation, options: Any, names: tuple[str, ...], *arrays: Any) -> Arrays:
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


def _call(operation: Operation, options: Any, arrays: Arrays) -> Arrays:
    """Which device runs it is known only when XLA compiles, so with a GPU present both are traced."""
    names = tuple(name for name in operation.spec.names if name in arrays)
    values = [arrays[name] for name in names]

    def branch(device: int) -> Any:
        return functools.partial(_call_on, device, operation, options, names)

    if options.backend == "cpu" or jax.default_backend() == "cpu":
        results = branch(HOST)(*values)
    elif options.backend is not None:
        results = branch(0)(*values)
    else:
        results = jax.lax.platform_dependent(*values, cpu=branch(HOST), cuda=branch(0))
    axes = _varying_axes(values[0])
    return {name: _varying(result, axes) for name, result in results.items()}


def _varying_axes(array: Any) -> frozenset[Any]:
    """The mesh axes along which a value differs inside `shard_map`."""
    kind = jax.typeof(array)
    return frozenset(kind.manual_axis_type.varying if hasattr(kind, "manual_axis_type") else kind.vma)


def _varying(array: Any, axes: frozenset[Any]) -> Any:
    missing = tuple(axes - _varying_axes(array))
    return jax.lax.pcast(array, missing, to="varying") if missing else array


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _differentiable(operation: Operation, options: Any, arrays: Arrays) -> Arrays:
    return _call(operation, options, arrays)


def _forward(operation: Operation, options: Any, arrays: Arrays) -> tuple[Arrays, tuple[Arrays, Arrays]]:
    """It keeps what the backward takes, and of each input an empty array for its dtype."""
    assert operation.backward is not None
    results = _differentiable(operation, options, arrays)
    kept = {name: array for name, array in (arrays | results).items() if name in operation.backward.spec.args}
    return results, (kept, {name: jnp.empty(0, array.dtype) for name, array in arrays.items()})


def _backward(operation: Operation, options: Any, saved: tuple[Arrays, Arrays], cotangents: Arrays) -> tuple[Arrays]:
    assert operation.backward is not None
    kept, inputs = saved
    incoming = {gradient_name(name): cotangent for name, cotangent in cotangents.items()}
    options = operation.backward_options(options, {name: array.dtype for name, array in inputs.items()})
    found = _call(operation.backward, options, kept | incoming)
    return ({name: found.get(gradient_name(name)) for name in inputs},)


_differentiable.defvjp(_forward, _backward)
_compiled = jax.jit(_differentiable, static_argnums=(0, 1))  # or each eager call would compile its callback again


@jax.custom_jvp
def _constant_mask(mask: Any) -> Any:
    return mask


@_constant_mask.defjvp
def _refuse_derivative(*_: Any) -> Any:
    raise ArgumentError("mask is differentiated, but gets no gradient; pass jax.lax.stop_gradient(mask)")


def _own_indices(name: str, indices: Any) -> Any:
    """JAX may alias those on the host, and their owner may refill them before the backward."""
    try:
        return jnp.array(indices)
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{name} is ragged, or holds something other than integers ({error})") from error


def _for_jax(function: Callable[..., Any]) -> Callable[..., Any]:
    """For JAX's transformations. Arrays are immutable, so there is no `out` and there are no pools."""
    operation = OPERATIONS[function]
    spec = operation.spec

    def call(named: Arrays) -> Any:
        named = spec.flattened(named)
        if named[spec.leader] is None:
            raise ArgumentTypeError(f"{spec.leader} is None; a tensor is needed")
        given = [name for name in spec.names if named.get(name) is not None]
        arrays = {
            name: (_own_indices(name, named[name]) if name in spec.indices else jnp.asarray(named[name]))
            for name in given
        }
        if "mask" in arrays:
            arrays["mask"] = _constant_mask(arrays["mask"])
        # A value that is the same along a mesh axis gets the sum of its gradients along it from this.
        axes, options = frozenset().union(*map(_varying_axes, arrays.values())), spec.read_options(named)
        return spec.returned(
            _compiled(operation, options, {name: _varying(a, axes) for name, a in arrays.items()}), {}, options
        )

    without = ["stream", *(name for name, arg in spec.args.items() if arg.written or type(arg) is Indices)]
    adapted: Callable[..., Any] = with_signature(function, call, __name__, without)
    return adapted


ssd = _for_jax(ssdnumba.ssd)
conv1d = _for_jax(ssdnumba.conv1d)
rmsnorm = _for_jax(ssdnumba.rmsnorm)
add_rmsnorm = _for_jax(ssdnumba.add_rmsnorm)
mixer = _for_jax(ssdnumba.mixer)
mamba3 = _for_jax(ssdnumba.mamba3)
