"""The scan's tensors and options."""

import operator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from ssdnumba.dtypes import DType, accumulation_dtype
from ssdnumba.plan.operation import Call
from ssdnumba.spec.args import Arg, Offsets, Output, gradients_of
from ssdnumba.spec.common import (
    CU_SEQLENS,
    POOL_INDICES,
    READ_ROWS,
    SAVED_STATES,
    SEQ_IDX,
    SKIP,
    WRITTEN_ROWS,
    check_heads,
    count_sequences,
    count_spans,
)
from ssdnumba.spec.op_spec import OpSpec, Shape, Shapes, Sizes
from ssdnumba.spec.options import NO_LIMIT, Backend, Flag, Limits


class Options(NamedTuple):
    dt_softplus: Flag = False
    dt_limit: Limits = NO_LIMIT
    backend: Backend = None
    batch_invariant: Flag = False


class ForwardOptions(NamedTuple):
    dt_softplus: Flag = False
    dt_limit: Limits = NO_LIMIT
    backend: Backend = None
    batch_invariant: Flag = False
    return_final_state: Flag = True


class JoinOptions(NamedTuple):
    reverse: Flag = False


class Gradients(NamedTuple):
    """Each has its input's shape and dtype, and is None if that input is absent."""

    x: Any
    dt: Any
    A: Any
    B: Any
    C: Any
    D: Any
    z: Any
    dt_bias: Any
    initial_state: Any

    @property
    def log_decay(self) -> None:
        return None


class GradientsWithDecay(NamedTuple):
    """Those of a call with `log_decay`."""

    x: Any
    dt: Any
    A: Any
    B: Any
    C: Any
    D: Any
    z: Any
    dt_bias: Any
    initial_state: Any
    log_decay: Any


def gradients_from(*found: Any) -> Gradients | GradientsWithDecay:
    return Gradients(*found[:-1]) if found[-1] is None else GradientsWithDecay(*found)


def _count_snapshots(sizes: Sizes, shapes: Shapes, _: Any) -> Any:
    return count_spans("snapshot_offsets", sizes["nsnapshots+1"], sizes["batch"])


STATE_AXES = "nseqs nheads headdim dstate"
INPUTS = (
    Arg("x", "batch seqlen nheads headdim", autocast=True),
    Arg("dt", "batch seqlen nheads"),
    Arg("A", "nheads"),
    Arg("B", "batch seqlen ngroups dstate", autocast=True),
    Arg("C", like="B", autocast=True),
    SKIP,
    Arg("z", like="x", optional=True, autocast=True),
    Arg("dt_bias", "nheads", optional=True),
    Arg("initial_state", STATE_AXES, optional=True, rows=READ_ROWS),
    CU_SEQLENS,
    Arg("log_decay", like="dt", optional=True),
)
OUT = Output("out", like="x")
FINAL_STATE = Output("final_state", STATE_AXES, dtype="accumulation", any_float=True, may_be="initial_state")
DY = Arg("dy", like="x")

_scan = partial(OpSpec, options=Options, derived={"nseqs": count_sequences}, check=check_heads)

FORWARD = _scan(
    "ssd",
    (*INPUTS, SEQ_IDX, *POOL_INDICES),
    (OUT, replace(FINAL_STATE, rows=WRITTEN_ROWS, flag="return_final_state")),
    options=ForwardOptions,
)
BACKWARD = _scan(
    "ssd_backward",
    (DY, Arg("dfinal_state", STATE_AXES, optional=True), *INPUTS, SEQ_IDX),
    gradients_of(GradientsWithDecay._fields),
    returns=gradients_from,
)
# For the adapters: a forward that keeps the states for its backward, and one that shows states from inside a sequence.
SAVING = FORWARD.keeping("ssd_saving", SAVED_STATES)
FROM_SAVED = BACKWARD.taking("ssd_backward_from_saved", SAVED_STATES)
SNAPSHOTS = _scan(
    "ssd_snapshots",
    (
        *(arg for arg in INPUTS if arg is not CU_SEQLENS),
        SEQ_IDX,
        Offsets("snapshot_offsets", "nsnapshots+1", optional=False),
    ),
    (
        OUT,
        replace(FINAL_STATE, flag="return_final_state"),
        Output("snapshots", "nsnapshots nheads headdim dstate", dtype="accumulation"),
    ),
    options=ForwardOptions,
    derived={"nseqs": count_sequences, "nsnapshots": _count_snapshots},
)
CHUNKED = _scan(
    "ssd_chunked",
    (
        Arg("x", "batch nheads headdim nchunks chunk"),
        Arg("delta", "batch nheads nchunks chunk"),
        Arg("delta_a", like="delta"),
        Arg("B", "batch ngroups dstate nchunks chunk"),
        Arg("C", like="B"),
        SKIP,
        Arg("z", like="x", optional=True),
        Arg("initial_state", STATE_AXES, optional=True),
    ),
    (OUT, FINAL_STATE),
)

# The passes of context parallelism, over a segment of the tokens.
STATES = _scan("ssd_states", INPUTS, (FINAL_STATE,))
STATE_GRADIENT = _scan(
    "ssd_state_gradient", (DY, *INPUTS), (Output("dinitial_state", STATE_AXES, dtype="accumulation"),)
)
TOTAL_DECAY = _scan("total_decay", INPUTS, (Output("log", "batch nheads", dtype="accumulation"),))
JOIN = OpSpec(
    "join",
    (
        Arg("added", "segments chains values"),
        Arg("logs", "segments chains"),
        Arg("start", "chains values", optional=True),
    ),
    (Output("joined", "chains values"),),
    JoinOptions,
    leader="added",
)


_sizes = operator.itemgetter("batch", "seqlen", "nheads", "headdim", "ngroups", "dstate", "nseqs")


class Problem(NamedTuple):
    """A checked scan."""

    batch: int
    seqlen: int
    nheads: int
    headdim: int
    ngroups: int
    dstate: int
    nseqs: int
    dtype: DType
    packed: bool
    options: Options
    row_tokens: int = 0  # if the packed sequences are the documents of a batch, the tokens in each of its rows

    @classmethod
    def of(cls, call: Call) -> "Problem":
        operands = call.operands
        return cls._make((*_sizes(call.sizes), operands["x"].dtype, "cu_seqlens" in operands, call.options, 0))

    @property
    def state_shape(self) -> Shape:
        return self.nseqs, self.nheads, self.headdim, self.dstate

    @property
    def state_dtype(self) -> DType:
        return accumulation_dtype(self.dtype)
