"""What `grad_bc` sums over pairs of tokens: W, and each row's share in the gradient of the decays."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import device, unrolled
from ssdnumba.dsl.ptx.arithmetic import exp2, opaque
from ssdnumba.dsl.ptx.memory import FloatPair
from ssdnumba.dsl.ptx.registers import Floats, floats, pin, words
from ssdnumba.dsl.tiles.elements import unpack
from ssdnumba.dsl.tiles.fragments import (
    at_columns,
    at_rows,
    clear_diagonal,
    fragment_column,
    fragment_row,
    own_diagonal,
    round_into,
    sum_rows,
)
from ssdnumba.dsl.tiles.products import finish, start_shared_product
from ssdnumba.dsl.tiles.sizes import CHUNK, TILE, TILE_PAIRS, TILE_VALUES
from ssdnumba.dsl.tiles.swizzled import Tile, load_fragment, store_fragment
from ssdnumba.ops.scan.kernels.arguments import C_SIDE, GradBCJob
from ssdnumba.ops.scan.kernels.hopper.config import GradBC
from ssdnumba.ops.scan.kernels.hopper.grad_bc_buffers import (
    CROSSING,
    IntervalDecays,
    bc_products,
    grad_bc_pipeline,
    inputs_at,
    other_bc,
    own_bc,
)
from ssdnumba.ops.scan.kernels.intervals import Task, store_bc_diagonal


@device
def multiply_bc(kernel: GradBC, job: GradBCJob, task: Task, chunk: int, far: bool) -> None:
    """G, once for all head tiles. Its diagonal takes no part in the sums over pairs, and leaves in float32."""
    products, pairs, pipeline = floats(TILE_VALUES), words(TILE_PAIRS), grad_bc_pipeline(kernel)
    bc, stage = own_bc(kernel, chunk), pipeline.wait(0)
    start_shared_product(products, bc, other_bc(kernel, stage, chunk).transposed(), kernel.width, accumulate=False)
    finish(products)
    store_bc_diagonal(job, task, chunk * CHUNK, own_diagonal(products))
    clear_diagonal(products)
    round_into(pairs, kernel.element, products)
    store_fragment(bc_products(kernel, chunk), pairs)
    if far:
        start_shared_product(
            products, bc, other_bc(kernel, stage, 1 - chunk).transposed(), kernel.width, accumulate=False
        )
        finish(products)
        round_into(pairs, kernel.element, products)
        store_fragment(bc_products(kernel, CROSSING), pairs)
    pipeline.release(0)
    cuda.syncwarp()  # a warp reads back only its own rows


@device
def multiply_values(
    products: Floats, kernel: GradBC, position: int, joins: bool, own: int, other: int, is_last: bool
) -> None:
    """g x^T between two chunks: over this position's head tile, and over the one before if it `joins` that."""
    inputs = inputs_at(kernel, grad_bc_pipeline(kernel).stage(position))
    start_shared_product(products, inputs.own.tile(own), inputs.other.tile(other).transposed(), TILE, accumulate=False)
    finish(products)
    if joins:
        inputs = inputs_at(kernel, grad_bc_pipeline(kernel).stage(position - 1))
        start_shared_product(
            products, inputs.own.tile(own), inputs.other.tile(other).transposed(), TILE, accumulate=True
        )
        finish(products)
        if is_last:
            grad_bc_pipeline(kernel).release(position - 1)


@device
def add_pairs_within(
    weights: Floats, kernel: GradBC, products: Floats, G: Tile, decays: IntervalDecays, side: int
) -> FloatPair:
    """Adds V dt to W. Returns each row's sum of G V, with the columns' weights."""
    pairs, sums, weight = words(TILE_PAIRS), at_rows(decays.log_decay), at_rows(decays.row_weight)
    load_fragment(pairs, G)
    gap, backwards = opaque(fragment_row() - fragment_column()), side != C_SIDE
    upper, lower = 0.0, 0.0
    for j in unrolled(TILE // 8):
        column_sums, column_weights = at_columns(decays.log_decay, j), at_columns(decays.column_weight, j)
        for i in range(2):
            bc = unpack(kernel.element, pairs[2 * j + i])
            for e in range(2):
                at, ahead = 4 * j + 2 * i + e, 8 * (j - i) + e
                decayed = products[at] * exp2(sums[i] - column_sums[e]) * column_weights[e]
                value = cuda.selp((gap - side >= ahead) != backwards, decayed, 0.0)
                weights[at] = cuda.fma(value, weight[i], weights[at])
                summed = cuda.fma(value, bc[e], lower if i else upper)
                upper, lower = (upper, summed) if i else (summed, lower)
    pin(weights)
    return sum_rows(upper, lower)


@device
def add_crossing_pairs(
    weights: Floats, kernel: GradBC, products: Floats, rows: IntervalDecays, columns: IntervalDecays
) -> FloatPair:
    """The same across the middle, where a decay is the product of a row's and a column's."""
    pairs, decay, weight = words(TILE_PAIRS), at_rows(rows.crossing), at_rows(rows.row_weight)
    load_fragment(pairs, bc_products(kernel, CROSSING))
    upper, lower = 0.0, 0.0
    for j in unrolled(TILE // 8):
        factors = at_columns(columns.crossing, j)
        for i in range(2):
            bc = unpack(kernel.element, pairs[2 * j + i])
            for e in range(2):
                at = 4 * j + 2 * i + e
                value = products[at] * factors[e]
                weights[at] = cuda.fma(value, decay[i] * weight[i], weights[at])
                summed = cuda.fma(value, bc[e], lower if i else upper)
                upper, lower = (upper, summed) if i else (summed, lower)
    pin(weights)
    return sum_rows(upper * decay[0], lower * decay[1])
