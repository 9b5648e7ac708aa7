"""From a kernel and its callees to LTO-IR.

A chunk scan has over a hundred callees, most of a few lines. Numba's pass manager would do much for each
that they do not need, so its three stages are called directly: translation, typing and lowering.
"""

import functools
import inspect
import typing
from collections.abc import Callable, Iterator
from types import ModuleType, SimpleNamespace
from typing import Any

from numba.cuda import compiler, types
from numba.cuda.core import ir, typed_passes
from numba.cuda.core.targetconfig import ConfigStack
from numba.cuda.cudadrv import nvvm
from numba.cuda.flags import CUDAFlags
from numba.cuda.typing.templates import AbstractTemplate, AttributeTemplate, signature

from ssdnumba.dsl.language import DEVICE_FUNCTIONS, Kernel, Namespace, SpecialRegister
from ssdnumba.dsl.numba_bridge.contexts import TARGET, TYPING, TYPINGS
from ssdnumba.dsl.numba_bridge.lowering import lower
from ssdnumba.dsl.numba_bridge.operators import BUILT_INS, OPERATORS
from ssdnumba.dsl.numba_bridge.values import SCALARS, FrameType, StaticType, narrowed, numba_type


class _Callee(SimpleNamespace):
    """Stands for a device function in Numba's IR."""


def _constant(value: Any) -> Any:
    if callable(value) and value in DEVICE_FUNCTIONS:
        return _Callee(_numba_type_=types.Function(_template(value)))
    return BUILT_INS.get(value, value) if callable(value) else narrowed(value)


def _read_namespaces(code: Any) -> None:
    """Makes a constant of `cuda.syncthreads`, and a call of `cuda.threadIdx.x`."""
    namespaces: dict[str, Any] = {}
    for block in code.blocks.values():
        for assignment in list(block.find_insts(ir.Assign)):
            node, place = assignment.value, assignment.loc
            if isinstance(node, ir.Expr) and node.op == "getattr" and node.value.name in namespaces:
                node = assignment.value = ir.Global(node.attr, getattr(namespaces[node.value.name], node.attr), place)
            if not isinstance(node, ir.Global):
                continue
            if isinstance(node.value, ModuleType | Namespace):
                namespaces[assignment.target.name], assignment.value = node.value, ir.Const(None, place)
            elif isinstance(node.value, SpecialRegister):
                reader = assignment.target.scope.redefine("$read", place)
                block.body.insert(
                    block.body.index(assignment), ir.Assign(ir.Global(node.name, node.value.read, place), reader, place)
                )
                assignment.value = ir.Expr.call(reader, (), (), place)


def _translate(function: Callable[..., Any]) -> Any:
    """Numba's IR, with the constants, operators and callees of `language`."""
    code = compiler.run_frontend(function)
    _read_namespaces(code)
    for block in code.blocks.values():
        for assignment in block.find_insts(ir.Assign):
            node = assignment.value
            if isinstance(node, ir.Const | ir.Global | ir.FreeVar):
                node.value = _constant(node.value)
            elif isinstance(node, ir.Expr) and node.op in ("binop", "inplace_binop"):
                operation = node.fn if node.op == "binop" else node.immutable_fn
                assignment.value = ir.Expr.binop(operation, node.lhs, node.rhs, node.loc)
                assignment.value.fn = OPERATORS.get(operation, operation)
    return code


def _lower(function: Callable[..., Any], arguments: tuple[Any, ...], inline: bool) -> tuple[Any, Any]:
    code = _translate(function)
    return lower(code, typed_passes.type_inference_stage(TYPING, TARGET, code, arguments, None), inline)


def _leaves(numba: Any) -> Iterator[Any]:
    if isinstance(numba, types.BaseTuple):
        for item in numba:
            yield from _leaves(item)
    else:
        yield numba


@functools.cache
def _specialise(function: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    descriptor, library = _lower(function, arguments, inline=True)
    if any(isinstance(leaf, FrameType) for leaf in _leaves(descriptor.restype)):
        # LLVM ends the frame's life at the return, and silently drops the code that uses it later.
        raise TypeError(f"{function.__qualname__} returns registers; let its caller allocate them")
    TARGET.insert_user_function((function, arguments), descriptor, [library])
    return signature(descriptor.restype, *arguments).replace(pysig=inspect.signature(function))


@functools.cache
def _template(function: Callable[..., Any]) -> Any:
    hints = typing.get_type_hints(function, include_extras=True)
    declared = [SCALARS.get(hints.get(name)) for name in inspect.signature(function).parameters]

    class Template(AbstractTemplate):
        key = function

        def generic(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
            receiver = (self.this,) if hasattr(self, "this") else ()
            given = zip(declared, inspect.signature(function).bind(*receiver, *arguments, **keywords).args, strict=True)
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


@TYPINGS.register_attr
class _RecordMethods(AttributeTemplate):
    key = types.BaseNamedTuple

    def generic_resolve(self, record: Any, name: str) -> Any:
        return _method(record.instance_class, record, name)


@TYPINGS.register_attr
class _StaticMethods(AttributeTemplate):
    key = StaticType

    def generic_resolve(self, static: StaticType, name: str) -> Any:
        return _method(type(static.value), static, name)


def compile_to_lto(function: Callable[..., None], variant: Kernel, architecture: str, blocks_per_sm: int) -> bytes:
    """LTO-IR of `function(variant, arguments)`, whose second annotation gives the parameters."""
    record = list(typing.get_type_hints(function).values())[1]
    TARGET.refresh()
    with ConfigStack().enter(CUDAFlags()):
        descriptor, library = _lower(function, (StaticType(variant), numba_type(record)), inline=False)
    kernel = library.get_function(descriptor.llvm_func_name)
    compiler.kernel_fixup(kernel, debug=False)
    nvvm.set_launch_bounds(kernel, (variant.threads, blocks_per_sm))
    # A library lists a callee once for each path that leads to it.
    modules = [str(module) for module in dict.fromkeys(library.modules)]
    return bytes(nvvm.compile_ir(modules, arch=architecture.replace("sm", "compute"), gen_lto=None))
