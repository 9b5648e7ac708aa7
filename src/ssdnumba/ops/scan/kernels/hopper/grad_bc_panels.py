"""What `grad_bc` sums over pairs of tokens: W, and the pairs' share in the gradient of the decays.

With the later token as the row, an interval's pairs fill ten squares of 32 x 32. Two of them make a panel:

     1 . . .
     1 0 . .      In panel 0, the first two warps take the later square.
     3 4 2 .      Panels 3 and 4 cross the middle, where a decay is the product of a row's and a column's.
     3 4 2 0
"""

from typing import NamedTuple

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import Count, device, unrolled
from ssdnumba.dsl.ptx.arithmetic import exp2, opaque
from ssdnumba.dsl.ptx.memory import FloatPair, set_shared_float_if, set_shared_quad, shared_quad
from ssdnumba.dsl.ptx.registers import Floats, floats, pin, words
from ssdnumba.dsl.tiles.elements import unpack
from ssdnumba.dsl.tiles.fragments import (
    at_columns,
    at_rows,
    fragment_column,
    fragment_row,
    holds_diagonal,
    load_columns,
    own_diagonal,
    round_into,
    scale_columns,
    scale_rows,
    store_column_sums,
)
from ssdnumba.dsl.tiles.products import finish, start_shared_product
from ssdnumba.dsl.tiles.quads import quad_of
from ssdnumba.dsl.tiles.sizes import CHUNK, HALF, HALF_COLUMNS, HALF_PAIRS, HALF_VALUES, TILE
from ssdnumba.dsl.tiles.swizzled import Tile, store_square
from ssdnumba.ops.scan.kernels.arguments import B_SIDE, C_SIDE, GradBCJob
from ssdnumba.ops.scan.kernels.hopper.grad_bc_buffers import (
    bc_at,
    bc_products_at,
    inputs_at,
    vectors_at,
    weights_at,
)
from ssdnumba.ops.scan.kernels.hopper.grad_bc_config import GradBC
from ssdnumba.ops.scan.kernels.intervals import Task, store_bc_diagonal

CORNERS, EDGES, CROSSING = 0, 1, 3  # the first panel of each kind
WITHIN_VALUES = Count(CROSSING * HALF_VALUES.count)  # a thread's, of the panels that do not cross


class Panel(NamedTuple):
    """As one warp sees it."""

    number: int
    warp: int
    row: int  # what to add to `fragment_row()`, for a token of the interval
    column: int
    crosses: bool

    @device
    def gap(self) -> int:
        """From the column to the row of this thread's first value."""
        return opaque(fragment_row() - fragment_column()) + self.row - self.column

    @device
    def is_corners(self) -> bool:
        return not self.crosses and self.number == CORNERS


@device
def panel_within(index: int, warp: int) -> Panel:
    if index == CORNERS:
        return Panel(index, warp, 3 * HALF if warp < 2 else 0, 3 * HALF if warp < 2 else HALF, crosses=False)
    return Panel(index, warp, (index - EDGES) * CHUNK, (index - EDGES) * CHUNK, crosses=False)


@device
def crossing_panel(half: int, warp: int) -> Panel:
    return Panel(CROSSING + half, warp, CHUNK, half * HALF, crosses=True)


@device
def _ahead(at: int) -> int:
    """By how much a value's gap is less than the first's."""
    return 8 * ((at >> 2) - (at >> 1 & 1)) + (at & 1)


@device
def _multiply(products: Floats, rows: Tile, columns: Tile, depth: int, panel: Panel) -> None:
    """Rows times columns transposed. Each has `depth` values for each token."""
    if not panel.is_corners():
        _start(products, rows, columns, depth, panel.row, panel.column)
        finish(products)
        return
    later = floats(HALF_VALUES)  # each product's other square is dropped
    _start(products, rows, columns, depth, 0, HALF)
    _start(later, rows, columns, depth, 3 * HALF, 3 * HALF)
    finish(products)
    pin(later)
    for i in range(len(products)):
        products[i] = cuda.selp(panel.warp < 2, later[i], products[i])


@device
def _start(products: Floats, rows: Tile, columns: Tile, depth: int, row: int, column: int) -> None:
    left = rows.tile(row // CHUNK * depth // TILE).from_line(row % CHUNK)
    right = columns.tile(column // CHUNK * depth // TILE).from_line(column % CHUNK)
    start_shared_product(products, left, right.transposed(), depth, accumulate=False)


@device
def multiply_bc(kernel: GradBC, job: GradBCJob, task: Task, panel: Panel) -> None:
    """G, once for all head tiles. Its diagonal takes no part in the sums over pairs, and leaves in float32."""
    G, pairs, gap = floats(HALF_VALUES), words(HALF_PAIRS), panel.gap()
    _multiply(G, bc_at(kernel, C_SIDE, 0), bc_at(kernel, B_SIDE, 0), kernel.width, panel)
    if not panel.crosses:
        if gap < HALF:
            store_bc_diagonal(job, task, task.group, panel.row, own_diagonal(G), wanted=task.split == 0)
        for at in unrolled(len(G)):
            G[at] = cuda.selp(gap > _ahead(at), G[at], 0.0)
    round_into(pairs, kernel.element, G)
    for square in range(2):
        set_shared_quad(bc_products_at(kernel, panel.number, square), quad_of(pairs, square))


@device
def add_pairs(W: Floats, kernel: GradBC, stage: int, panel: Panel) -> FloatPair:
    """Adds V dt to W, and leaves the columns' sums of G V. Returns this thread's shares of the rows' of G V dt."""
    V, columns, (decays, sums) = floats(HALF_VALUES), floats(HALF_COLUMNS), vectors_at(kernel, stage)
    _multiply(V, inputs_at(kernel, stage, C_SIDE).values, inputs_at(kernel, stage, B_SIDE).values, TILE, panel)
    if panel.crosses:
        scale_rows(V, at_rows(decays.from_start + 4 * panel.row))
        load_columns(columns, decays.to_end + 4 * panel.column)
        scale_columns(V, columns)
    else:
        _store_diagonal(sums.g_dot_x, V, panel)
        _decay_within(V, decays.log_decay, panel)
    upper, lower = 0.0, 0.0
    for square in unrolled(2):
        G = shared_quad(bc_products_at(kernel, panel.number, square))
        for across in unrolled(2):
            j = 2 * square + across
            dt = at_columns(decays.dt + 4 * panel.column, j)
            G_above, G_below = unpack(kernel.element, G[2 * across]), unpack(kernel.element, G[2 * across + 1])
            for e in range(2):
                at = 4 * j + e
                W[at], W[at + 2] = cuda.fma(V[at], dt[e], W[at]), cuda.fma(V[at + 2], dt[e], W[at + 2])
                above, below = V[at] * G_above[e], V[at + 2] * G_below[e]
                upper, lower = cuda.fma(above, dt[e], upper), cuda.fma(below, dt[e], lower)
                columns[2 * j + e] = above + below
    pin(W)
    store_column_sums(opaque(sums.columns_of(panel.number, panel.warp)), columns)
    return upper, lower


@device
def _store_diagonal(vector: int, products: Floats, panel: Panel) -> None:
    (upper, lower), is_ours = own_diagonal(products), holds_diagonal() & (panel.gap() < HALF)
    set_shared_float_if(is_ours, vector + 4 * (panel.row + fragment_row()), upper)
    set_shared_float_if(is_ours, vector + 4 * (panel.row + fragment_row()) + 32, lower)


@device
def _decay_within(products: Floats, log_decay: int, panel: Panel) -> None:
    rows, gap = at_rows(log_decay + 4 * panel.row), panel.gap()
    for j in unrolled(HALF // 8):
        columns = at_columns(log_decay + 4 * panel.column, j)
        for k in unrolled(4):
            at, decay = 4 * j + k, exp2(rows[k >> 1] - columns[k & 1])
            products[at] = cuda.selp(gap >= _ahead(at), products[at] * decay, 0.0)


@device
def store_weights(kernel: GradBC, W: Floats, stage: int, panel: Panel) -> None:
    pairs, tile = words(HALF_PAIRS), weights_at(kernel, stage, panel.row // CHUNK, panel.column // CHUNK)
    round_into(pairs, kernel.element, W)
    for square in range(2):
        store_square(tile.from_line(panel.row % CHUNK), panel.column % CHUNK // 16 + square, quad_of(pairs, square))
        if not (panel.crosses or panel.is_corners()) and panel.warp < 2:  # no panel lies above the diagonal
            store_square(tile, 2 + square, (0, 0, 0, 0))
