"""Gives an adapter's function the signature of the core's."""

import inspect
from collections.abc import Callable, Collection
from typing import Any


def with_signature(
    function: Callable[..., Any], call: Callable[[dict[str, Any]], Any], module: str, without: Collection[str] = ()
) -> Any:
    """`call` gets all arguments by name. `Signature.bind` takes 10 us, so it only words the errors."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name not in without]
    signature, names = inspect.Signature(parameters), {each.name for each in parameters}
    by_position = [each.name for each in parameters if each.kind is not each.KEYWORD_ONLY]
    defaults = {each.name: each.default for each in parameters if each.default is not each.empty}

    def adapted(*arguments: Any, **keywords: Any) -> Any:
        given = dict(zip(by_position, arguments, strict=False)) | keywords
        named = defaults | given
        if len(given) != len(arguments) + len(keywords) or named.keys() != names:
            signature.bind(*arguments, **keywords)
        return call(named)

    # `torch.compile` keeps its graphs, and its limit on them, with the code object.
    adapted.__code__ = adapted.__code__.replace(co_name=function.__name__)
    adapted.__name__ = adapted.__qualname__ = function.__name__
    adapted.__module__, adapted.__doc__, vars(adapted)["__signature__"] = module, function.__doc__, signature
    return adapted
