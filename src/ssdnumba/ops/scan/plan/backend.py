"""Chooses the backend, and says why."""

from collections.abc import Mapping

from ssdnumba.dtypes import BFLOAT16, FLOAT16, NAMES, DType
from ssdnumba.errors import ArgumentError
from ssdnumba.ops.scan.kernels.hopper.config import MAX_DSTATE, MAX_PROLOGUE_DSTATE
from ssdnumba.ops.scan.plan.portable import tile_dtype
from ssdnumba.plan.builder import Builder
from ssdnumba.plan.operand import dtypes_of
from ssdnumba.plan.operation import HOPPER, Call, Verdict
from ssdnumba.runtime.driver import Gpu
from ssdnumba.spec.op_spec import Sizes


def _against_hopper(dtype: DType, headdim: int, dstate: int, capability: tuple[int, int], widest: int) -> str | None:
    """Why the Hopper kernels cannot run, if so."""
    if capability != HOPPER:
        return f"the GPU has compute capability {capability[0]}.{capability[1]}, not 9.0"
    if dtype not in (BFLOAT16, FLOAT16):
        return f"x is {dtype}, not bfloat16 or float16"
    if headdim % 8:
        return f"headdim {headdim} is no multiple of 8"
    if dstate % 8 or dstate > widest:
        return f"dstate {dstate} is not a multiple of 8 up to {widest}"
    return None


def choose_backend(builder: Builder, call: Call, rotates: bool = False) -> Verdict:
    """For the scan and for its step."""
    gpu, widest = None if builder.on_cpu else builder.gpu, MAX_PROLOGUE_DSTATE if rotates else MAX_DSTATE
    return backend_for(gpu, call.sizes, dtypes_of(call.operands), call.options.backend, widest)


def backend_for(
    gpu: Gpu | None, sizes: Sizes, dtypes: Mapping[str, DType], named: str | None, widest: int = MAX_DSTATE
) -> Verdict:
    dtype, headdim, dstate = dtypes["x"], sizes["headdim"], sizes["dstate"]
    if gpu is None:
        return Verdict("cpu", "x is on the CPU")
    obstacle = _against_hopper(dtype, headdim, dstate, gpu.capability, widest)
    if named == "hopper" and obstacle:
        raise ArgumentError(f"backend is 'hopper', but {obstacle}; use 'portable', or None")
    if named:
        return Verdict(named, "it was named")
    if obstacle:
        return Verdict("portable", obstacle)
    if tile_dtype(dtypes) != dtype:
        return Verdict("portable", "B, C or z has another dtype than x, so the tiles are float32")
    return Verdict("hopper", f"{NAMES[dtype]} with headdim {headdim} and dstate {dstate} on {gpu.name}")
