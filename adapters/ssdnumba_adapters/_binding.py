"""Gives an adapter's function the signature of the core's."""

import inspect
from collections.abc import Callable, Collection
from typing import Any


def with_signature(
    function: Callable[..., Any],
    call: Callable[[dict[str, Any]], Any],
    module: str,
    without: Collection[str] = (),
    flags: dict[str, bool] | None = None,
) -> Any:
    """`call` gets all arguments by name. `flags` are more keywords, with their defaults.

    The function is written out, as `dataclasses` does it, because binding arguments in Python takes 3 to 10 us.
    """
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name not in without]
    parameters += [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, annotation=bool) for name in flags or ()]
    bare = inspect.Signature([each.replace(annotation=each.empty, default=each.empty) for each in parameters])
    by_name = ", ".join(f"{each.name!r}: {each.name}" for each in parameters)
    names: dict[str, Any] = {}
    exec(
        f"def bind(call):\n def {function.__name__}{bare}: return call({{{by_name}}})\n return {function.__name__}",
        names,
    )
    adapted = names["bind"](call)
    adapted.__defaults__ = function.__defaults__
    adapted.__kwdefaults__ = {
        name: value for name, value in (function.__kwdefaults__ or {}).items() if name not in without
    } | (flags or {})
    adapted.__module__, adapted.__qualname__, adapted.__doc__ = module, function.__name__, function.__doc__
    adapted.__annotations__ = {each.name: each.annotation for each in parameters}
    return adapted
