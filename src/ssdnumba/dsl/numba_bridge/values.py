"""The Numba types of the values in device code."""

import typing
from typing import Any

import numpy as np
from numba.cuda import types
from numba.cuda.extending import models, register_model, typeof_impl
from numba.cuda.typing.templates import AttributeTemplate

from ssdnumba.dsl.language import Double, Long, Pointer, Static, TensorMap
from ssdnumba.dsl.numba_bridge.contexts import LOWERINGS, TYPINGS

SCALARS: dict[Any, Any] = {
    int: types.int32,
    Long: types.int64,
    Pointer: types.int64,
    float: types.float32,
    Double: types.float64,
}


class StaticType(types.Type):
    """The type of one `Static` value. It takes no register."""

    def __init__(self, value: Static) -> None:
        self.value = value
        super().__init__(repr(value))


class TensorMapType(types.Type):
    """A CUtensorMap among a kernel's parameters."""


class FrameType(types.Type):
    """The base of types that point into the frame of the function that made them."""


def numba_type(annotation: Any) -> Any:
    """The Numba type of a scalar, a tensor map, or a plain or named tuple of these."""
    if annotation in SCALARS:
        return SCALARS[annotation]
    if annotation is TensorMap:
        return TensorMapType("tensor_map")
    if typing.get_origin(annotation) is tuple:
        return types.BaseTuple.from_types([numba_type(item) for item in typing.get_args(annotation)])
    fields = typing.get_type_hints(annotation, include_extras=True).values()
    return types.BaseTuple.from_types([numba_type(field) for field in fields], annotation)


def narrowed(value: Any) -> Any:
    """A Python number as a 32-bit one. Numba would give it 64 bits, and widen all that it touches."""
    if type(value) is int:
        return np.int32(value) if -(2**31) <= value < 2**31 else np.int64(value)
    return np.float32(value) if type(value) is float else value


def _type_of(scalar: Any) -> Any:
    return getattr(types, "boolean" if isinstance(scalar, bool) else scalar.dtype.name)


typeof_impl.register(Static)(lambda value, _: StaticType(value))


@register_model(StaticType)
class _StaticModel(models.StructModel):
    def __init__(self, manager: Any, static: StaticType) -> None:
        super().__init__(manager, static, [])


@TYPINGS.register_attr
class _StaticFields(AttributeTemplate):
    key = StaticType

    def generic_resolve(self, static: StaticType, name: str) -> Any:
        value = narrowed(getattr(static.value, name))
        if callable(value):
            return None  # `pipeline` types the methods
        return StaticType(value) if isinstance(value, Static) else _type_of(value)


@LOWERINGS.lower_getattr_generic(StaticType)
def _static_field(context: Any, builder: Any, static: StaticType, _: Any, name: str) -> Any:
    value = narrowed(getattr(static.value, name))
    if isinstance(value, Static):
        return context.get_constant_null(StaticType(value))
    return context.get_constant_generic(builder, _type_of(value), value)


@LOWERINGS.lower_constant(StaticType)
def _static_constant(context: Any, builder: Any, static: StaticType, _: Static) -> Any:
    return context.get_constant_null(static)
