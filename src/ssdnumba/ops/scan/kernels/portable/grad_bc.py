"""The gradients of B and C on any GPU. It follows the formulas of the Hopper kernel, with intervals of one chunk.

A block takes one side. B's is the mirror image of C's, with x for g, E for S, and time reversed.
"""

from typing import NamedTuple

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import device, unrolled
from ssdnumba.dsl.ptx.memory import FloatPair, set_global_float, wait_for_copies
from ssdnumba.dsl.ptx.registers import Floats, floats, part_of, pin, words
from ssdnumba.dsl.tiles.fragments import (
    at_rows,
    clear,
    clear_diagonal,
    dot_rows,
    own_diagonal,
    scale,
    store_matrix,
    sum_of_diagonal,
)
from ssdnumba.dsl.tiles.padded import PaddedTile, add_product, read_fragment, write_fragment
from ssdnumba.dsl.tiles.sizes import TILE, TILE_VALUES, WARP
from ssdnumba.dsl.tiles.tensor import Matrix, Tensor, tokens_of
from ssdnumba.dsl.tiles.transfers import start_load
from ssdnumba.ops.scan.kernels.arguments import B_SIDE, C_SIDE, GradBCJob, Side
from ssdnumba.ops.scan.kernels.decay import RAW_WORDS, fetch_dt, head_params
from ssdnumba.ops.scan.kernels.heads import head_tile_at
from ssdnumba.ops.scan.kernels.intervals import (
    Interval,
    Task,
    gradient_of,
    leaving_unit,
    saved_state,
    state_dots_of,
    store_bc_diagonal,
    store_token_sums,
    task_at,
)
from ssdnumba.ops.scan.kernels.portable.buffers import decay_and_mask, fill_decays, precise_decays, tile_at, weigh_by_dt
from ssdnumba.ops.scan.kernels.portable.config import PortableGradBC
from ssdnumba.ops.scan.kernels.units import inverse_of, unit_of

OWN, OTHER, STATE, OWN_BC = range(4)  # tiles; the last for each 64 columns. The second also takes the other state


class Block(NamedTuple):
    task: Task
    side: int

    @device
    def sides(self, job: GradBCJob) -> tuple[Side, Side]:
        """Its own, then the other."""
        return (job.sides[1], job.sides[0]) if self.side == B_SIDE else job.sides

    @device
    def column(self, kernel: PortableGradBC, tile: int) -> int:
        """The sides take the tiles of dstate in opposite orders, and each finds <S, E> over its last."""
        return self.task.part * kernel.width + (tile ^ self.side) % kernel.dstate_tiles * TILE


def portable_grad_bc(kernel: PortableGradBC, job: GradBCJob) -> None:
    task = task_at(job, cuda.blockIdx.x >> 1)
    if task.interval.tokens == 0:
        return
    gradient, weights, G = floats(kernel.gradient_values), floats(TILE_VALUES), floats(TILE_VALUES)
    block, own, other = Block(task, cuda.blockIdx.x & 1), tile_at(kernel, OWN), tile_at(kernel, OTHER)
    ours, theirs = block.sides(job)
    clear(G)
    for step in range(kernel.dstate_tiles):  # in one order on both sides, or G's rounding would not cancel
        tile = (step ^ block.side) % kernel.dstate_tiles
        bc, column = tile_at(kernel, OWN_BC + tile), block.column(kernel, tile)
        start_load(bc, _window(ours.bc, task.interval, task.group, job.heads.dstate, column))
        _load_their_bc(kernel, job, task, theirs, column)
        add_product(G, bc, other.transposed(), TILE)
    if block.side == C_SIDE:
        store_bc_diagonal(job, task, task.group, 0, own_diagonal(G), wanted=task.split == 0)
    clear_diagonal(G)
    clear(gradient)
    clear(weights)
    for index in range(task.first_head_tile, task.first_head_tile + task.head_tiles):
        _add_head_tile(gradient, weights, kernel, job, block, index, G)

    cuda.syncthreads()
    unit = 1.0
    if kernel.is_float16:
        unit = unit_of(weights, barrier=1, warpgroups=1)
        scale(weights, inverse_of(unit))
        scale(gradient, inverse_of(unit))
    write_fragment(own, weights)
    for tile in unrolled(kernel.dstate_tiles):
        part, column = part_of(gradient, TILE_VALUES, tile), block.column(kernel, tile)
        _load_their_bc(kernel, job, task, theirs, column)
        add_product(part, own, other, TILE)
        scale(part, unit)
        store_matrix(gradient_of(job, task, ours, 0).from_column(column), part)


@device
def _load_their_bc(kernel: PortableGradBC, job: GradBCJob, task: Task, theirs: Side, column: int) -> None:
    cuda.syncthreads()
    start_load(tile_at(kernel, OTHER), _window(theirs.bc, task.interval, task.group, job.heads.dstate, column))
    _wait_for_tiles()


@device
def _add_head_tile(
    gradient: Floats, weights: Floats, kernel: PortableGradBC, job: GradBCJob, block: Block, index: int, G: Floats
) -> None:
    """A tile that is done with takes its next load while another product runs."""
    interval, heads, backwards = block.task.interval, job.heads, block.side == B_SIDE
    (ours, theirs), head_tile, raw_dt = block.sides(job), head_tile_at(heads, index), words(RAW_WORDS)
    our_slot, their_slot = (interval.slots[1], interval.slots[0]) if backwards else interval.slots
    own, other, state = tile_at(kernel, OWN), tile_at(kernel, OTHER), tile_at(kernel, STATE)
    our_state, last = saved_state(ours.states, heads, our_slot, head_tile), kernel.dstate_tiles - 1
    head = head_params(job.dt_params, interval.batch, head_tile.head)
    fetch_dt(raw_dt, job.dt_params, interval.batch, head_tile.head, interval.token, interval.live)
    cuda.syncthreads()  # everyone is done with the tiles
    start_load(own, _window(ours.values, interval, head_tile.head, heads.headdim, head_tile.channel))
    start_load(other, _window(theirs.values, interval, head_tile.head, heads.headdim, head_tile.channel))
    start_load(state, our_state.from_column(block.column(kernel, 0)))
    fill_decays(kernel, raw_dt, job.dt_params, head, interval.live, reverse=False)
    _wait_for_tiles()

    first, column = (0.0, 0.0), block.column(kernel, last)
    if last:
        first = _add_state_term(gradient, kernel, job, block, index, 0)
        cuda.syncthreads()
        start_load(state, our_state.from_column(column))
    pairs, diagonal = _add_pairs(weights, kernel, G, backwards, job.omits_own)
    _wait_for_tiles()
    has_dot = last > 0 or not backwards
    if has_dot:
        start_load(other, saved_state(theirs.states, heads, their_slot, head_tile).from_column(column))
    second = _add_state_term(gradient, kernel, job, block, index, last)
    through_state = first[0] + second[0], first[1] + second[1]
    store_token_sums(job, block.task, index, block.side, 0, through_state, pairs, diagonal)
    _wait_for_tiles()
    share = _dot_tiles(state, other) * _unit(kernel, job, block, index, column) if has_dot else 0.0
    if cuda.laneid == 0:
        set_global_float(
            state_dots_of(job, block.task, index) + 16 * block.side + 4 * (cuda.threadIdx.x // WARP), share
        )


@device
def _unit(kernel: PortableGradBC, job: GradBCJob, block: Block, head_tile: int, column: int) -> float:
    if not kernel.is_float16 or column >= job.heads.dstate:
        return 1.0
    return leaving_unit(job.intervals, block.task.interval, head_tile, column // TILE)


@device
def _add_state_term(
    gradient: Floats, kernel: PortableGradBC, job: GradBCJob, block: Block, head_tile: int, tile: int
) -> FloatPair:
    """Returns its share in r or v."""
    products, decays, backwards = floats(TILE_VALUES), precise_decays(kernel), block.side == B_SIDE
    _multiply(products, tile_at(kernel, OWN), tile_at(kernel, STATE))
    if backwards:
        scale(products, _unit(kernel, job, block, head_tile, block.column(kernel, tile)))
    decay = at_rows(decays.to_end if backwards else decays.vectors.out_of_state)
    weight = at_rows(decays.vectors.into_state) if backwards else decay
    shares, part = _dot_rows(products, tile_at(kernel, OWN_BC + tile)), part_of(gradient, TILE_VALUES, tile)
    for i in unrolled(len(part)):
        part[i] = cuda.fma(products[i], weight[1] if i & 2 else weight[0], part[i])
    pin(part)
    return shares[0] * decay[0], shares[1] * decay[1]


@device
def _add_pairs(
    weights: Floats, kernel: PortableGradBC, G: Floats, backwards: bool, omits_own: int
) -> tuple[FloatPair, FloatPair]:
    """Returns each row's sum of G V, and the diagonal of g x^T."""
    products, decays = floats(TILE_VALUES), precise_decays(kernel)
    _multiply(products, tile_at(kernel, OWN), tile_at(kernel, OTHER).transposed())
    diagonal = own_diagonal(products)
    decay_and_mask(products, decays, backwards, diagonal=not omits_own)
    if not backwards:
        weigh_by_dt(products, decays, reverse=False)
    sums = dot_rows(products, G)
    if backwards:
        weigh_by_dt(products, decays, reverse=True)
    for i in unrolled(len(weights)):
        weights[i] += products[i]
    return sums, diagonal


@device
def _dot_tiles(one: PaddedTile, other: PaddedTile) -> float:
    """Over this warp's rows."""
    values = floats(TILE_VALUES)
    read_fragment(values, one)
    upper, lower = _dot_rows(values, other)
    return sum_of_diagonal(upper + lower)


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
