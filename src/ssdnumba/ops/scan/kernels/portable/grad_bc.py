"""The gradients of B and C on any GPU. It follows the formulas of the Hopper kernel, with intervals of one chunk."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import device, unrolled
from ssdnumba.dsl.ptx.memory import FloatPair, set_global_float, wait_for_copies
from ssdnumba.dsl.ptx.registers import Floats, floats, pin, words
from ssdnumba.dsl.tiles.fragments import (
    at_rows,
    clear,
    clear_diagonal,
    dot_rows,
    fragment_row,
    holds_diagonal,
    own_diagonal,
    scale,
    store_matrix,
    sum_of_diagonal,
)
from ssdnumba.dsl.tiles.padded import PaddedTile, add_product, read_fragment, write_fragment
from ssdnumba.dsl.tiles.sizes import TILE, TILE_VALUES, WARP
from ssdnumba.dsl.tiles.tensor import Matrix, Tensor
from ssdnumba.dsl.tiles.transfers import start_load
from ssdnumba.ops.scan.kernels.arguments import B_SIDE, GradBCJob
from ssdnumba.ops.scan.kernels.decay import RAW_WORDS, fetch_dt, head_params
from ssdnumba.ops.scan.kernels.heads import head_tile_at, tokens_of
from ssdnumba.ops.scan.kernels.intervals import (
    Interval,
    Task,
    gradient_of,
    leaving_unit,
    pair_of_sums,
    saved_state,
    sides_of,
    state_dots_of,
    store_bc_diagonal,
    task_of_block,
    token_sums_at,
)
from ssdnumba.ops.scan.kernels.portable.buffers import decay_and_mask, fill_decays, precise_decays, tile_at, weigh_by_dt
from ssdnumba.ops.scan.kernels.portable.config import PortableGradBC
from ssdnumba.ops.scan.kernels.units import inverse_of, unit_of

OWN, OTHER, STATE, OWN_BC, SPARE = range(5)  # tiles. The spare holds the other side's B or C, or its state


def portable_grad_bc(kernel: PortableGradBC, job: GradBCJob) -> None:
    task = task_of_block(job)
    interval, heads, column, backwards = task.interval, job.heads, task.part * TILE, task.side == B_SIDE
    if interval.tokens == 0:
        return
    gradient, weights, G, products = floats(TILE_VALUES), floats(TILE_VALUES), floats(TILE_VALUES), floats(TILE_VALUES)
    own, other, state = tile_at(kernel, OWN), tile_at(kernel, OTHER), tile_at(kernel, STATE)
    bc, spare, decays = tile_at(kernel, OWN_BC), tile_at(kernel, SPARE), precise_decays(kernel)
    ours, theirs = sides_of(job, task)
    our_slot, their_slot = (interval.slots[1], interval.slots[0]) if backwards else interval.slots
    their_bc = _window(theirs.bc, interval, task.group, heads.dstate, column)

    start_load(bc, _window(ours.bc, interval, task.group, heads.dstate, column))
    start_load(spare, their_bc)
    _wait_for_tiles()
    _multiply(G, bc, spare.transposed())
    store_bc_diagonal(job, task, 0, own_diagonal(G))
    clear_diagonal(G)
    clear(gradient)
    clear(weights)

    for index in range(task.first_head_tile, task.first_head_tile + task.head_tiles):
        head_tile, raw_dt = head_tile_at(heads, index), words(RAW_WORDS)
        head = head_params(job.dt_params, interval.batch, head_tile.head)
        fetch_dt(raw_dt, job.dt_params, interval.batch, head_tile.head, interval.token, interval.live)
        cuda.syncthreads()  # everyone is done with the tiles
        start_load(own, _window(ours.values, interval, head_tile.head, heads.headdim, head_tile.channel))
        start_load(other, _window(theirs.values, interval, head_tile.head, heads.headdim, head_tile.channel))
        start_load(state, saved_state(ours.states, heads, our_slot, head_tile).from_column(column))
        start_load(spare, saved_state(theirs.states, heads, their_slot, head_tile).from_column(column))
        fill_decays(kernel, raw_dt, job.dt_params, head, interval.live, reverse=False)
        _wait_for_tiles()

        read_fragment(products, state)
        shares = _dot_rows(products, spare)
        share = sum_of_diagonal(0.0 if backwards else shares[0] + shares[1])
        if cuda.laneid == 0:
            set_global_float(state_dots_of(job, task, index) + 4 * (cuda.threadIdx.x // WARP), share)

        _multiply(products, own, state)
        if kernel.is_float16 and backwards:
            scale(products, leaving_unit(job.intervals, interval, index, task.part))
        decay = at_rows(decays.to_end if backwards else decays.vectors.out_of_state)
        weight = at_rows(decays.vectors.into_state) if backwards else decay
        shares = _dot_rows(products, bc)
        for i in unrolled(len(gradient)):
            gradient[i] = cuda.fma(products[i], weight[1] if i & 2 else weight[0], gradient[i])
        pin(gradient)

        _multiply(products, own, other.transposed())
        diagonal = own_diagonal(products)
        decay_and_mask(products, decays, backwards, diagonal=True)
        if not backwards:
            weigh_by_dt(products, decays, reverse=False)
        through_state = shares[0] * decay[0], shares[1] * decay[1]
        _store_token_sums(job, task, index, through_state, dot_rows(products, G), diagonal)
        if backwards:
            weigh_by_dt(products, decays, reverse=True)
        for i in unrolled(len(weights)):
            weights[i] += products[i]

    cuda.syncthreads()
    start_load(spare, their_bc)
    unit = 1.0
    if kernel.is_float16:
        unit = unit_of(weights, barrier=1)
        scale(weights, inverse_of(unit))
        scale(gradient, inverse_of(unit))
    write_fragment(own, weights)
    _wait_for_tiles()
    add_product(gradient, own, spare, TILE)
    scale(gradient, unit)
    store_matrix(gradient_of(job, task, 0, TILE), gradient)


@device
def _store_token_sums(
    job: GradBCJob, task: Task, head_tile: int, through_state: FloatPair, pairs: FloatPair, own: FloatPair
) -> None:
    """Of this thread's two rows. `own` is only in the threads that hold the diagonal."""
    start = token_sums_at(job, task, head_tile) + 4 * fragment_row()
    for i in range(2):
        first, second = pair_of_sums(task.side, through_state[i], pairs[i], own[i])
        if holds_diagonal() and fragment_row() + 8 * i < task.interval.live:
            set_global_float(start + 32 * i, first)
            set_global_float(start + 32 * i + job.sums.tokens.strides[1], second)


@device
def _window(tensor: Tensor, interval: Interval, head: int, width: int, column: int) -> Matrix:
    return tokens_of(tensor, interval.batch, interval.token, interval.live, head, width).from_column(column)


@device
def _wait_for_tiles() -> None:
    wait_for_copies()
    cuda.syncthreads()


@device
def _multiply(total: Floats, a: PaddedTile, b: PaddedTile) -> None:
    clear(total)
    add_product(total, a, b, TILE)


@device
def _dot_rows(values: Floats, tile: PaddedTile) -> FloatPair:
    others = floats(TILE_VALUES)
    read_fragment(others, tile)
    return dot_rows(values, others)
