"""C B^T for each chunk of each group, ahead of a portable chunk scan. The group's head tiles would all repeat it."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import Pointer, device
from ssdnumba.dsl.ptx.memory import wait_for_copies
from ssdnumba.dsl.ptx.registers import floats
from ssdnumba.dsl.tiles.fragments import clear
from ssdnumba.dsl.tiles.padded import add_product
from ssdnumba.dsl.tiles.sequences import first_interval_of
from ssdnumba.dsl.tiles.sizes import CHUNK, TILE, TILE_VALUES, ceil_div
from ssdnumba.dsl.tiles.tensor import Sequences, Tensor, tokens_of
from ssdnumba.dsl.tiles.transfers import start_load, store_in_register_order
from ssdnumba.ops.scan.kernels.intervals import interval_at
from ssdnumba.ops.scan.kernels.portable.buffers import tile_at
from ssdnumba.ops.scan.kernels.portable.config import PortableScores, PortableScoresArguments
from ssdnumba.ops.scan.kernels.schedule import WorkTile


def portable_scores(kernel: PortableScores, args: PortableScoresArguments) -> None:
    number, group = cuda.blockIdx.x // args.groups, cuda.blockIdx.x % args.groups
    chunk, scores = interval_at(args.chunks, args.sequences, number), floats(TILE_VALUES)
    if chunk.live == 0:
        return
    b, c = tile_at(kernel, 0), tile_at(kernel, 1)
    clear(scores)
    for column in range(0, args.dstate, TILE):
        cuda.syncthreads()  # everyone is done with the tiles
        start_load(b, tokens_of(args.B, chunk.batch, chunk.token, chunk.live, group, args.dstate).from_column(column))
        start_load(c, tokens_of(args.C, chunk.batch, chunk.token, chunk.live, group, args.dstate).from_column(column))
        wait_for_copies()
        cuda.syncthreads()
        add_product(scores, c, b.transposed(), TILE)
    store_in_register_order(args.scores.at(number, group, 0, 0), scores)


@device
def scores_at(scores: Tensor, sequences: Sequences, work: WorkTile, token: int, group: int) -> Pointer:
    """Of the chunk that starts at `token`. Chunks are numbered as `interval_at` does."""
    first = work.batch * ceil_div(sequences.tokens, CHUNK)
    if sequences.packed():
        first = first_interval_of(sequences, work.sequence, CHUNK)
    return scores.at(first + (token - work.start) // CHUNK, group, 0, 0)
