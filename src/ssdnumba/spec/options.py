"""The kinds of arguments that are not tensors. An operation's options are a named tuple of these."""

import math
import operator
from typing import Annotated, Any, NamedTuple

from ssdnumba.dtypes import CPU_FLOATS, DType
from ssdnumba.errors import ArgumentError, ArgumentTypeError

BACKENDS = ("hopper", "portable", "cpu")
ACTIVATIONS = (None, "silu", "swish")
FLOAT_NAMES = {dtype.name: dtype for dtype in CPU_FLOATS}
NO_LIMIT = (-math.inf, math.inf)


def _flag(_: str, value: Any) -> bool:
    return bool(value)


def _backend(name: str, value: Any) -> Any:
    if value is not None and value not in BACKENDS:
        raise ArgumentError(f"{name} is {value!r}; one of {', '.join(BACKENDS)}, or None, is needed")
    return value


def _limits(name: str, value: Any) -> tuple[float, float]:
    try:
        lower, upper = value
        lower, upper = float(lower), float(upper)
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"{name} is {value!r}; a pair of numbers is needed") from error
    if not lower <= upper:
        raise ArgumentError(f"{name} is {value!r}; a lower limit and then an upper one are needed")
    return lower, upper


def _activation(name: str, value: Any) -> str | None:
    if value not in ACTIVATIONS:
        raise ArgumentError(f"{name} is {value!r}; 'silu' (or 'swish'), or None, is needed")
    return None if value is None else "silu"


def _size(name: str, value: Any) -> int:
    try:
        size = operator.index(value)
    except TypeError as error:
        raise ArgumentTypeError(f"{name} is {value!r}; an integer is needed") from error
    if size < 1:
        raise ArgumentError(f"{name} is {size}; at least 1 is needed")
    return size


def _epsilon(name: str, value: Any) -> float:
    try:
        epsilon = float(value)
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"{name} is {value!r}; a number is needed") from error
    if not epsilon >= 0:
        raise ArgumentError(f"{name} is {epsilon}; at least 0 is needed")
    return epsilon


def read_dtype(name: str, value: Any, allowed: tuple[DType, ...] = CPU_FLOATS) -> DType:
    """A name, or any framework's."""
    spelled = getattr(value, "__name__", str(value)).rpartition(".")[2]
    for known in allowed:
        if known.name == spelled:
            return known
    *others, last = (known.name for known in allowed)
    raise ArgumentTypeError(f"{name} is {value!r}; {', '.join(others)} or {last} is needed")


def _float_name(name: str, value: Any) -> str | None:
    """As text, which an operator's schema can hold and `torch.compile` can follow."""
    if value is None or (isinstance(value, str) and value in FLOAT_NAMES):
        return value
    spelled = str(value).rpartition(".")[2]
    return spelled if spelled in FLOAT_NAMES else read_dtype(name, value).name


OptionalFloatName = Annotated[str | None, _float_name]
FloatType = Annotated[DType, read_dtype]
Activation = Annotated[str | None, _activation]
Size = Annotated[int, _size]
OptionalSize = Annotated[int | None, lambda name, value: None if value is None else _size(name, value)]
Epsilon = Annotated[float, _epsilon]
Flag = Annotated[bool, _flag]
Backend = Annotated[str | None, _backend]
Limits = Annotated[tuple[float, float], _limits]


class BackendOnly(NamedTuple):
    backend: Backend = None
