"""Lists the packed sequences that have work, each with its place on the line. One block does it."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.cuda import ALL_LANES
from ssdnumba.dsl.language import device, unrolled, widen
from ssdnumba.dsl.ptx.memory import (
    global_float,
    global_word,
    global_word_if,
    set_global_quad,
    set_global_word,
    set_shared_quad,
    shared_memory,
    shared_quad,
)
from ssdnumba.dsl.ptx.threads import join_earlier_kernels
from ssdnumba.dsl.tiles.sequences import NO_ROW, extent_of
from ssdnumba.dsl.tiles.sizes import WARP, ceil_div
from ssdnumba.ops.scan.kernels.config import ListSequences, ListSequencesArguments
from ssdnumba.ops.scan.kernels.counters import zero_counters
from ssdnumba.ops.scan.kernels.schedule import PADDING, Entry, cost_of, entry_address, entry_of, figures_for
from ssdnumba.plan.kernels.config import PADDING_MARK

Totals = tuple[int, int, int]  # of some sequences: their positions, their entries, and the longest chain's positions


def list_sequences(kernel: ListSequences, args: ListSequencesArguments) -> None:
    join_earlier_kernels(kernel)
    schedule, sequences, totals = args.schedule, args.sequences, (0, 0, 0)
    zero_counters(kernel, args.counters)
    # The last packed sequence is the padding after them.
    count = _write_offsets(kernel, args) if kernel.finds_documents else sequences.total + 1
    for first in range(0, count, kernel.threads):
        sequence = min(first + cuda.threadIdx.x, count - 1)
        entry = _document_at(args, sequence) if kernel.finds_documents else entry_of(sequences, sequence)
        cost = cost_of(entry, args.writes_padding != 0) if first + cuda.threadIdx.x < count else 0
        ours = min(cost, schedule.line), int(cost > 0), 0 if entry.sequence == PADDING else cost
        through, totals = _scan_block(kernel, totals, ours, schedule.line)
        if cost > 0:
            address = entry_address(schedule.table, through[1] - 1)
            position = through[0] if through[0] == schedule.line else through[0] - cost
            set_global_quad(address, (entry.start, entry.stop, position, entry.sequence))
            set_global_quad(address + 16, (entry.initial_row, entry.final_row, 0, 0))
    if cuda.threadIdx.x == 0:
        set_global_quad(schedule.table, figures_for(schedule, totals[0], totals[1], totals[2]))


@device
def _write_offsets(kernel: ListSequences, args: ListSequencesArguments) -> int:
    """Of the documents and the runs of padding, which it counts."""
    offsets, tokens, totals = args.sequences.offsets, args.sequences.tokens, (0, 0, 0)
    words = ceil_div(tokens, WARP)
    for first in range(0, words, kernel.threads):
        word = first + cuda.threadIdx.x
        bits = global_word_if(word < words, args.documents.starts + 4 * word)
        through, totals = _scan_block(kernel, totals, (0, cuda.popc(bits), 0), 0)
        while bits != 0:
            rest = bits & (bits - 1)
            token = WARP * word + cuda.popc((bits ^ rest) - 1)
            set_global_word(offsets.at(through[1] - cuda.popc(bits), 0, 0, 0), token)
            bits = rest
    if cuda.threadIdx.x == 0:
        set_global_word(offsets.at(totals[1], 0, 0, 0), tokens)
    cuda.syncthreads()
    return totals[1]


@device
def _document_at(args: ListSequencesArguments, index: int) -> Entry:
    """A row's first document gets its initial state, and its last gives the final one."""
    offsets, rows = args.sequences.offsets, args.documents.rows
    start, stop = global_word(offsets.at(index, 0, 0, 0)), global_word(offsets.at(index + 1, 0, 0, 0))
    batch = start // rows.tokens
    row = extent_of(rows, batch)
    if row.padding or global_float(args.documents.marks + 4 * widen(start)) == PADDING_MARK:
        return Entry(start, stop, 0, PADDING, NO_ROW, NO_ROW)
    initial_row = row.initial_row if start == batch * rows.tokens else NO_ROW
    return Entry(start, stop, 0, batch, initial_row, row.final_row if stop == (batch + 1) * rows.tokens else NO_ROW)


@device
def _joined(first: Totals, second: Totals, limit: int) -> Totals:
    """Only offsets that decrease reach the limit."""
    return first[0] + min(second[0], limit - first[0]), first[1] + second[1], max(first[2], second[2])


@device
def _scan_warp(ours: Totals, limit: int) -> Totals:
    for bit in unrolled(5):
        positions, entries = (
            cuda.shfl_up_sync(ALL_LANES, ours[0], 1 << bit),
            cuda.shfl_up_sync(ALL_LANES, ours[1], 1 << bit),
        )
        longest = cuda.shfl_up_sync(ALL_LANES, ours[2], 1 << bit)
        if cuda.laneid >= 1 << bit:
            ours = _joined((positions, entries, longest), ours, limit)
    return ours


@device
def _scan_block(kernel: ListSequences, before: Totals, ours: Totals, limit: int) -> tuple[Totals, Totals]:
    """The totals up to and with this thread's sequence, and those up to the block's last."""
    through, warp = _scan_warp(ours, limit), cuda.threadIdx.x // WARP
    cuda.syncthreads()
    if cuda.laneid == WARP - 1:
        set_shared_quad(shared_memory() + 16 * warp, (through[0], through[1], through[2], 0))
    cuda.syncthreads()
    for other in unrolled(kernel.threads // WARP):
        if other == warp:
            through = _joined(before, through, limit)
        positions, entries, longest, _ = shared_quad(shared_memory() + 16 * other)
        before = _joined(before, (positions, entries, longest), limit)
    return through, before
