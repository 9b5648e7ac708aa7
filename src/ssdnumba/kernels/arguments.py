"""Records that several kernels take. The host fills them in, so this file does not import Numba."""

from typing import NamedTuple

from ssdnumba.runtime.language import Pointer, device
from ssdnumba.tiles.tensor import ABSENT, Steps, Tensor


class Sequences(NamedTuple):
    """Where each sequence's tokens and states lie."""

    total: int
    tokens: int  # in one batch row
    offsets: Tensor  # absent unless the sequences are packed into one row
    initial_rows: Tensor  # absent: sequence i reads row i
    final_rows: Tensor
    initial_pool: int  # rows of the initial state; 0 when there is none
    final_pool: int

    @device
    def packed(self) -> bool:
        return self.offsets.present()


class Heads(NamedTuple):
    """The sizes of a scan. Kernels work on strips: up to 64 channels of one head."""

    headdim: int
    dstate: int
    strips_per_head: int
    strips_per_group: int


class Carry(NamedTuple):
    """Workspace through which a state crosses from one block's share of the work to the next."""

    states: Tensor  # (slot, strip of the block, 64, padded dstate), float32
    decays: Pointer  # (slot, strip of the block), float32: over a summary's tiles
    # (slot,), int32. A relay counts finished warps; a summary marks a slot that continues the one before.
    flags: Pointer
    tickets: Pointer


class Schedule(NamedTuple):
    """How chains of tiles are dealt to blocks. `kernels.schedule` says what the fields mean."""

    blocks: int
    lanes: int
    rounds: int
    line: int
    share: int
    remainder: int
    handover: int


# How a block gets the state at a cut:
RELAY = 0  # it waits for the block before it
REPLAY = 1  # it recomputes the state from the sequence's start
SUMMARISE = 2  # a first launch finds what each share adds to the state,
RESUME = 3  # and a second starts from the sums of these,
DELIVER = 4  # or, when the final state is all that is wanted, only copies each chain's last sum to it

SEQUENCE_COST = 2  # positions on the line for each packed sequence: its partial tile and its states


class Spans(NamedTuple):
    """The backward cuts each sequence into spans, and keeps a state at each boundary between them."""

    length: int  # tokens; 0 when no state is kept
    per_row: int  # slots for the boundaries inside the sequences of one batch row
    first_edge: int  # then a slot for each sequence's own start or end, which exists only if
    has_initial: int  # the state there is not known to be zero
    has_final: int
    units: Tensor  # (slot, strip, 64 columns of dstate), float32: of the saved gradients, if they are float16


NO_SPANS = Spans(0, 0, 0, 0, 0, ABSENT)


class Side(NamedTuple):
    """What the gradient of C, or that of B, is made from. The two mirror each other."""

    values: Tensor  # g, the gradient of y before the gate; or x
    keys: Tensor  # C; or B
    states: Tensor  # S, which enters a span; or E, the gradient of the state that leaves. (slot, channel, head, dstate)
    gradient: Tensor  # (slice of the strips and batch, token, group, dstate)


class Sums(NamedTuple):
    """What the gradients of B and C leave for that of dt, all in float32. A term is one strip and part of dstate."""

    tokens: Tensor  # (side, term, batch, token), two each: (r + row, g . x) for C, and (v, column) for B
    states: Tensor  # (span, term, 32, side): shares of <S, E>
    keys: Tensor  # (batch, token, group, part): C . B
    parts: int


class KeyWork(NamedTuple):
    """A block takes one span, group, slice of the group's strips, part of dstate, and side."""

    sides: tuple[Side, Side]
    sums: Sums
    spans: Spans
    sequences: Sequences
    heads: Heads
    steps: Steps
    batch: int
    groups: int
    slices: int


C_SIDE, B_SIDE = 0, 1
