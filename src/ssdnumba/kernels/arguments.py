"""Records that several kernels take. The host fills them in, so this file does not import Numba."""

from typing import NamedTuple

from ssdnumba.runtime.language import Pointer
from ssdnumba.tiles.tensor import Tensor


class Sequences(NamedTuple):
    """Where each sequence's tokens and states lie."""

    total: int
    tokens: int  # in one batch row
    offsets: Tensor  # absent unless the sequences are packed into one row
    initial_rows: Tensor  # absent: sequence i reads row i
    final_rows: Tensor
    initial_pool: int  # rows of the initial state; 0 when there is none
    final_pool: int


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
    flags: Pointer  # (slot,), int32. A relay counts finished warps; a summary marks a slot that continues the one before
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
RESUME = 3  # and a second starts from the sums of these

SEQUENCE_COST = 2  # positions on the line for each packed sequence: its partial tile and its states
