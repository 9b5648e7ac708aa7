"""Records that several kernels take. The host fills them in, so this file does not import Numba."""

from typing import NamedTuple

from ssdnumba.dsl.language import Pointer, device
from ssdnumba.dsl.tiles.sizes import CHUNK
from ssdnumba.dsl.tiles.tensor import ABSENT, DtParams, Sequences, Tensor


class Heads(NamedTuple):
    """The sizes of a scan. Kernels work on head tiles: up to 64 channels of one head."""

    headdim: int
    dstate: int
    head_tiles_per_head: int
    head_tiles_per_group: int


class Carry(NamedTuple):
    """Workspace through which a state crosses from one block's work range to the next."""

    states: Tensor  # (slot, head tile of the block, 64, padded dstate), float32
    decays: Pointer  # (slot, head tile of the block, warp), float32: over a summary's chunks
    # (slot,), int32. Stream-K counts finished warps; a summary marks a slot that continues the one before.
    flags: Pointer
    tickets: Pointer


class Schedule(NamedTuple):
    """How chains of chunks are dealt to blocks. `schedule.py` says what the fields mean."""

    blocks: int
    bundles: int
    rounds: int
    line: int
    per_block: int
    remainder: int
    handover: int
    team: int  # blocks whose work ranges are alike
    entries: int  # packed sequences on a line, or NOT_PACKED
    cuts: tuple[int, int]  # chunks, if every chain is cut at the same one or two; else 0
    table: Pointer = 0  # of packed sequences. `line` and `entries` are then limits, and the table has the true figures


NOT_PACKED = -1

# How a block gets the state at a cut:
STREAM_K = 0  # it waits for the block before it
REPLAY = 1  # it recomputes the state from the sequence's start
SUMMARISE = 2  # a first launch finds what each work range adds to the state,
RESUME = 3  # and a second starts from the sums of these,
DELIVER = 4  # or, when the final state is all that is wanted, only copies each chain's last sum to it

TABLE_ENTRY_BYTES = 32  # the figures come first, and take as much
# What a packed sequence takes of the line. They are in proportion to the times.
CHUNK_COST, PADDING_CHUNK_COST, SEQUENCE_COST, STATE_COST = 4, 2, 5, 7


@device
def needs_summaries(longest_chain: int, work_range: int) -> bool:
    """They are worth their pass only for a chain much longer than a work range."""
    return 2 * (longest_chain // 3) > work_range


class States(NamedTuple):
    """Where a chunk scan's states come from and go."""

    initial: Tensor
    final: Tensor
    carry: Carry


class Snapshots(NamedTuple):
    """States from inside sequences.

    With `rows` they are checkpoints: sequence i's, after `offsets[i]` of its tokens, goes to row `rows[i]`.
    Without, there is one sequence, and row i gets its state after `offsets[i + 1]` tokens, or zeros if that
    is `offsets[i]`.
    """

    offsets: Tensor
    rows: Tensor
    pool: int  # 0 if there are none
    states: Tensor
    row_tokens: int  # not 0 if the work tiles are documents: offsets then count from the start of their batch row


class Documents(NamedTuple):
    """Those of `seq_idx`. A forward scan takes them as packed sequences, with the batch's rows laid end to end."""

    rows: Sequences  # the batch as the caller has it
    marks: Pointer
    starts: Pointer


class Intervals(NamedTuple):
    """The backward cuts each sequence into intervals, and keeps a state at each boundary between them."""

    length: int  # tokens; 0 when no state is kept
    per_row: int  # slots for the boundaries inside the sequences of one batch row
    first_edge: int  # then a slot for each sequence's own start or end, which exists only if
    has_initial: int  # the state there is not known to be zero
    has_final: int
    units: Tensor  # (slot, head tile, 64 columns of dstate), float32: of the saved gradients, if they are float16


NO_INTERVALS = Intervals(0, 0, 0, 0, 0, ABSENT)


class Side(NamedTuple):
    """What the gradient of C, or that of B, is made from. The two mirror each other."""

    values: Tensor  # g, the gradient of y before the gate; or x
    bc: Tensor  # C; or B
    # S, which enters an interval; or E, the gradient of the state that leaves. (slot, channel, head, dstate)
    states: Tensor
    gradient: Tensor  # (split of the head tiles and batch, token, group, dstate)


class Sums(NamedTuple):
    """What `grad_bc` leaves for `grad_dt`, all in float32. A term is one head tile and part of dstate."""

    tokens: Tensor  # four for each token and term, in the order of `term_sums_at`
    states: Tensor  # (interval, term, 8): shares of <S, E>
    bc: Tensor  # (part, group, token): C . B
    parts: int


class GradBCJob(NamedTuple):
    """A block takes one interval, group, split of the group's head tiles, and part of dstate."""

    sides: tuple[Side, Side]
    sums: Sums
    intervals: Intervals
    sequences: Sequences
    heads: Heads
    dt_params: DtParams
    batch: int
    groups: int
    splits: int
    omits_own: int  # 1 if the portable kernel's gradients leave out each token's share in its own output


C_SIDE, B_SIDE = 0, 1
DECAYS_BYTES = 4 * CHUNK * 4  # one `Decays`
