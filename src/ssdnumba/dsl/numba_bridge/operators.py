"""C's arithmetic, the conversions of `language`, and unrolled loops."""

import operator
from collections.abc import Callable
from typing import Any

from numba.cuda import types
from numba.cuda.typing.templates import signature

from ssdnumba.dsl import language
from ssdnumba.dsl.numba_bridge.contexts import Typed, intrinsic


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


_UNROLLED_PREHEADERS: dict[Any, list[Any]] = {}  # by LLVM function, while it is being lowered


@intrinsic
def _unrolled(_: Any, count: Any) -> Typed:
    def generate(context: Any, builder: Any, typed: Any, values: Any) -> Any:
        _UNROLLED_PREHEADERS.setdefault(builder.function, []).append(builder.block)
        return context.get_function(range, typed)(builder, values)

    return types.range_state32_type(types.int32), generate


def request_unrolling(function: Any) -> None:
    """Numba has no `#pragma unroll`, so put LLVM's note on each jump back to a marked loop's header."""
    module = function.module
    for preheader in _UNROLLED_PREHEADERS.pop(function, []):
        header = preheader
        while _origin(header) == _origin(preheader):
            header = header.terminator.operands[-1]
        loop = module.add_metadata([f"loop {len(module.metadata)}"])
        loop.operands = loop, module.add_metadata(["llvm.loop.unroll.full"])
        for block in function.blocks:
            if _origin(block) != _origin(preheader) and header in block.terminator.operands:
                block.terminator.set_metadata("llvm.loop", loop)


def _origin(block: Any) -> str:
    """One block of Python may become several of LLVM, named B12, B12.if and so on."""
    return str(block.name.partition(".")[0])


OPERATORS = {
    getattr(operator, name): _c_operator(getattr(operator, name))
    for name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "lshift", "rshift", "and_", "or_", "xor")
}
BUILT_INS: dict[Any, Any] = {
    language.widen: _conversion(types.int64),
    language.narrow: _conversion(types.int32),
    language.to_double: _conversion(types.float64),
    language.to_single: _conversion(types.float32),
    language.unrolled: _unrolled,
    int: _conversion(types.int32),
    float: _conversion(types.float32),
}
