"""Plans what comes before the scan, and with that the forward."""

from ssdnumba.dsl.language import ELEMENTS
from ssdnumba.dsl.tiles.phases import TILE_ANGLES, starts_offset
from ssdnumba.dsl.tiles.sizes import CHUNK, TILE, ceil_div
from ssdnumba.ops.mamba3 import cpu
from ssdnumba.ops.mamba3.kernels.config import (
    AddPhases,
    AddPhasesArguments,
    CarryStates,
    CarryStatesArguments,
    Rotate,
    RotateArguments,
    Scan,
)
from ssdnumba.ops.mamba3.plan.records import dims_of, inputs_of, state_of
from ssdnumba.ops.scan.plan import SSD, Problem, choose_backend, interval_count, phases_of, tile_dtype
from ssdnumba.plan.builder import Builder
from ssdnumba.plan.copies import scratch_along
from ssdnumba.plan.operand import Operand, Operands, dtypes_of, tensor_of
from ssdnumba.plan.operation import Call, Verdict, can_start_early
from ssdnumba.plan.sequences import sequences_of


class Prelude:
    """Makes the scan's operands: the tokens' weights, the state that enters, and k and q or their phases.

    They join `operands`. It also fills any final angle, k and x among those.
    """

    def __init__(self, builder: Builder, call: Call) -> None:
        self.builder = builder
        self.problem = Problem.of(call)
        self.operands = dict(call.operands)
        self.verdict = choose_backend(builder, call, rotates=True)._replace(problem=self.problem)
        self.dims = dims_of(call.sizes)
        self.rotates_on_chip = self.verdict.backend == "hopper" and call.operands["x"].size > 0
        self.tile_dtype = self.problem.dtype if self.rotates_on_chip else tile_dtype(dtypes_of(call.operands))
        if builder.on_cpu:
            self.tile_dtype = self.problem.state_dtype
        self.turned_tiles = max(1, ceil_div(self.dims.nangles, TILE_ANGLES))
        self.options = call.options._asdict() | {"backend": self.verdict.backend}

    def plan(self) -> None:
        builder, problem, operands = self.builder, self.problem, self.operands
        for name in ("weights",) if self.rotates_on_chip else ("weights", "own_dt"):  # a scan reads one head at a time
            operands[name] = scratch_along(builder, operands["dt"].shape, problem.state_dtype, axis=1)
        if "initial_state_ssm" in operands:
            operands["entering"] = builder.scratch(problem.state_shape, problem.state_dtype)
        if not self.rotates_on_chip:
            operands["k"], operands["q"] = self.for_each_head(), self.for_each_head()
        if builder.on_cpu:
            builder.call_on_host(cpu.before_scan, operands)
        else:
            self._launch()

    def for_each_head(self) -> Operand:
        """Workspace like k, with each head's tokens together."""
        shape = self.problem.batch, self.problem.nheads, self.problem.seqlen, self.problem.dstate
        return scratch_along(self.builder, shape, self.tile_dtype, axis=3).permuted(0, 2, 1, 3)

    def in_a_row(self, length: int) -> int:
        """The most intervals of this length that one row of the batch may have."""
        return interval_count(self.problem._replace(batch=1), length)

    def for_scan(self, *same: str, **renamed: str) -> Operands:
        """By the scan's names, with those that the forward and the backward share."""
        same += ("x", "log_decay", "D", "z", "cu_seqlens", "own_dt")
        renamed |= {"dt": "weights", "initial_state": "entering"}
        if self.rotates_on_chip:
            same += ("B", "C", "B_bias", "C_bias", "records")
        else:
            renamed |= {"B": "k", "C": "q"}
        names = dict(zip(same, same, strict=True)) | renamed
        return {theirs: self.operands[ours] for theirs, ours in names.items() if ours in self.operands}

    @property
    def scan(self) -> Scan:
        sequences = sequences_of(self.operands, self.problem.nseqs, self.problem.seqlen)
        return Scan(inputs_of(self.operands), self.dims, sequences, phases_of(self.operands["records"]))

    def _launch(self) -> None:
        builder, problem, operands = self.builder, self.problem, self.operands
        early = can_start_early(self.builder)
        size = self.tile_dtype.itemsize
        shape = problem.batch, problem.nheads, self.in_a_row(CHUNK), starts_offset(self.turned_tiles, size) // size
        operands["records"] = builder.scratch(shape, self.tile_dtype)
        scan, chunks = self.scan, interval_count(problem, CHUNK)

        kernel = AddPhases(ELEMENTS[operands["angles"].dtype], operands["angles"].byte_strides[2] == 0, early)
        adding = AddPhasesArguments(
            scan, *(tensor_of(operands.get(name)) for name in ("log_decay", "weights", "own_dt"))
        )
        blocks = chunks * self.turned_tiles * ceil_div(problem.nheads, kernel.heads)
        builder.launch("the tokens' weights, and their phases within each chunk", kernel, blocks, adding)

        initial, final = state_of(operands, "initial_state"), state_of(operands, "final_state")
        carrying = CarryStatesArguments(scan, initial, final, tensor_of(operands.get("entering")))
        blocks = problem.nseqs * problem.nheads
        builder.launch("the phases at the chunks' starts, and the states", CarryStates(early), blocks, carrying)

        if not self.rotates_on_chip:
            rotating = RotateArguments(scan, tensor_of(operands["k"]), tensor_of(operands["q"]))
            blocks = chunks * problem.nheads * ceil_div(problem.dstate, TILE)
            builder.launch("k and q for each head", Rotate(early), blocks, rotating)


def plan_forward(builder: Builder, call: Call) -> Verdict:
    prelude = Prelude(builder, call)
    prelude.plan()
    SSD.plan_into(builder, prelude.options, **prelude.for_scan("out", final_state="final_state_ssm"))
    return prelude.verdict
