"""Arrays of registers. They stay in registers only while every index is a constant after unrolling."""

import operator
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from llvmlite import ir

from ssdnumba.dsl.language import Count
from ssdnumba.dsl.numba_bridge import (
    LOWERINGS,
    TYPINGS,
    AbstractTemplate,
    FrameType,
    Typed,
    cgutils,
    intrinsic,
    models,
    register_model,
    types,
)

Value = TypeVar("Value")


class Registers(Protocol[Value]):
    def __len__(self) -> int: ...
    def __getitem__(self, index: int) -> Value: ...
    def __setitem__(self, index: int, value: Value) -> None: ...


Floats = Registers[float]
Words = Registers[int]  # 32 raw bits each, most often a pair of 16-bit floats


class RegistersType(FrameType):
    def __init__(self, dtype: Any, count: int) -> None:
        self.dtype, self.count = dtype, count
        super().__init__(f"registers({dtype}, {count})")

    @property
    def columns(self) -> int:
        """As a wgmma accumulator: 128 threads share 64 rows."""
        return 2 * self.count


@register_model(RegistersType)
class _RegistersModel(models.PrimitiveModel):
    def __init__(self, manager: Any, array: RegistersType) -> None:
        super().__init__(manager, array, manager.lookup(array.dtype).get_data_type().as_pointer())


def slots(builder: Any, array: RegistersType, pointer: Any) -> list[Any]:
    return [builder.gep(pointer, [ir.IntType(32)(index)]) for index in range(array.count)]


def _allocator(dtype: Any) -> Any:
    def typer(_: Any, count: Any) -> Typed:
        array = RegistersType(dtype, count.value.count)

        def generate(context: Any, builder: Any, *_: Any) -> Any:
            whole = cgutils.alloca_once(builder, ir.ArrayType(context.get_data_type(dtype), array.count))
            return builder.bitcast(whole, context.get_value_type(array))

        return array(count), generate

    return intrinsic(typer)


if TYPE_CHECKING:

    def floats(count: Count) -> Floats: ...
    def words(count: Count) -> Words: ...
    def doubles(count: Count) -> Floats: ...
    def counter() -> Words: ...
    def part_of(registers: Floats, count: Count, index: int) -> Floats: ...
    def pin(registers: Floats | Words) -> None: ...
    def discard(registers: Floats) -> None: ...

else:
    floats, words, doubles = _allocator(types.float32), _allocator(types.int32), _allocator(types.float64)

    @intrinsic
    def counter(_: Any) -> Typed:
        """One word that starts at 0."""

        def generate(context: Any, builder: Any, *_: Any) -> Any:
            return cgutils.alloca_once_value(builder, ir.IntType(32)(0))

        return RegistersType(types.int32, 1)(), generate

    @intrinsic
    def part_of(_: Any, array: RegistersType, count: Any, index: Any) -> Typed:
        """One of the runs of `count`, as an array that shares these registers."""
        part = RegistersType(array.dtype, count.value.count)

        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return builder.gep(values[0], [builder.mul(values[2], ir.IntType(32)(part.count))])

        return part(array, count, types.int32), generate

    @intrinsic
    def pin(_: Any, array: RegistersType) -> Typed:
        """Stop the compiler from moving reads or writes of these registers across this point."""

        def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
            kind = context.get_data_type(array.dtype)
            constraints = "=f,0" if array.dtype == types.float32 else "=r,0"
            nothing = ir.InlineAsm(ir.FunctionType(kind, [kind]), "", constraints, side_effect=True)
            for slot in slots(builder, array, values[0]):
                builder.store(builder.call(nothing, [builder.load(slot)]), slot)

        return types.void(array), generate

    @intrinsic
    def discard(_: Any, array: RegistersType) -> Typed:
        """Declare the values dead, or they stay live around a loop as the unused input of wgmma."""

        def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
            for slot in slots(builder, array, values[0]):
                builder.store(ir.Constant(ir.FloatType(), ir.Undefined), slot)

        return types.void(array), generate


@TYPINGS.register_global(len)
class _Length(AbstractTemplate):
    def generic(self, arguments: Any, _: Any) -> Any:
        return types.int32(*arguments) if isinstance(arguments[0], RegistersType) else None


@TYPINGS.register_global(operator.getitem)
class _Read(AbstractTemplate):
    def generic(self, arguments: Any, _: Any) -> Any:
        array = arguments[0]
        return array.dtype(array, types.int32) if isinstance(array, RegistersType) else None


@TYPINGS.register_global(operator.setitem)
class _Write(AbstractTemplate):
    def generic(self, arguments: Any, _: Any) -> Any:
        array = arguments[0]
        return types.void(array, types.int32, array.dtype) if isinstance(array, RegistersType) else None


@LOWERINGS.lower(len, RegistersType)
def _length(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return ir.IntType(32)(signature.args[0].count)


@LOWERINGS.lower(operator.getitem, RegistersType, types.int32)
def _read(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.load(builder.gep(values[0], [values[1]]))


@LOWERINGS.lower(operator.setitem, RegistersType, types.int32, types.Any)
def _write(context: Any, builder: Any, signature: Any, values: Any) -> None:
    builder.store(values[2], builder.gep(values[0], [values[1]]))
