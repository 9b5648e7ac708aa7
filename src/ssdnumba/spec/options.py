"""The kinds of arguments that are not tensors. An operation's options are a named tuple of these."""

import math
from typing import Annotated, Any

from ssdnumba.errors import ArgumentError, ArgumentTypeError

BACKENDS = ("hopper", "portable", "cpu")
NO_LIMIT = (-math.inf, math.inf)


def _flag(_: str, value: Any) -> bool:
    return bool(value)


def _backend(name: str, value: Any) -> Any:
    if value is not None and value not in BACKENDS:
        raise ArgumentError(f"{name} is {value!r}; one of {', '.join(BACKENDS)}, or None, is needed")
    return value


def _limits(name: str, value: Any) -> tuple[float, float]:
    try:
        lower, upper = map(float, value)
    except (TypeError, ValueError) as error:
        raise ArgumentTypeError(f"{name} is {value!r}; a pair of numbers is needed") from error
    if not lower <= upper:
        raise ArgumentError(f"{name} is {value!r}; a lower limit and then an upper one are needed")
    return lower, upper


Flag = Annotated[bool, _flag]
Backend = Annotated[str | None, _backend]
Limits = Annotated[tuple[float, float], _limits]
