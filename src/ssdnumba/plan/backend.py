"""Chooses the backend, and says why."""

from ssdnumba.dtypes import BFLOAT16, FLOAT16, DType
from ssdnumba.errors import ArgumentError
from ssdnumba.kernels.hopper.config import MAX_DSTATE
from ssdnumba.plan.operand import Operands
from ssdnumba.plan.plan import Plan, Results, check_countable
from ssdnumba.plan.portable import has_mixed_dtypes
from ssdnumba.problem import Problem
from ssdnumba.runtime.driver import Gpu

HOPPER = (9, 0)


def cpu_plan(problem: Problem, results: Results) -> Plan:
    if problem.options.backend not in (None, "cpu"):
        raise ArgumentError(f"backend is {problem.options.backend!r}, but x is on the CPU; tensors on a GPU are needed")
    return Plan("cpu", "x is on the CPU", results=results, problem=problem)


def against_hopper(dtype: DType, headdim: int, dstate: int, capability: tuple[int, int]) -> str | None:
    """Why the Hopper kernels cannot run, if so."""
    if capability != HOPPER:
        return f"the GPU has compute capability {capability[0]}.{capability[1]}, not 9.0"
    if dtype not in (BFLOAT16, FLOAT16):
        return f"x is {dtype}, not bfloat16 or float16"
    if headdim % 8:
        return f"headdim {headdim} is no multiple of 8"
    if dstate % 8 or dstate > MAX_DSTATE:
        return f"dstate {dstate} is not a multiple of 8 up to {MAX_DSTATE}"
    return None


def gpu_backend(problem: Problem, operands: Operands, gpu: Gpu) -> tuple[str, str]:
    """The backend's name, and the reason."""
    for operand in operands.values():
        check_countable(max(operand.shape, default=0), f"elements along one axis of {operand.address.buffer}")
    named = problem.options.backend
    obstacle = against_hopper(problem.dtype, problem.headdim, problem.dstate, gpu.capability)
    if named == "cpu":
        raise ArgumentError("backend is 'cpu', but x is on a GPU; tensors on the CPU are needed")
    if named == "hopper" and obstacle:
        raise ArgumentError(f"backend is 'hopper', but {obstacle}; use 'portable', or None")
    if named:
        return named, "it was named"
    if obstacle:
        return "portable", obstacle
    if has_mixed_dtypes(problem, operands):
        return "portable", "B, C or z has another dtype than x, so the tiles are float32"
    return "hopper", f"{problem.dtype} with headdim {problem.headdim} and dstate {problem.dstate} on {gpu.name}"
