"""Kernels that change only the counts of a step buffer."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.cuda import ALL_LANES
from ssdnumba.dsl.language import device
from ssdnumba.dsl.ptx.memory import global_quad, global_word, set_global_quad, set_global_word
from ssdnumba.dsl.ptx.threads import join_earlier_kernels
from ssdnumba.dsl.tiles.sequences import NO_ROW, count_or_all, pool_row
from ssdnumba.ops.decode.kernels.config import AcceptDrafts, AcceptDraftsArguments, EmptyRows, EmptyRowsArguments


def empty_rows(kernel: EmptyRows, args: EmptyRowsArguments) -> None:
    """Of a row's entries only the first acts, so no row is folded twice, or dropped if it is to be kept."""
    join_earlier_kernels(kernel)
    entry = cuda.blockIdx.x
    row, repeats = _row_at(args, entry), 0
    for earlier in range(cuda.threadIdx.x, entry, kernel.threads):
        repeats += _row_at(args, earlier) == row
    acts = (cuda.ballot_sync(ALL_LANES, repeats) == 0) & (row != NO_ROW)
    if entry >= args.kept:
        for head_tile in range(cuda.threadIdx.x, args.head_tiles if acts else 0, kernel.threads):
            set_global_quad(args.headers.at(row, head_tile, 0, 0), (0, 0, 0, 0))
    elif cuda.threadIdx.x == 0:
        has_tokens = acts and global_word(args.headers.at(row, 0, 0, 0)) > 0
        set_global_word(args.to_fold + 4 * entry, row if has_tokens else NO_ROW)


@device
def _row_at(args: EmptyRowsArguments, entry: int) -> int:
    if entry < args.length:
        return pool_row(args.lists[0], entry, args.pool)
    if entry < 2 * args.length:
        return pool_row(args.lists[1], entry - args.length, args.pool)
    return pool_row(args.lists[2], entry - 2 * args.length, args.pool)


def accept_drafts(kernel: AcceptDrafts, args: AcceptDraftsArguments) -> None:
    """A block takes a row. Afterwards none of its tokens can be taken back."""
    join_earlier_kernels(kernel)
    row = pool_row(args.indices, cuda.blockIdx.x, args.pool)
    for head_tile in range(cuda.threadIdx.x, 0 if row == NO_ROW else args.head_tiles, kernel.threads):
        address = args.headers.at(row, head_tile, 0, 0)
        count, drafts, ring_start, _ = global_quad(address)
        set_global_quad(
            address, (count - drafts + count_or_all(args.accepted, cuda.blockIdx.x, drafts), 0, ring_start, 0)
        )
