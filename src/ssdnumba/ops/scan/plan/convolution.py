"""Whether the Hopper chunk scan should convolve the mixer's x on the chip."""

from ssdnumba.dsl.tiles.sizes import TILE
from ssdnumba.ops.scan.kernels.hopper.config import MAX_PROLOGUE_DSTATE, ConvolvingChunkScan
from ssdnumba.ops.scan.plan.backend import choose_backend
from ssdnumba.ops.scan.plan.bundlings import hopper_bundlings
from ssdnumba.ops.scan.plan.documents import packed_problem
from ssdnumba.ops.scan.plan.estimates import expected_microseconds
from ssdnumba.ops.scan.plan.hopper import kernel_for
from ssdnumba.ops.scan.plan.launches import choose
from ssdnumba.ops.scan.plan.records import without_convolution
from ssdnumba.ops.scan.plan.saved import saved_states_of
from ssdnumba.ops.scan.plan.timings import H100
from ssdnumba.ops.scan.spec import Problem
from ssdnumba.plan.builder import Builder
from ssdnumba.plan.operation import Call
from ssdnumba.plan.tensor_maps import CHANNEL_AXIS, tma_can_read


def against_convolving(builder: Builder, call: Call) -> str | None:
    """Why x is better convolved before the scan, if so. The call is the scan's, with `out` and `conv_weight`."""
    if obstacle := _obstacle(builder, call):
        return obstacle
    problem, operands = Problem.of(call), call.operands
    if "dy" in operands or saved_states_of(builder, call):
        operands = operands | {"saved": operands["x"]}
    if "marks" in operands:
        problem = packed_problem(problem)
    # The plain forward's times decide for every pass, or saving states could change where summaries cut y.
    times = []
    for given in (operands, without_convolution(operands)):
        names, may_mix = (
            given.keys() & {"out", "conv_weight"},
            "conv_weight" not in given and problem.headdim % TILE > 0,
        )
        bundlings = hopper_bundlings(problem, builder.gpu, names, may_mix)
        builder.alternatives += [kernel_for(problem, given, bundling) for bundling in bundlings]
        times.append(expected_microseconds(problem, choose(builder, problem, given, bundlings)))
    x = operands["x"]
    convolving_first = 2 * x.size * x.dtype.itemsize / (H100.memory_share * builder.gpu.memory_rate)
    # The convolution's states take one more launch.
    return None if pays(times[0] + H100.launch, times[1] + convolving_first) else "that is faster at these sizes"


def pays(on_chip: float, apart: float) -> bool:
    return on_chip < apart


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
