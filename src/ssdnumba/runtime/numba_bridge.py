"""Teaches Numba the vocabulary of `language`, and holds every workaround for numba-cuda.

Our functions go through a pipeline of their own and not through Numba's dispatcher, which asks the
driver for a GPU while it compiles. Nothing here changes how anyone else's Numba code compiles.
"""

import functools
import inspect
import operator
import typing
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

if not hasattr(np, "row_stack"):  # numba-cuda names it on import; NumPy 2.5 removed it
    vars(np)["row_stack"] = np.vstack

from numba.cuda import cgutils, compiler, types, utils
from numba.cuda.core import ir, typed_passes, untyped_passes
from numba.cuda.core.compiler_lock import global_compiler_lock
from numba.cuda.core.compiler_machinery import FunctionPass, PassManager, register_pass
from numba.cuda.core.imputils import lower_builtin, lower_constant
from numba.cuda.cudadrv import nvvm
from numba.cuda.descriptor import cuda_target
from numba.cuda.extending import infer_getattr, intrinsic, lower_getattr_generic, models, register_model, typeof_impl
from numba.cuda.flags import CUDAFlags
from numba.cuda.np.numpy_support import from_dtype
from numba.cuda.typing.templates import AbstractTemplate, AttributeTemplate, infer_global, signature

from ssdnumba.runtime import language
from ssdnumba.runtime.language import DEVICE_FUNCTIONS, Double, Kernel, Long, Pointer, Static, TensorMap

# `ptx` takes Numba's names from here, so that the workaround above always runs first.
__all__ = [
    "AbstractTemplate",
    "cgutils",
    "infer_global",
    "intrinsic",
    "lower_builtin",
    "models",
    "register_model",
    "types",
]

Typed = tuple[Any, Callable[..., Any]]  # what an intrinsic returns: a signature and its code generator


class StaticType(types.Type):
    """The type of one `Static` value. It takes no register."""

    def __init__(self, value: Static) -> None:
        self.value = value
        super().__init__(repr(value))


class TensorMapType(types.Type):
    """A CUtensorMap among a kernel's parameters."""


class FrameType(types.Type):
    """The base of types that point into the frame of the function that made them."""


@register_model(StaticType)
class _StaticModel(models.StructModel):
    def __init__(self, manager: Any, static: StaticType) -> None:
        super().__init__(manager, static, [])


typeof_impl.register(Static)(lambda value, _: StaticType(value))

_SCALARS: dict[Any, Any] = {
    int: types.int32,
    Long: types.int64,
    Pointer: types.int64,
    float: types.float32,
    Double: types.float64,
}


def numba_type(annotation: Any) -> Any:
    """The Numba type of a scalar, a tensor map, or a plain or named tuple of these."""
    if annotation in _SCALARS:
        return _SCALARS[annotation]
    if annotation is TensorMap:
        return TensorMapType("tensor_map")
    if typing.get_origin(annotation) is tuple:
        return types.BaseTuple.from_types([numba_type(item) for item in typing.get_args(annotation)])
    fields = typing.get_type_hints(annotation, include_extras=True).values()
    return types.BaseTuple.from_types([numba_type(field) for field in fields], annotation)


def _narrowed(value: Any) -> Any:
    """A Python number as a 32-bit one. Numba would give it 64 bits, and widen all that it touches."""
    if type(value) is int:
        return np.int32(value) if -(2**31) <= value < 2**31 else np.int64(value)
    return np.float32(value) if type(value) is float else value


def _c_operator(operation: Callable[..., Any]) -> Any:
    """`operation` in the type of its wider operand."""
    ranks = [types.boolean, types.int32, types.int64, types.float32, types.float64]
    unsigned = {types.int32: types.uint32, types.int64: types.uint64}  # spares the fix-up for negative operands

    def typer(_: Any, left: Any, right: Any) -> Typed:
        result = max(types.unliteral(left), types.unliteral(right), types.int32, key=ranks.index)
        inner = unsigned[result] if operation in (operator.floordiv, operator.mod) else result

        def generate(context: Any, builder: Any, _: Any, operands: Any) -> Any:
            return context.get_function(operation, signature(inner, inner, inner))(builder, operands)

        return result(result, result), generate

    return intrinsic(typer)


def _conversion(result: Any) -> Any:
    return intrinsic(lambda _, value: (result(result), lambda context, builder, _, values: values[0]))


_UNROLLED_PREHEADERS: list[Any] = []  # of the functions that are being lowered


@intrinsic
def _unrolled(_: Any, count: Any) -> Typed:
    def generate(context: Any, builder: Any, typed: Any, values: Any) -> Any:
        _UNROLLED_PREHEADERS.append(builder.block)
        return context.get_function(range, typed)(builder, values)

    return types.range_state32_type(types.int32), generate


def _request_unrolling() -> None:
    """Numba has no `#pragma unroll`, so put LLVM's note on each jump back to a marked loop's header."""
    while _UNROLLED_PREHEADERS:
        header = preheader = _UNROLLED_PREHEADERS.pop()
        while _origin(header) == _origin(preheader):
            header = header.terminator.operands[-1]
        module = header.module
        loop = module.add_metadata([f"loop {len(module.metadata)}"])
        loop.operands = loop, module.add_metadata(["llvm.loop.unroll.full"])
        for block in header.function.blocks:
            if _origin(block) != _origin(preheader) and header in block.terminator.operands:
                block.terminator.set_metadata("llvm.loop", loop)


def _origin(block: Any) -> str:
    """One block of Python may become several of LLVM, named B12, B12.if and so on."""
    return str(block.name.partition(".")[0])


_OPERATORS = {
    getattr(operator, name): _c_operator(getattr(operator, name))
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "lshift", "rshift", "and_", "or_", "xor")
}
_BUILT_INS: dict[Any, Any] = {
    language.widen: _conversion(types.int64),
    language.narrow: _conversion(types.int32),
    language.to_double: _conversion(types.float64),
    language.to_single: _conversion(types.float32),
    language.unrolled: _unrolled,
    int: _conversion(types.int32),
    float: _conversion(types.float32),
}


@register_pass(mutates_CFG=False, analysis_only=False)
class _ApplyLanguage(FunctionPass):
    """Swaps constants, operators and callees for those of `language`."""

    _name = "ssdnumba_language"

    def __init__(self) -> None:
        super().__init__()

    def run_pass(self, state: Any) -> bool:
        for block in state.func_ir.blocks.values():
            for assignment in block.find_insts(ir.Assign):
                node = assignment.value
                if isinstance(node, ir.Const | ir.Global | ir.FreeVar):
                    node.value = self._constant(node.value)
                elif isinstance(node, ir.Expr) and node.op in ("binop", "inplace_binop"):
                    operation = node.fn if node.op == "binop" else node.immutable_fn
                    assignment.value = ir.Expr.binop(operation, node.lhs, node.rhs, node.loc)
                    assignment.value.fn = _OPERATORS.get(operation, operation)
        return True

    @staticmethod
    def _constant(value: Any) -> Any:
        if callable(value) and value in DEVICE_FUNCTIONS:
            return _Callee(_numba_type_=types.Function(_template(value)))
        return _BUILT_INS.get(value, value) if callable(value) else _narrowed(value)


class _Callee(SimpleNamespace):
    """Stands for a device function in Numba's IR."""


class _Pipeline(compiler.CUDACompiler):
    """Only the passes that kernel code needs, which halves the time to compile it."""

    def define_pipelines(self) -> list[Any]:
        manager = PassManager("ssdnumba")
        for step in (
            compiler.CUDATranslateBytecode,
            untyped_passes.FixupArgs,
            untyped_passes.IRProcessing,
            _ApplyLanguage,
            typed_passes.NopythonTypeInference,
        ):
            manager.add_pass(step)
        manager.passes.extend(self.define_cuda_lowering_pipeline(self.state).passes)
        manager.finalize()
        return [manager]


def _lower(function: Callable[..., Any], arguments: tuple[Any, ...], inline: bool) -> Any:
    flags = CUDAFlags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
    flags.error_model, flags.forceinline, flags.nvvm_options = "numpy", inline, {"opt": 3}
    flags.compute_capability = (8, 0)  # the oldest target, so that one lowering serves them all
    target = cuda_target.target_context
    with utils.numba_target_override():
        result = compiler.compile_extra(
            cuda_target.typing_context, target, function, arguments, None, flags, {},
            pipeline_class=_Pipeline, call_conv=compiler.CUDACallConv(target), abi_info={},
        )  # fmt: skip
    _request_unrolling()
    result.library.finalize()
    return result


def _leaves(numba: Any) -> Iterator[Any]:
    if isinstance(numba, types.BaseTuple):
        for item in numba:
            yield from _leaves(item)
    else:
        yield numba


@functools.cache
def _specialise(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    result = _lower(function, arguments, inline=True)
    if any(isinstance(leaf, FrameType) for leaf in _leaves(result.signature.return_type)):
        # LLVM ends the frame's life at the return, and silently drops the code that uses it later.
        raise TypeError(f"{function.__qualname__} returns registers; let its caller allocate them")
    cuda_target.target_context.insert_user_function((function, arguments), result.fndesc, [result.library])
    return result.signature.replace(pysig=utils.pysignature(function))


@functools.cache
def _template(function: Callable[..., Any]) -> Any:
    hints = typing.get_type_hints(function, include_extras=True)
    declared = [_SCALARS.get(hints.get(name)) for name in inspect.signature(function).parameters]

    class Template(AbstractTemplate):
        key = function

        def generic(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
            receiver = (self.this,) if hasattr(self, "this") else ()
            given = zip(declared, (*receiver, *arguments), strict=True)
            found = _specialise(function, tuple(scalar or types.unliteral(actual) for scalar, actual in given))
            return found.as_method() if receiver else found

        def get_impl_key(self, found: Any) -> Any:
            return function, found.args

    return Template


class _Method(types.BoundFunction):
    def get_impl_key(self, found: Any) -> Any:
        return self.typing_key, found.args


def _method(owner: type, receiver: Any, name: str) -> Any:
    function = getattr(owner, name, None)
    return _Method(_template(function), receiver) if callable(function) and function in DEVICE_FUNCTIONS else None


@infer_getattr
class _RecordMethods(AttributeTemplate):
    key = types.BaseNamedTuple

    def generic_resolve(self, record: Any, name: str) -> Any:
        return _method(record.instance_class, record, name)


@infer_getattr
class _StaticAttributes(AttributeTemplate):
    key = StaticType

    def generic_resolve(self, static: StaticType, name: str) -> Any:
        if method := _method(type(static.value), static, name):
            return method
        value = _narrowed(getattr(static.value, name))
        return StaticType(value) if isinstance(value, Static) else from_dtype(np.asarray(value).dtype)


@lower_getattr_generic(StaticType)
def _static_attribute(context: Any, builder: Any, static: StaticType, _: Any, name: str) -> Any:
    value = _narrowed(getattr(static.value, name))
    if isinstance(value, Static):
        return context.get_constant_null(StaticType(value))
    return context.get_constant_generic(builder, from_dtype(np.asarray(value).dtype), value)


@lower_constant(StaticType)
def _static_constant(context: Any, builder: Any, static: StaticType, _: Static) -> Any:
    return context.get_constant_null(static)


def compile_to_lto(function: Callable[..., None], variant: Kernel, target: tuple[Any, ...]) -> bytes:
    """LTO-IR of `function(variant, arguments)`, whose second annotation gives the parameters."""
    record = list(typing.get_type_hints(function).values())[1]
    with global_compiler_lock:
        result = _lower(function, (StaticType(variant), numba_type(record)), inline=False)
        kernel = result.library.get_function(result.fndesc.llvm_func_name)
        compiler.kernel_fixup(kernel, debug=False)
        nvvm.set_launch_bounds(kernel, (variant.threads, variant.blocks_per_sm))
        return bytes(result.library.get_ltoir(cc=target))
