"""What Numba knows while it compiles a kernel: numbers, tuples, loops, and what we register.

Numba's own contexts hold all of NumPy too. Loading that, and searching it at each operator, is slow.
"""

from collections.abc import Callable
from typing import Any

from numba.cuda import types
from numba.cuda.core import imputils
from numba.cuda.cpython import builtins, iterators, numbers, rangeobj, tupleobj
from numba.cuda.target import CUDATargetContext, CUDATypingContext
from numba.cuda.typing import builtins as builtin_typings
from numba.cuda.typing import collections, templates

Typed = tuple[Any, Callable[..., Any]]  # what an intrinsic returns: a signature and its code generator

TYPINGS, LOWERINGS = templates.Registry(), imputils.Registry()


class _TypingContext(CUDATypingContext):
    def refresh(self) -> None:
        for module in (builtin_typings, collections):
            self.install_registry(module.registry)
        self.install_registry(TYPINGS)


class _TargetContext(CUDATargetContext):
    def refresh(self) -> None:
        for module in (numbers, iterators, tupleobj, rangeobj, builtins):
            self.install_registry(module.registry)
        self.install_registry(LOWERINGS)
        self.typing_context.refresh()


TYPING = _TypingContext()
TARGET = _TargetContext(TYPING)


class _Intrinsic:
    """Stands for a typer in Python and in Numba's IR."""

    def __init__(self, name: str) -> None:
        self.__name__ = name

    def __call__(self, *_: Any) -> None:
        raise NotImplementedError(f"{self.__name__} exists only in device code")


def intrinsic(typer: Callable[..., Typed]) -> Any:
    """As Numba's, which would load its own contexts and refresh them at every call."""
    handle, known = _Intrinsic(typer.__name__), dict[tuple[Any, ...], Any]()

    class Template(templates.AbstractTemplate):
        key = handle

        def generic(self, arguments: tuple[Any, ...], _: Any) -> Any:
            if arguments not in known:
                typed, generate = typer(TYPING, *arguments)
                TARGET.insert_func_defn([(generate, (handle, typed.args), typed.args)])
                known[arguments] = typed
            return known[arguments]

        def get_impl_key(self, typed: Any) -> Any:
            return handle, typed.args

    TYPINGS.register_global(handle, types.Function(Template))
    return handle
