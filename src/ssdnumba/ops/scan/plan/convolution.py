"""Whether the Hopper chunk scan should convolve the mixer's x on the chip."""

from ssdnumba.dsl.tiles.sizes import TILE
from ssdnumba.ops.scan.kernels.hopper.config import MAX_PROLOGUE_DSTATE, ConvolvingChunkScan
from ssdnumba.ops.scan.plan.backend import choose_backend
from ssdnumba.ops.scan.plan.bundlings import hopper_bundlings
from ssdnumba.ops.scan.plan.documents import packed_problem
from ssdnumba.ops.scan.plan.estimates import expected_microseconds
from ssdnumba.ops.scan.plan.hopper import variants_for
from ssdnumba.ops.scan.plan.launches import choose
from ssdnumba.ops.scan.plan.records import convolves, without_convolution
from ssdnumba.ops.scan.plan.saved import saved_states_of
from ssdnumba.ops.scan.plan.timings import H100
from ssdnumba.ops.scan.spec import Problem
from ssdnumba.plan.builder import Builder
from ssdnumba.plan.operand import Operands
from ssdnumba.plan.operation import Call
from ssdnumba.plan.tensor_maps import CHANNEL_AXIS, tma_can_read

KEPT_BY_L2 = 25 << 20  # bytes, from one kernel to the next


def against_convolving(builder: Builder, call: Call) -> str | None:
    """Why x is better convolved before the scan, if so. The call is the scan's, with `out` and `conv_weight`."""
    if obstacle := _obstacle(builder, call):
        return obstacle
    problem, operands = Problem.of(call), call.operands
    x, is_backward = operands["x"], "dy" in operands
    if "marks" in operands:
        problem = packed_problem(problem)
    if is_backward:
        operands = {name: each for name, each in operands.items() if name != "dy"} | {"saved": x, "convolved_x": x}
    # A forward that saves states chooses as a plain one does, or summaries might cut its y elsewhere.
    saved = {"saved": x} if saved_states_of(builder, call) else {}
    on_chip, apart = (
        _microseconds(builder, problem, each, saved) for each in (operands, without_convolution(operands))
    )
    on_chip += H100.launch  # for the convolution's states
    apart += max(0, 2 * x.size * x.dtype.itemsize - KEPT_BY_L2) / (H100.memory_share * builder.gpu.memory_rate)
    return None if pays(on_chip, apart) else "that is faster at these sizes"


def pays(on_chip: float, apart: float) -> bool:
    return on_chip < apart


def _microseconds(builder: Builder, problem: Problem, operands: Operands, unweighed: Operands) -> float:
    """Of the scan. Another length may choose this way, so its kernels are among the alternatives."""
    bundlings = hopper_bundlings(problem, builder.gpu, operands, problem.headdim % TILE > 0 and not convolves(operands))
    builder.alternatives += variants_for(problem, operands | unweighed, bundlings)
    return expected_microseconds(problem, choose(builder, problem, operands, bundlings))


def _obstacle(builder: Builder, call: Call) -> str | None:
    operands, sizes, x = call.operands, call.sizes, call.operands["x"]
    if choose_backend(builder, call).backend != "hopper" or not x.size:
        return "only the Hopper kernels can convolve it"
    if sizes["dstate"] > MAX_PROLOGUE_DSTATE:
        return f"dstate is over {MAX_PROLOGUE_DSTATE}"
    if operands["conv_weight"].shape[1] != ConvolvingChunkScan.width:
        return f"the width is not {ConvolvingChunkScan.width}"
    if not tma_can_read(x, CHANNEL_AXIS) or ("marks" in operands and x.merged(0) is None):
        return "its strides would need a copy"
    if "dy" in operands and "marks" in operands:
        return "the backward does not cut the scan at documents"
    return None
