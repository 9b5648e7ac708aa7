"""A warpgroup of `grad_qk`: the gradient of q or of k in one chunk.

k's side is the mirror image of q's, with x for g, E for S, and time reversed. Within a chunk both round each
weight W alike, so what should cancel between their torques does.
"""

from typing import NamedTuple

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import device, unrolled
from ssdnumba.dsl.ptx.arithmetic import exp2, opaque
from ssdnumba.dsl.ptx.memory import FloatPair, set_shared_float_quad, shared_float, shared_half, shared_memory
from ssdnumba.dsl.ptx.registers import Floats, floats, pin, words
from ssdnumba.dsl.ptx.threads import uniform
from ssdnumba.dsl.tiles.elements import unpack
from ssdnumba.dsl.tiles.fragments import (
    add_scaled_rows,
    at_columns,
    at_rows,
    clear,
    fragment_column,
    fragment_row,
    holds_diagonal,
    own_diagonal,
    round_into,
    scale,
    scale_rows,
    store_column_sums,
    sum_rows,
)
from ssdnumba.dsl.tiles.phases import DT, LOG_DECAY, OWN_DT, RUN, TILE_ANGLES, added_offset, run_offset, starts_offset
from ssdnumba.dsl.tiles.products import finish, start_product, start_shared_product
from ssdnumba.dsl.tiles.quads import QUAD, quad_of
from ssdnumba.dsl.tiles.rotations import direction_of, from_fixed_point, load_pair, torque, turned_back
from ssdnumba.dsl.tiles.sizes import (
    CHUNK,
    HALF,
    HALF_COLUMNS,
    HALF_PAIRS,
    HALF_VALUES,
    TILE,
    TILE_PAIRS,
    TILE_VALUES,
    WARP,
)
from ssdnumba.dsl.tiles.swizzled import Tile, load_fragment
from ssdnumba.dsl.tiles.tensor import vector_of
from ssdnumba.ops.scan.kernels.arguments import B_SIDE, C_SIDE
from ssdnumba.ops.scan.kernels.heads import HeadTile
from ssdnumba.ops.scan.kernels.hopper.config import SAVE_INTERVAL
from ssdnumba.ops.scan.kernels.hopper.grad_bc_buffers import bc_at, inputs_at
from ssdnumba.ops.scan.kernels.hopper.grad_bc_config import GradQK, GradQKArguments
from ssdnumba.ops.scan.kernels.intervals import (
    Task,
    ends_inside,
    leaving_unit,
    sequence_of,
    store_bc_diagonal,
    store_token_sums,
)
from ssdnumba.ops.scan.kernels.units import inverse_of, unit_of


class Role(NamedTuple):
    side: int
    chunk: int


class PairSums(NamedTuple):
    """At a thread's two rows."""

    others: FloatPair  # its share of the sum of G V over the other tokens
    g_dot_x: FloatPair  # these two are only in the threads that hold the diagonal
    q_dot_k: FloatPair


@device
def qk_at(kernel: GradQK, side: int, chunk: int) -> Tile:
    return bc_at(kernel, 2 + side, chunk)


@device
def records_at(kernel: GradQK, stage: int, chunk: int) -> int:
    """Each has only the block's own tile of phases."""
    return shared_memory() + kernel.vectors_offset + (2 * stage + chunk) * kernel.record_bytes


@device
def torque_at(kernel: GradQK, side: int, token: int, angle: int) -> int:
    """A thread's angles are four apart, and lie four together."""
    place = (angle & 16) + 4 * (angle & 3) + (angle >> 2 & 3)
    return shared_memory() + kernel.torques_offset + 4 * ((side * SAVE_INTERVAL + token) * TILE_ANGLES + place)


@device
def column_sums_at(kernel: GradQK, role: Role, warp: int) -> int:
    return shared_memory() + kernel.column_sums_offset + 4 * TILE * (4 * (2 * role.chunk + role.side) + warp)


@device
def add_head_tile(
    total: Floats,
    kernel: GradQK,
    args: GradQKArguments,
    task: Task,
    role: Role,
    stage: int,
    index: int,
    head_tile: HeadTile,
    turns: bool,
) -> None:
    job = args.grad_bc.job
    gradient = floats(TILE_VALUES)
    pairs = words(TILE_PAIRS)
    role = Role(opaque(role.side), opaque(role.chunk))  # hoisted addresses would spill
    unit = leaving_unit(job.intervals, task.interval, index, 0) if kernel.is_float16 and role.side == B_SIDE else 1.0
    through_state = _start_from_state(gradient, kernel, role, stage, unit)
    if role.side == B_SIDE:
        sums = _add_pairs(gradient, kernel, Role(B_SIDE, role.chunk), stage)
    else:
        sums = _add_pairs(gradient, kernel, Role(C_SIDE, role.chunk), stage)
    others = sum_rows(sums.others[0], sums.others[1])
    store_token_sums(job, task, index, role.side, role.chunk * CHUNK, through_state, others, sums.g_dot_x)
    if role.side == C_SIDE:
        store_bc_diagonal(job, task, head_tile.head, role.chunk * CHUNK, sums.q_dot_k, wanted=head_tile.channel == 0)
    elif args.dlast_k.present() and head_tile.channel == 0 and not ends_inside(job, task.interval):
        _add_to_last_token(gradient, args, task, role, head_tile.head)

    if turns:  # before the token's share in its own output, which no angle changes
        _leave_torques(gradient, kernel, role)
    own_dt = at_rows(records_at(kernel, stage, role.chunk) + OWN_DT)
    is_ours = holds_diagonal()
    g_dot_x = sum_rows(cuda.selp(is_ours, sums.g_dot_x[0], 0.0), cuda.selp(is_ours, sums.g_dot_x[1], 0.0))
    load_fragment(pairs, qk_at(kernel, 1 - role.side, role.chunk))
    add_scaled_rows(gradient, kernel.element, pairs, (own_dt[0] * g_dot_x[0], own_dt[1] * g_dot_x[1]))
    if turns:
        _turn_back(gradient, kernel, records_at(kernel, stage, role.chunk))
    for i in unrolled(len(total)):
        total[i] += gradient[i]
    _leave_column_sums(gradient, kernel, role)


@device
def _whole_log(kernel: GradQK, stage: int, chunk: int) -> float:
    return shared_float(records_at(kernel, stage, chunk) + LOG_DECAY + 4 * (CHUNK - 1))


@device
def _start_from_state(gradient: Floats, kernel: GradQK, role: Role, stage: int, unit: float) -> FloatPair:
    """g S or x E, with each row's weight. Returns r or v."""
    (side, chunk) = role
    pairs = words(TILE_PAIRS)
    record = records_at(kernel, stage, role.chunk)
    load_fragment(pairs, qk_at(kernel, side, chunk))
    logs, dt = at_rows(record + LOG_DECAY), at_rows(record + DT)
    ours = _whole_log(kernel, stage, chunk)
    beyond = cuda.selp(side != chunk, _whole_log(kernel, stage, 1 - chunk), 0.0)  # the other chunk may lie between
    inputs = inputs_at(kernel, stage, side)
    start_shared_product(gradient, inputs.values.tile(chunk), inputs.state, TILE, accumulate=False)
    upper = unit * exp2(cuda.selp(side == B_SIDE, ours - logs[0], logs[0]) + beyond)
    lower = unit * exp2(cuda.selp(side == B_SIDE, ours - logs[1], logs[1]) + beyond)
    finish(gradient)
    above, below = 0.0, 0.0
    for j in unrolled(TILE // 8):
        first, second = unpack(kernel.element, pairs[2 * j]), unpack(kernel.element, pairs[2 * j + 1])
        above = cuda.fma(gradient[4 * j], first[0], cuda.fma(gradient[4 * j + 1], first[1], above))
        below = cuda.fma(gradient[4 * j + 2], second[0], cuda.fma(gradient[4 * j + 3], second[1], below))
    scale_rows(gradient, (upper * cuda.selp(side == B_SIDE, dt[0], 1.0), lower * cuda.selp(side == B_SIDE, dt[1], 1.0)))
    return sum_rows(above * upper, below * lower)


@device
def _add_pairs(gradient: Floats, kernel: GradQK, role: Role, stage: int) -> PairSums:
    """Half a chunk of the other tokens at a time. The side must be a constant."""
    V, G = floats(HALF_VALUES), floats(HALF_VALUES)
    others = (0.0, 0.0)
    own_half = uniform(fragment_row()) // HALF
    g_dot_x = q_dot_k = 0.0, 0.0
    for half in range(opaque(2)):
        _multiply(V, G, kernel, role, stage, role.chunk, half)
        if half == own_half:
            g_dot_x, q_dot_k = own_diagonal(V), own_diagonal(G)
        if half >= own_half if role.side == B_SIDE else half <= own_half:
            others = _weigh_within(V, G, role.side, records_at(kernel, stage, role.chunk), half, others)
        else:
            clear(V)
        _add_product(gradient, V, kernel, role, role.chunk, half)
    for half in range(opaque(2 * (role.side ^ role.chunk))):
        _multiply(V, G, kernel, role, stage, 1 - role.chunk, half)
        others = _weigh_across(V, G, kernel, role.side, stage, half, others)
        _add_product(gradient, V, kernel, role, 1 - role.chunk, half)
    return PairSums(others, g_dot_x, q_dot_k)


@device
def _multiply(V: Floats, G: Floats, kernel: GradQK, role: Role, stage: int, chunk: int, half: int) -> None:
    """The products of g and x, and of q and k, with that half of that chunk as the columns."""
    ours, theirs = inputs_at(kernel, stage, role.side).values, inputs_at(kernel, stage, 1 - role.side).values
    columns = theirs.tile(chunk).from_line(half * HALF)
    start_shared_product(V, ours.tile(role.chunk), columns.transposed(), TILE, accumulate=False)
    columns = qk_at(kernel, 1 - role.side, chunk).from_line(half * HALF)
    start_shared_product(G, qk_at(kernel, role.side, role.chunk), columns.transposed(), TILE, accumulate=False)
    finish(V)
    pin(G)


@device
def _add_product(gradient: Floats, W: Floats, kernel: GradQK, role: Role, chunk: int, half: int) -> None:
    pairs, unit = words(HALF_PAIRS), 1.0
    if kernel.is_float16:
        unit = unit_of(W, barrier=1 + 2 * role.chunk + role.side, warpgroups=1)
        scale(W, inverse_of(unit))
        scale(gradient, inverse_of(unit))
    round_into(pairs, kernel.element, W)
    start_product(gradient, pairs, qk_at(kernel, 1 - role.side, chunk).from_line(half * HALF), accumulate=True)
    finish(gradient)
    scale(gradient, unit)


@device
def _weigh_within(V: Floats, G: Floats, side: int, record: int, half: int, sums: FloatPair) -> FloatPair:
    """Turns V into W. Returns `sums` plus those of G W, which on k's side lack dt."""
    later = -1 if side == B_SIDE else 1
    rows, row_dt = at_rows(record + LOG_DECAY), at_rows(record + DT)
    gap = later * (fragment_row() - fragment_column() - half * HALF)
    for j in unrolled(HALF // 8):
        columns, dt = at_columns(record + LOG_DECAY + 4 * half * HALF, j), at_columns(record + DT + 4 * half * HALF, j)
        for k in unrolled(4):
            i, e = k >> 1, k & 1
            at = 4 * j + k
            decayed = cuda.selp(gap > later * (8 * (j - i) + e), V[at] * exp2(later * (rows[i] - columns[e])), 0.0)
            V[at] = decayed * (row_dt[i] if side == B_SIDE else dt[e])
            sums = _add_at_row(sums, i, decayed if side == B_SIDE else V[at], G[at])
    return sums


@device
def _weigh_across(V: Floats, G: Floats, kernel: GradQK, side: int, stage: int, half: int, sums: FloatPair) -> FloatPair:
    """The same across the middle, where a decay is the product of a row's and a column's."""
    first, second = records_at(kernel, stage, 0), records_at(kernel, stage, 1)
    middle = _whole_log(kernel, stage, 0)
    logs, row_dt = at_rows((first if side == B_SIDE else second) + LOG_DECAY), at_rows(first + DT)
    rows = (exp2(middle - logs[0]), exp2(middle - logs[1])) if side == B_SIDE else (exp2(logs[0]), exp2(logs[1]))
    weights = (rows[0] * row_dt[0], rows[1] * row_dt[1]) if side == B_SIDE else rows
    found = (0.0, 0.0)
    for j in unrolled(HALF // 8):
        logs = at_columns((second if side == B_SIDE else first) + LOG_DECAY + 4 * half * HALF, j)
        dt = at_columns(first + DT + 4 * half * HALF, j)
        for k in unrolled(4):
            i, e = k >> 1, k & 1
            at = 4 * j + k
            term = V[at] * (exp2(logs[e]) if side == B_SIDE else exp2(middle - logs[e]) * dt[e])
            found, V[at] = _add_at_row(found, i, term, G[at]), term * weights[i]
    return cuda.fma(found[0], rows[0], sums[0]), cuda.fma(found[1], rows[1], sums[1])


@device
def _add_at_row(sums: FloatPair, i: int, left: float, right: float) -> FloatPair:
    return (sums[0], cuda.fma(left, right, sums[1])) if i else (cuda.fma(left, right, sums[0]), sums[1])


@device
def _add_to_last_token(gradient: Floats, args: GradQKArguments, task: Task, role: Role, head: int) -> None:
    job, last = args.grad_bc.job, task.interval.live - 1 - role.chunk * CHUNK
    given = vector_of(args.dlast_k, sequence_of(job, task.interval), head, job.heads.dstate)
    if fragment_row() == last & ~8:
        for j in unrolled(TILE // 8):
            pair = load_pair(given, 0, task.part * TILE_ANGLES + 4 * j + fragment_column() // 2)
            for at in unrolled(4):
                gradient[4 * j + at] += cuda.selp((at & 2) * 4 == last & 8, pair[at & 1], 0.0)
            pin(gradient)


@device
def _leave_torques(gradient: Floats, kernel: GradQK, role: Role) -> None:
    pairs, torques = words(TILE_PAIRS), floats(QUAD)
    load_fragment(pairs, qk_at(kernel, role.side, role.chunk))
    for i in unrolled(2):
        for half in unrolled(2):
            for k in unrolled(4):
                pair = 2 * (4 * half + k) + i
                torques[k] = torque(unpack(kernel.element, pairs[pair]), (gradient[2 * pair], gradient[2 * pair + 1]))
            token = role.chunk * CHUNK + fragment_row() + 8 * i
            angle = 16 * half + fragment_column() // 2
            set_shared_float_quad(torque_at(kernel, role.side, token, angle), quad_of(torques, 0))


@device
def _turn_back(gradient: Floats, kernel: GradQK, record: int) -> None:
    size, angle = kernel.element.size, fragment_column() // 2
    starts = record + starts_offset(0, size) + 4 * angle
    added = record + added_offset(0, fragment_row(), angle, size) + size * (fragment_row() % RUN.count)
    for j in unrolled(TILE // 8):
        start = shared_float(starts + 16 * j)
        for i in range(2):
            at = 4 * j + 2 * i
            phase = from_fixed_point(shared_half(added + run_offset(8 * i, 4 * j, size)), 0)
            gradient[at], gradient[at + 1] = turned_back((gradient[at], gradient[at + 1]), direction_of(start + phase))


@device
def _leave_column_sums(gradient: Floats, kernel: GradQK, role: Role) -> None:
    shares = floats(HALF_COLUMNS)
    sums = column_sums_at(kernel, role, cuda.threadIdx.x // WARP & 3)
    for half in unrolled(2):
        for k in unrolled(len(shares)):
            at = half * HALF_VALUES.count + 4 * (k >> 1) + (k & 1)
            shares[k] = gradient[at] + gradient[at + 2]
        store_column_sums(sums + 4 * HALF * half, shares)
