"""Plans `ssd_backward`: two sweeps that keep their states, then work that is parallel over the spans."""

from functools import partial

from ssdnumba.dtypes import FLOAT16, FLOAT32
from ssdnumba.kernels.arguments import KeyWork, Side, Spans, Sums
from ssdnumba.kernels.hopper.config import MAX_PAIRED_DSTATE, SPAN, KeyArguments, KeyGradients, SideMaps
from ssdnumba.kernels.portable.config import PortableKeyGradients
from ssdnumba.kernels.variants import (
    StepGradientArguments,
    StepGradients,
    Ungate,
    UngateArguments,
)
from ssdnumba.layout import Layouts
from ssdnumba.plan import hopper, portable
from ssdnumba.plan.backend import cpu_plan, gpu_backend
from ssdnumba.plan.builder import Builder
from ssdnumba.plan.operand import Operand, Operands, tensor_of
from ssdnumba.plan.plan import Plan, Results, check_countable
from ssdnumba.plan.records import heads_of, sequences_of, steps_of, strip_count
from ssdnumba.plan.row_sums import add_rows
from ssdnumba.plan.tensor_maps import CHANNEL_AXIS, tensor_map
from ssdnumba.problem import DIFFERENTIABLE, Options, Problem, gradient_name, scan_problem
from ssdnumba.runtime.driver import Gpu
from ssdnumba.runtime.language import ELEMENTS
from ssdnumba.tiles.sizes import TILE, WARP, ceil_div, round_up
from ssdnumba.tiles.tensor import ABSENT

SHORTEST_SLICE = 4  # strips; below this a block spends most of its time starting and ending


def _without(operands: Operands, *names: str) -> Operands:
    return {name: operand for name, operand in operands.items() if name not in names}


def _mirrored(operands: Operands, g: Operand) -> Operands:
    """The operands of the sweep from right to left, whose state is the gradient of the forward's."""
    names = {"initial_state": "dfinal_state", "final_state": "dinitial_state", "B": "C", "C": "B"}
    return (
        _without(operands, "z", *names)
        | {ours: operands[theirs] for ours, theirs in names.items() if theirs in operands}
        | {"x": g}
    )


class _Backward:
    def __init__(self, builder: Builder, problem: Problem, backend: str) -> None:
        self.builder, self.problem, self.operands = builder, problem, dict(builder.operands)
        self.on_hopper = backend == "hopper" and self.operands["x"].size > 0
        self.tile_dtype = problem.dtype if self.on_hopper else portable.tile_dtype(problem, self.operands)
        length = SPAN if self.on_hopper else TILE
        per_row = max(0, problem.seqlen - 1) // length
        has_initial, has_final = (int(name in self.operands) for name in ("initial_state", "dfinal_state"))
        self.spans = Spans(length, per_row, problem.batch * per_row, has_initial, has_final, ABSENT)
        if self.tile_dtype == FLOAT16:
            parts = 1 if self.on_hopper else ceil_div(problem.dstate, TILE)  # Hopper rounds a strip's state whole
            units = builder.scratch((self._slots(has_final), strip_count(problem), parts), FLOAT32)
            self.spans = self.spans._replace(units=tensor_of(units))
        # Packed sequences, and the padding after them, may each end in a partial span.
        self.span_count = (
            problem.seqlen // length + problem.nseqs + 1
            if problem.packed
            else problem.batch * ceil_div(problem.seqlen, length)
        )
        check_countable(self.span_count + problem.nseqs, "spans")

    def plan(self) -> None:
        builder, problem, operands = self.builder, self.problem, self.operands
        if self.on_hopper:
            for name in ("x", "B", "C") if "z" in operands else ("x", "B", "C", "dy"):
                operands[name] = hopper.readable(builder, name, operands[name], problem.dtype, CHANNEL_AXIS)
        S, E, g = self._saved_states(self.spans.has_initial), self._saved_states(self.spans.has_final), operands["dy"]
        if "z" in operands:
            g = builder.scratch(g.shape, self.tile_dtype)
            self._sweep(_without(operands, "z") | {"saved": S, "out": g}, reverse=False)
            self._ungate(g)
        else:
            self._sweep(operands | {"saved": S}, reverse=False)
        self._sweep(_mirrored(operands, g) | {"out": operands["dx"], "saved": E}, reverse=True)
        self._step_gradients(self._key_gradients(g, S, E))

    def _sweep(self, operands: Operands, reverse: bool) -> None:
        if self.on_hopper:
            hopper.plan_sweep(self.builder, self.problem, operands, self.spans, reverse)
        else:
            portable.plan_sweep(self.builder, self.problem, operands, self.spans, reverse, self.tile_dtype)

    def _slots(self, has_edge: int) -> int:
        return max(1, self.spans.first_edge + has_edge * self.problem.nseqs)

    def _saved_states(self, has_edge: int) -> Operand:
        shape = self._slots(has_edge), *self.problem.state_shape[1:]
        return self.builder.scratch(shape, self.tile_dtype).permuted(0, 2, 1, 3)

    def _ungate(self, g: Operand) -> None:
        problem, row_values = self.problem, self.problem.nheads * self.problem.headdim
        check_countable(row_values, "channels in a token")
        dy, z, dz = (tensor_of(self.operands[name]) for name in ("dy", "z", "dz"))
        sequences = sequences_of(problem, self.operands)
        arguments = UngateArguments(dy, z, tensor_of(g), dz, sequences, problem.headdim, row_values)
        blocks = problem.batch * problem.seqlen * ceil_div(row_values, Ungate.block_values)
        self.builder.launch("the gradient through the gate", Ungate(), blocks, arguments)

    def _key_gradients(self, g: Operand, S: Operand, E: Operand) -> KeyWork:
        builder, problem, operands, heads = self.builder, self.problem, self.operands, heads_of(self.problem)
        element, batch, seqlen = ELEMENTS[self.tile_dtype], problem.batch, problem.seqlen
        width = min(MAX_PAIRED_DSTATE, round_up(problem.dstate, TILE))
        kernel = KeyGradients(element, width) if self.on_hopper else PortableKeyGradients(element)
        parts = ceil_div(problem.dstate, kernel.width)
        blocks = 2 * self.span_count * problem.ngroups * parts
        # With few spans, slices of each group's strips fill the GPU, and their gradients are added afterwards.
        wanted = max(1, builder.gpu.multiprocessors * kernel.blocks_per_sm // max(1, blocks))
        slices = ceil_div(heads.strips_per_group, max(SHORTEST_SLICE, ceil_div(heads.strips_per_group, wanted)))
        targets = [
            operands[name] if slices == 1 else builder.scratch((slices * batch, *operands[name].shape[1:]), FLOAT32)
            for name in ("dC", "dB")
        ]
        sides = (g, operands["C"], S), (operands["x"], operands["B"], E)
        C_side, B_side = (Side(*map(tensor_of, (*side, target))) for side, target in zip(sides, targets, strict=True))
        terms = strip_count(problem) * parts
        sums = Sums(
            tensor_of(builder.scratch((2, terms, batch, seqlen, 2), FLOAT32)),
            tensor_of(builder.scratch((self.span_count, terms, WARP, 2), FLOAT32)),
            tensor_of(builder.scratch((batch, seqlen, problem.ngroups, parts), FLOAT32)),
            parts,
        )
        sequences, steps = sequences_of(problem, operands), steps_of(problem, operands)
        work = KeyWork((C_side, B_side), sums, self.spans, sequences, heads, steps, batch, problem.ngroups, slices)
        arguments: KeyWork | KeyArguments = work
        if self.on_hopper:
            tokens_map = partial(tensor_map, packed=problem.packed)
            C_maps, B_maps = (SideMaps(tokens_map(v), tokens_map(k), tensor_map(states)) for v, k, states in sides)
            arguments = KeyArguments(C_maps, B_maps, work)
        builder.launch("the gradients of B and C", kernel, blocks * slices, arguments)
        if slices > 1:
            add_rows(builder, dict(zip(("dC", "dB"), targets, strict=True)), slices)
        return work

    def _step_gradients(self, work: KeyWork) -> None:
        builder, operands, nheads = self.builder, self.operands, self.problem.nheads
        skip_width = operands["D"].size // nheads if "D" in operands else 1
        shares = {
            name: builder.scratch((self.span_count, nheads, skip_width if name == "dD" else 1), FLOAT32)
            for name in ("dA", "ddt_bias", "dD")
        }
        arguments = StepGradientArguments(work, nheads, tensor_of(operands["ddt"]), *map(tensor_of, shares.values()))
        blocks = self.span_count * ceil_div(nheads, StepGradients.heads)
        builder.launch("the gradient of dt", StepGradients(), blocks, arguments)
        add_rows(builder, {name: share for name, share in shares.items() if name in operands}, self.span_count)


def plan_backward(layouts: Layouts, options: Options, gpu: Gpu | None) -> Plan:
    problem = scan_problem(layouts, options, also_required=("dy",))
    results: Results = {
        gradient_name(name): (layouts[name].shape, layouts[name].dtype) for name in DIFFERENTIABLE if name in layouts
    }
    if gpu is None:
        return cpu_plan(problem, results)
    builder = Builder(gpu, layouts, results)
    backend, reason = gpu_backend(problem, builder.operands, gpu)
    _Backward(builder, problem, backend).plan()
    return builder.finish(backend, reason, problem)


def plan_state_gradient(layouts: Layouts, options: Options, gpu: Gpu | None) -> Plan:
    """The gradient of the initial state alone, from `dy` with the gate already applied."""
    problem = scan_problem(layouts, options, also_required=("dy",))
    results: Results = {"dinitial_state": (problem.state_shape, problem.state_dtype)}
    if gpu is None:
        return cpu_plan(problem, results)
    builder = Builder(gpu, layouts, results)
    backend, reason = gpu_backend(problem, builder.operands, gpu)
    sweeps = hopper if backend == "hopper" and builder.operands["x"].size > 0 else portable
    sweeps.plan_sweep(builder, problem, _mirrored(builder.operands, builder.operands["dy"]), reverse=True)
    return builder.finish(backend, reason, problem)
