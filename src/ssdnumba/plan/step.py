"""Plans `ssd_step`."""

from ssdnumba.kernels.variants import Decode, DecodeArguments
from ssdnumba.layout import ALIGNMENT, Layouts
from ssdnumba.plan.backend import HOPPER, cpu_plan, gpu_backend
from ssdnumba.plan.builder import Builder
from ssdnumba.plan.operand import tensor_of
from ssdnumba.plan.plan import Plan, Results, check_countable
from ssdnumba.plan.records import steps_of
from ssdnumba.problem import Options, step_problem
from ssdnumba.runtime.driver import Gpu
from ssdnumba.runtime.language import ELEMENTS
from ssdnumba.tiles.sizes import WARP, ceil_div


def plan_step(layouts: Layouts, options: Options, gpu: Gpu | None) -> Plan:
    problem = step_problem(layouts, options)
    results: Results = {} if "out" in layouts else {"out": (layouts["x"].shape, problem.dtype)}
    if gpu is None:
        return cpu_plan(problem, results)
    builder = Builder(gpu, layouts, results)
    operands, state = builder.operands, builder.operands["state"]
    backend, steps = gpu_backend(problem, operands, gpu)[0], steps_of(problem, operands)
    whole_vectors = problem.dstate * state.dtype.itemsize % ALIGNMENT == 0
    vectors = whole_vectors and state.is_vectorisable(3) and steps.A.strides[2] == 0
    kernel = Decode(ELEMENTS[state.dtype], vectors, starts_early=gpu.capability >= HOPPER)
    keys_in_pairs = vectors and all(
        keys.dtype.itemsize == 2 and keys.is_vectorisable(2, 4) for keys in (operands["B"], operands["C"])
    )
    lane_bits = (min(WARP, max(kernel.rows, ceil_div(problem.dstate, kernel.width.count))) - 1).bit_length()
    warps_per_head = ceil_div(problem.headdim, (WARP >> lane_bits) * kernel.rows)
    warps = problem.batch * problem.nheads * warps_per_head
    check_countable(warps, "warps")
    x, B, C, D, z, y, indices = (
        tensor_of(operands.get(name)) for name in ("x", "B", "C", "D", "z", "out", "state_indices")
    )
    arguments = DecodeArguments(
        tensor_of(state), x, B, C, D, z, y, indices, steps, state.shape[0], problem.nheads,
        problem.nheads // problem.ngroups, problem.headdim, problem.dstate,
        int(keys_in_pairs), lane_bits, warps_per_head, warps,
    )  # fmt: skip
    purpose = "16 bytes of state at a time" if vectors else "one value of state at a time"
    builder.launch(purpose, kernel, ceil_div(warps, kernel.threads // WARP), arguments)
    return builder.finish(backend, "the step is the same on every GPU", problem)
