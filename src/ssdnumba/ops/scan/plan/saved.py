"""Where the backward keeps states, and what a forward that saves them for it allocates."""

from collections.abc import Mapping
from typing import Any

from ssdnumba.dsl.tiles.sizes import CHUNK
from ssdnumba.dsl.tiles.tensor import ABSENT
from ssdnumba.dtypes import DType
from ssdnumba.errors import ArgumentError
from ssdnumba.ops.scan.kernels.arguments import Intervals
from ssdnumba.ops.scan.kernels.hopper.config import SAVE_INTERVAL
from ssdnumba.ops.scan.plan.backend import backend_for
from ssdnumba.ops.scan.plan.portable import tile_dtype
from ssdnumba.plan.builder import Builder
from ssdnumba.plan.operand import Operand, dtypes_of
from ssdnumba.plan.operation import Call
from ssdnumba.runtime.driver import Gpu
from ssdnumba.spec.op_spec import Results, Sizes


def interval_length(on_hopper: bool) -> int:
    return SAVE_INTERVAL if on_hopper else CHUNK


def intervals_of(batch: int, seqlen: int, on_hopper: bool, has_initial: bool, has_final: bool = False) -> Intervals:
    length = interval_length(on_hopper)
    per_row = max(0, seqlen - 1) // length
    return Intervals(length, per_row, batch * per_row, int(has_initial), int(has_final), ABSENT)


def slot_count(intervals: Intervals, nseqs: int, has_edge: int) -> int:
    return max(1, intervals.first_edge + has_edge * nseqs)


def kept_states(gpu: Gpu | None, sizes: Sizes, dtypes: Mapping[str, DType], options: Any) -> Results:
    """There are none on the CPU. Nor are there with a gate, whose gradient needs the scan again.

    With `seq_idx` the forward's chunks start with each document, and so miss the backward's intervals.
    """
    backend, state = (
        backend_for(gpu, sizes, dtypes, options.backend).backend,
        (sizes["nheads"], sizes["headdim"], sizes["dstate"]),
    )
    if backend == "cpu" or dtypes.keys() & {"z", "seq_idx"} or sizes["batch"] * sizes["seqlen"] == 0:
        return {"saved_states": ((0, *state), dtypes["x"])}
    intervals = intervals_of(sizes["batch"], sizes["seqlen"], backend == "hopper", "initial_state" in dtypes)
    slots = slot_count(intervals, sizes["nseqs"], intervals.has_initial)
    return {"saved_states": ((slots, *state), dtypes["x"] if backend == "hopper" else tile_dtype(dtypes))}


def saved_states_of(builder: Builder, call: Call) -> Operand | None:
    """Those that the forward keeps, if it keeps any."""
    saved = call.operands.get("saved_states")
    if saved is None or not saved.size:
        return None
    gpu = None if builder.on_cpu else builder.gpu
    shape, dtype = kept_states(gpu, call.sizes, dtypes_of(call.operands), call.options)["saved_states"]
    if (saved.shape, saved.dtype) != (shape, dtype) or not saved.is_dense or saved.misalignment:
        raise ArgumentError(f"saved_states is not the forward's; a dense {shape} in {dtype} is needed")
    return saved
