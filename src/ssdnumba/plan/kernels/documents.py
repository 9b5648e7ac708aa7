"""Turns `seq_idx` into marks, and copies a tensor with zeros for its padding."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.cuda import ALL_LANES
from ssdnumba.dsl.language import unrolled, widen
from ssdnumba.dsl.ptx.memory import global_float, set_global_float, set_global_word
from ssdnumba.dsl.ptx.registers import floats
from ssdnumba.dsl.ptx.threads import join_earlier_kernels
from ssdnumba.dsl.tiles.elements import integer_at
from ssdnumba.dsl.tiles.sizes import WARP
from ssdnumba.dsl.tiles.vectors import fetch_vector, store_values, value_of
from ssdnumba.plan.kernels.config import (
    DOCUMENT_START,
    PADDING_MARK,
    CopyWithoutPadding,
    CopyWithoutPaddingArguments,
    MarkDocuments,
    MarkDocumentsArguments,
)


def mark_documents(kernel: MarkDocuments, args: MarkDocumentsArguments) -> None:
    join_earlier_kernels(kernel)
    place, seq_idx = cuda.blockIdx.x * kernel.threads + cuda.threadIdx.x, args.seq_idx
    exists, last = place < args.tokens, args.tokens - 1
    batch, token = min(place, last) // args.seqlen, min(place, last) % args.seqlen
    label = integer_at(seq_idx.at(batch, token, 0, 0), seq_idx.dtype)
    changes = label != integer_at(seq_idx.at(batch, max(token - 1, 0), 0, 0), seq_idx.dtype)
    starts = cuda.ballot_sync(ALL_LANES, exists & (changes | (token == 0)))
    if exists:
        mark = PADDING_MARK if label < 0 else cuda.selp(changes, DOCUMENT_START, 0.0)
        set_global_float(args.marks + 4 * widen(place), mark)
        if cuda.laneid == 0:
            set_global_word(args.starts + 4 * (place // WARP), starts)


def copy_without_padding(kernel: CopyWithoutPadding, args: CopyWithoutPaddingArguments) -> None:
    place = cuda.blockIdx.x * (kernel.threads // WARP) + cuda.threadIdx.x // WARP
    if place >= args.tokens:
        return
    source, target, vector = args.source, args.target, kernel.vector
    batch, token = place // args.seqlen, place % args.seqlen
    mark = global_float(args.marks + 4 * widen(place))
    is_real, takes_mark = mark != PADDING_MARK, (vector.count == 1) & (args.takes_marks != 0) & (mark != 0.0)
    raw, values = floats(vector.values), floats(vector.values)
    for index in range(cuda.laneid, args.heads * args.vectors, WARP):
        head, column = index // args.vectors, index % args.vectors
        fetch_vector(raw, 0, vector, source.at(batch, token, head, column), source.dtype, is_real)
        for e in unrolled(vector.count):
            values[e] = cuda.selp(takes_mark, mark, value_of(raw, 0, e, vector, source.dtype))
        store_values(target.at(batch, token, head, column), vector, target.dtype, True, values)
