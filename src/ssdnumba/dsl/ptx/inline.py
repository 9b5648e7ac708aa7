"""Turns a typed Python signature and a line of PTX into a device function."""

import operator
import re
import typing
from collections.abc import Callable
from typing import Any

from llvmlite import ir

from ssdnumba.dsl.language import Function
from ssdnumba.dsl.numba_bridge import StaticType, TensorMapType, Typed, cgutils, intrinsic, numba_type, types
from ssdnumba.dsl.ptx.registers import RegistersType, Value, slots

_CONSTRAINTS = {"i32": "r", "i64": "l", "float": "f", "double": "d"}


def instruction(text: str, pure: bool = False) -> Callable[[Function], Function]:
    """Make the decorated stub emit `text`.

    `<name>` stands for an argument and `<result>` for the return value; a tuple becomes a vector in
    braces. A register array is read and written. `<name.field>` pastes a field of a `Static`
    argument. The compiler may move, merge or drop an instruction only if it is `pure`.
    """

    def decorate(stub: Function) -> Function:
        hints = typing.get_type_hints(stub, include_extras=True)
        returned = hints.pop("return")
        result = types.void if returned is type(None) else numba_type(returned)

        def typer(_: Any, *given: Any) -> Typed:
            declared = [
                numba if isinstance(numba, StaticType | RegistersType) else numba_type(hint)
                for numba, hint in zip(given, hints.values(), strict=True)
            ]

            def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
                arguments = dict(zip(hints, zip(declared, values, strict=True), strict=True))
                return _emit(context, builder, text, pure, result, arguments)

            return result(*declared), generate

        typer.__name__ = stub.__name__
        return typing.cast(Function, intrinsic(typer))

    return decorate


def _emit(context: Any, builder: Any, text: str, pure: bool, result: Any, arguments: dict[str, tuple[Any, Any]]) -> Any:
    outputs: list[Any] = []  # LLVM types
    inputs: list[tuple[str, Any]] = []  # constraints and values
    operands: dict[str, str] = {}

    def name_operands(name: str, first: int, count: int, vector: bool) -> None:
        listed = ", ".join(f"${first + index}" for index in range(count))
        operands[name] = f"{{{listed}}}" if vector else listed

    vector = isinstance(result, types.BaseTuple)
    if result != types.void:
        outputs += [context.get_value_type(item) for item in (result if vector else [result])]
        name_operands("result", 0, len(outputs), vector)
    returned = len(outputs)

    updated = []
    for name, (numba, value) in arguments.items():
        if isinstance(numba, RegistersType):
            name_operands(name, len(outputs), numba.count, vector=True)
            for slot in slots(builder, numba, value):
                inputs.append((str(len(outputs)), builder.load(slot)))
                outputs.append(slot.type.pointee)
                updated.append(slot)
    for name, (numba, value) in arguments.items():
        if not isinstance(numba, RegistersType | StaticType):
            items = cgutils.unpack_tuple(builder, value) if isinstance(numba, types.BaseTuple) else [value]
            if isinstance(numba, TensorMapType):
                items = [builder.ptrtoint(value, ir.IntType(64))]
            name_operands(name, len(outputs) + len(inputs), len(items), isinstance(numba, types.BaseTuple))
            inputs += [(_CONSTRAINTS[str(item.type)], item) for item in items]

    def paste(match: re.Match[str]) -> str:
        name, _, field = match[1].partition(".")
        if not field:
            return operands[name]
        numba = arguments[name][0]
        return str(operator.attrgetter(field)(numba.value if isinstance(numba, StaticType) else numba))

    constraints = [f"={_CONSTRAINTS[str(kind)]}" for kind in outputs] + [constraint for constraint, _ in inputs]
    kind = ir.LiteralStructType(outputs) if len(outputs) > 1 else outputs[0] if outputs else ir.VoidType()
    assembly = ir.InlineAsm(
        ir.FunctionType(kind, [value.type for _, value in inputs]),
        re.sub(r"<([\w.]+)>", paste, text),
        ",".join(constraints if pure else [*constraints, "~{memory}"]),
        side_effect=not pure,
    )
    # `convergent` keeps LLVM from cloning a collective instruction into divergent branches.
    call = builder.call(assembly, [value for _, value in inputs], attrs=("readnone",) if pure else ("convergent",))
    values = [builder.extract_value(call, index) for index in range(len(outputs))] if len(outputs) > 1 else [call]
    for slot, value in zip(updated, values[returned:], strict=False):
        builder.store(value, slot)
    if result == types.void:
        return context.get_dummy_value()
    return context.make_tuple(builder, result, values[:returned]) if vector else values[0]


def libdevice(name: str) -> Callable[[Function], Function]:
    """Make the decorated stub call NVIDIA's function of one float."""

    def decorate(stub: Function) -> Function:
        kind = numba_type(typing.get_type_hints(stub, include_extras=True)["return"])

        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            declared = ir.FunctionType(values[0].type, [values[0].type])
            return builder.call(cgutils.get_or_insert_function(builder.module, declared, name), values)

        return typing.cast(Function, intrinsic(lambda *_: (kind(kind), generate)))

    return decorate


class Shuffle(typing.Protocol):
    def __call__(self, mask: int, value: Value, lane: int, /) -> Value: ...


def by_type_of_value(word: Any, single: Any, double: Any) -> Shuffle:
    """One name for three instructions."""

    def typer(context: Any, mask: Any, value: Any, lane: Any) -> Typed:
        chosen = context.resolve_value_type({types.float64: double, types.float32: single}.get(value, word))
        typed = chosen.get_call_type(context, (mask, value, lane), {})
        return typed, lambda target, builder, _, values: target.get_function(chosen, typed)(builder, values)

    return typing.cast(Shuffle, intrinsic(typer))
