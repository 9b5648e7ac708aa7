"""Teaches Numba the vocabulary of `language`, and holds every workaround for numba-cuda.

Our functions have contexts and a pipeline of their own. They avoid Numba's dispatcher, which asks
the driver for a GPU while it compiles. Nothing here changes how anyone else's Numba code compiles.
"""

import numpy as np

if not hasattr(np, "row_stack"):  # numba-cuda names it on import; NumPy 2.5 removed it
    vars(np)["row_stack"] = np.vstack

from numba.cuda import cgutils, types
from numba.cuda.extending import models, register_model
from numba.cuda.typing.templates import AbstractTemplate

from ssdnumba.dsl.numba_bridge.contexts import LOWERINGS, TYPINGS, Typed, intrinsic
from ssdnumba.dsl.numba_bridge.pipeline import compile_to_lto
from ssdnumba.dsl.numba_bridge.values import FrameType, StaticType, TensorMapType, numba_type

# `ptx` takes Numba's names from here, so that the workaround above always runs first.
__all__ = [
    "LOWERINGS",
    "TYPINGS",
    "AbstractTemplate",
    "FrameType",
    "StaticType",
    "TensorMapType",
    "Typed",
    "cgutils",
    "compile_to_lto",
    "intrinsic",
    "models",
    "numba_type",
    "register_model",
    "types",
]
