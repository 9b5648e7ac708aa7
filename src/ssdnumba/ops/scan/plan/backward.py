"""Plans `ssd_backward`: two chunk scans that keep their states, then work that is parallel over the intervals."""

from collections.abc import Callable
from functools import partial

from ssdnumba.dsl.language import ELEMENTS
from ssdnumba.dsl.tiles.phases import TILE_ANGLES
from ssdnumba.dsl.tiles.sizes import TILE, ceil_div, round_up
from ssdnumba.dsl.tiles.tensor import VectorOfShortRow
from ssdnumba.dtypes import FLOAT16, FLOAT32
from ssdnumba.ops.scan.cpu.backward import backward, state_gradient
from ssdnumba.ops.scan.cpu.forward import forward
from ssdnumba.ops.scan.kernels.arguments import GradBCJob, Side, Sums
from ssdnumba.ops.scan.kernels.config import GradDt, GradDtArguments, GradOwnDt, StateTorques, StateTorquesArguments
from ssdnumba.ops.scan.kernels.hopper.grad_bc_config import GradBC, GradBCArguments, GradQK, GradQKArguments, SideMaps
from ssdnumba.ops.scan.kernels.portable.config import PortableGradBC
from ssdnumba.ops.scan.plan import hopper, portable, schedule
from ssdnumba.ops.scan.plan.backend import choose_backend
from ssdnumba.ops.scan.plan.documents import BY_TOKEN, as_decays
from ssdnumba.ops.scan.plan.records import (
    by_channel,
    dt_params_of,
    head_tile_count,
    heads_of,
    interval_count,
    rotates,
    rotation_of,
    without_convolution,
)
from ssdnumba.ops.scan.plan.saved import intervals_of, saved_states_of, slot_count
from ssdnumba.ops.scan.spec import Problem
from ssdnumba.plan.builder import Builder, check_countable
from ssdnumba.plan.documents import with_marks
from ssdnumba.plan.operand import Operand, Operands, common_vector, dtypes_of, tensor_of
from ssdnumba.plan.operation import Call, Verdict, can_start_early
from ssdnumba.plan.row_sums import add_rows
from ssdnumba.plan.sequences import sequences_of
from ssdnumba.plan.tensor_maps import CHANNEL_AXIS, tensor_map

# Plans the gradient of what follows the scan: from y, which it gets, into the second operand.
Epilogue = Callable[[Operand, Operand], None]


def _without(operands: Operands, *names: str) -> Operands:
    return {name: operand for name, operand in operands.items() if name not in names}


def _mirrored(operands: Operands, g: Operand) -> Operands:
    """The operands of the chunk scan from right to left, whose state is the gradient of the forward's."""
    names = {"initial_state": "dfinal_state", "final_state": "dinitial_state", "B": "C", "C": "B"}
    names |= {"B_bias": "C_bias", "C_bias": "B_bias"}
    return (
        _without(operands, "z", "dy", "dz", *names)
        | {ours: operands[theirs] for ours, theirs in names.items() if theirs in operands}
        | {"x": g}
    )


class _Backward:
    def __init__(self, builder: Builder, problem: Problem, operands: Operands, backend: str) -> None:
        self.builder, self.problem, self.operands = builder, problem, dict(operands)
        self.on_hopper = backend == "hopper" and self.operands["x"].size > 0
        self.tile_dtype = problem.dtype if self.on_hopper else portable.tile_dtype(dtypes_of(operands))
        has_initial, has_final = "initial_state" in operands, "dfinal_state" in operands
        self.intervals = intervals_of(problem.batch, problem.seqlen, self.on_hopper, has_initial, has_final)
        if self.tile_dtype == FLOAT16:
            parts = 1 if self.on_hopper else ceil_div(problem.dstate, TILE)  # Hopper rounds a head tile's state whole
            units = builder.scratch(
                (slot_count(self.intervals, problem.nseqs, has_final), head_tile_count(problem), parts), FLOAT32
            )
            self.intervals = self.intervals._replace(units=tensor_of(units))
        self.interval_count = interval_count(problem, self.intervals.length)
        check_countable(self.interval_count + problem.nseqs, "intervals")

    def plan(self, epilogue: Epilogue | None, kept: Operand | None) -> None:
        """`kept` are the forward's states. With an epilogue its y is then among the operands."""
        builder, problem, operands = self.builder, self.problem, self.operands
        if self.on_hopper:
            for name in ("x", "B", "C") if "z" in operands or epilogue else ("x", "B", "C", "dy"):
                operands[name] = hopper.readable(builder, name, operands[name], problem.dtype, CHANNEL_AXIS)
        S, E = kept or self._saved_states(self.intervals.has_initial), self._saved_states(self.intervals.has_final)
        g, first_pass = operands["dy"], _without(operands, "dy") | {"saved": S}
        if "z" in operands:
            g = builder.scratch(g.shape, self.tile_dtype)
            self._chunk_scan(operands | {"saved": S, "out": g}, reverse=False)
        elif epilogue and kept:
            epilogue(operands["y"], g)
        elif epilogue:
            with builder.scope():
                y = builder.scratch(g.shape, g.dtype)
                self._chunk_scan(first_pass | {"out": y}, reverse=False)
                epilogue(y, g)
            self.operands = operands = without_convolution(operands) | {"x": operands.get("convolved_x", operands["x"])}
        elif not kept:
            self._chunk_scan(first_pass, reverse=False)
        self._chunk_scan(_mirrored(operands, g) | {"out": operands["dx"], "saved": E}, reverse=True)
        job = self._grad_bc(g, S, E)
        self._grad_dt(job)
        if "boundary_torques" in operands:
            self._torques(job, S)

    def _chunk_scan(self, operands: Operands, reverse: bool) -> None:
        with self.builder.scope():
            if self.on_hopper:
                hopper.plan_chunk_scan(self.builder, self.problem, operands, self.intervals, reverse)
            else:
                portable.plan_chunk_scan(self.builder, self.problem, operands, self.intervals, reverse, self.tile_dtype)

    def _saved_states(self, has_edge: int) -> Operand:
        slots = slot_count(self.intervals, self.problem.nseqs, has_edge)
        return self.builder.scratch((slots, *self.problem.state_shape[1:]), self.tile_dtype)

    def _grad_bc(self, g: Operand, S: Operand, E: Operand) -> GradBCJob:
        """Returns its job as `grad_dt` should see it."""
        builder, problem, operands, heads = self.builder, self.problem, self.operands, heads_of(self.problem)
        element, batch, seqlen, turns = ELEMENTS[self.tile_dtype], problem.batch, problem.seqlen, rotates(operands)
        variant = GradQK if turns else GradBC if self.on_hopper else PortableGradBC
        tasks = self.interval_count * problem.ngroups * variant.blocks_per_task
        resident = builder.gpu.multiprocessors * variant(element, TILE).blocks_per_sm
        widest = TILE if turns else 2 * TILE
        width, splits = schedule.choose_shares(tasks, problem.dstate, widest, heads.head_tiles_per_group, resident)
        parts = ceil_div(problem.dstate, width)
        targets = [
            operands[name] if splits == 1 else builder.scratch((splits * batch, *operands[name].shape[1:]), FLOAT32)
            for name in ("dC", "dB")
        ]
        sides = (g, operands["C"], by_channel(S)), (operands["x"], operands["B"], by_channel(E))
        C_side, B_side = (Side(*map(tensor_of, (*side, target))) for side, target in zip(sides, targets, strict=True))
        terms, places = head_tile_count(problem) * parts, round_up(batch * seqlen + 4 * self.interval_count, 4)
        sums = Sums(
            tensor_of(builder.scratch((places, terms, 4), FLOAT32)),
            tensor_of(builder.scratch((self.interval_count, terms, 8), FLOAT32)),
            tensor_of(builder.scratch((parts, problem.nheads if turns else problem.ngroups, places), FLOAT32)),
            parts,
        )
        sequences, dt_params = (
            sequences_of(operands, problem.nseqs, problem.seqlen),
            dt_params_of(operands, problem.options),
        )
        counts = batch, problem.ngroups, splits, int("down_dt" in operands)
        job = GradBCJob((C_side, B_side), sums, self.intervals, sequences, heads, dt_params, *counts)
        arguments: tuple[object, ...] = job
        if self.on_hopper:
            tokens_map = partial(tensor_map, packed=problem.packed)
            C_maps, B_maps = (
                SideMaps(tokens_map(values), tokens_map(bc), tensor_map(states)) for values, bc, states in sides
            )
            arguments = GradBCArguments(C_maps, B_maps, job)
            if turns:
                names = "dlast_k", "dC_bias_shares", "dB_bias_shares", "token_torques"
                dlast_k, of_C, of_B, torques = (tensor_of(operands.get(name)) for name in names)
                arguments = GradQKArguments(arguments, rotation_of(operands), dlast_k, (of_C, of_B), torques)
        builder.launch("the gradients of B and C", variant(element, width), tasks * parts * splits, arguments)
        if splits > 1:
            add_rows(builder, dict(zip(("dC", "dB"), targets, strict=True)), operands, splits)
        return job._replace(heads=heads_of(problem._replace(ngroups=problem.nheads))) if turns else job

    def _grad_dt(self, job: GradBCJob) -> None:
        builder, operands, nheads = self.builder, self.operands, self.problem.nheads
        skip_width = operands["D"].size // nheads if "D" in operands else 1
        shares = {
            name: builder.scratch((self.interval_count, nheads, skip_width if name == "dD" else 1), FLOAT32)
            for name in ("dA", "ddt_bias", "dD")
        }
        targets = operands["ddt"], operands.get("dlog_decay"), *shares.values()
        of_own_dt = operands.get("down_dt"), operands.get("g_dot_x")
        arguments = GradDtArguments(job, nheads, *map(tensor_of, (*targets, *of_own_dt)))
        blocks = self.interval_count * ceil_div(nheads, GradDt.heads)
        variant = GradOwnDt if "down_dt" in operands else GradDt
        builder.launch("the gradient of dt", variant(can_start_early(builder)), blocks, arguments)
        if wanted := {name: share for name, share in shares.items() if name in operands}:
            add_rows(builder, wanted, operands, self.interval_count)

    def _torques(self, job: GradBCJob, S: Operand) -> None:
        torques, nheads = self.operands["boundary_torques"], self.problem.nheads
        vector = common_vector([S], 4, self.problem.dstate)  # only the tiles that turn are read
        kernel = StateTorques(VectorOfShortRow(vector.element, vector.count), can_start_early(self.builder))
        tiles = torques.shape[3] // TILE_ANGLES
        blocks = self.interval_count * ceil_div(nheads * tiles, kernel.warps)
        arguments = StateTorquesArguments(job, tensor_of(torques), nheads, tiles)
        self.builder.launch("the gradients of turning the states", kernel, blocks, arguments)


def plan_backward(builder: Builder, call: Call, epilogue: Epilogue | None = None) -> Verdict:
    """With an epilogue, `dy` is dense scratch that it fills. The pass that recomputes the states gives it y.

    That dy, and x, B and C, must then be 0 in padding already.
    """
    problem, verdict, kept = Problem.of(call), choose_backend(builder, call), saved_states_of(builder, call)
    operands = as_decays(builder, with_marks(builder, call.operands), ("dt",) if epilogue else BY_TOKEN)
    if builder.on_cpu:
        if epilogue is not None:
            y = builder.scratch(operands["x"].shape, problem.dtype)
            builder.call_on_host(forward, operands | {"out": y}, problem)
            epilogue(y, operands["dy"])
        builder.call_on_host(backward, operands, problem)
    else:
        _Backward(builder, problem, operands, verdict.backend).plan(epilogue, kept)
    return verdict._replace(problem=problem)


def plan_state_gradient(builder: Builder, call: Call) -> Verdict:
    """The gradient of the initial state alone, from `dy` with the gate already applied."""
    problem, verdict, operands = Problem.of(call), choose_backend(builder, call), call.operands
    if builder.on_cpu:
        builder.call_on_host(state_gradient, operands, problem)
    elif verdict.backend == "hopper" and operands["x"].size > 0:
        hopper.plan_chunk_scan(builder, problem, _mirrored(operands, operands["dy"]), reverse=True)
    else:
        mirrored = _mirrored(operands, operands["dy"])
        portable.plan_chunk_scan(
            builder, problem, mirrored, reverse=True, tiles=portable.tile_dtype(dtypes_of(operands))
        )
    return verdict._replace(problem=problem)
