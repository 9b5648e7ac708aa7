"""One token of the convolution, the scan and the gated norm, in one launch.

A team of blocks takes one group of the norm. Each worker convolves its own channels of x and all of B and C, updates
its rows of the state, and posts y. The team's last block waits for those letters and scales them. By then every worker
has read the old inputs of B and C, so that block also pushes the new ones. It waits only for blocks that started
before it, and they wait for nothing.
"""

from typing import NamedTuple

from ssdnumba.dsl import cuda
from ssdnumba.dsl.cuda import ALL_LANES
from ssdnumba.dsl.language import Count, Pointer, device, unrolled
from ssdnumba.dsl.ptx.arithmetic import exp2, opaque, rsqrt
from ssdnumba.dsl.ptx.letters import has_arrived, look_for_letter, post_letter, wipe_letter
from ssdnumba.dsl.ptx.memory import prefetch, set_global_quad, set_shared_float, shared_float_quad, shared_memory
from ssdnumba.dsl.ptx.registers import Floats, floats
from ssdnumba.dsl.ptx.threads import let_next_kernel_start, wait_for_earlier_kernels
from ssdnumba.dsl.tiles.activations import LOG2E, activate_dt, rate_from_log, silu
from ssdnumba.dsl.tiles.block_sums import share_with_block, sum_over_block
from ssdnumba.dsl.tiles.elements import load_or_zero, rounded_to, store_element
from ssdnumba.dsl.tiles.fragments import clear
from ssdnumba.dsl.tiles.quads import quad_of, set_quad
from ssdnumba.dsl.tiles.sequences import NO_ROW, likely_row, pool_row
from ssdnumba.dsl.tiles.sizes import TILE, ceil_div
from ssdnumba.dsl.tiles.tensor import Tensor
from ssdnumba.dsl.tiles.warp_sums import sum_of_own_row
from ssdnumba.ops.decode.kernels.config import PASS_COLUMNS, Convolution, LayerStep, LayerStepArguments
from ssdnumba.ops.decode.kernels.leftovers import Corner, count_leftovers, fold_leftovers
from ssdnumba.ops.decode.kernels.rows import (
    ROW_WORDS,
    ROWS,
    fetch_rows,
    prefetch_rows,
    rows_of_thread,
    update_row,
)
from ssdnumba.ops.decode.kernels.windows import Channel, convolved, fetch_taps, fetch_window, push_window

LETTERS_AT_ONCE = 4
LETTER_WORDS = Count(4 * LETTERS_AT_ONCE)


class Team(NamedTuple):
    number: int
    batch: int
    first_group: int  # of B
    workers: int


def layer_step(kernel: LayerStep, args: LayerStepArguments) -> None:
    if kernel.starts_early:
        let_next_kernel_start()
    workers = args.workers_per_group * args.groups_per_team
    number, member = cuda.blockIdx.x // (workers + 1), cuda.blockIdx.x % (workers + 1)
    team = Team(number, number // args.teams_per_row, number % args.teams_per_row * args.groups_per_team, workers)
    if member < workers:
        _work(kernel, args, team, member)
    else:
        _finish(kernel, args, team)


@device
def _work(kernel: LayerStep, args: LayerStepArguments, team: Team, member: int) -> None:
    states, dt_params, batch = args.states, args.dt_params, team.batch
    convolution = _convolution(kernel, args)
    lanes, width = 1 << args.lane_bits, kernel.width.count
    place, mine = cuda.laneid & (lanes - 1), cuda.laneid % kernel.rows
    group, part = team.first_group + member // args.workers_per_group, member % args.workers_per_group
    in_group = ((part * kernel.threads + cuda.threadIdx.x) >> args.lane_bits) * kernel.rows
    exists, index = in_group < args.group_channels, group * args.group_channels + in_group
    head, first = index // states.headdim, index % states.headdim if exists else states.headdim
    if kernel.starts_early:
        prefetch_rows(kernel, states, batch, head, first, place)
        wait_for_earlier_kernels()
    row = pool_row(states.indices, batch, states.pool)
    if row == NO_ROW:
        return
    state, channel = rows_of_thread(kernel, states, row, head, first), Channel(batch, row, index + mine, exists)
    raw, sums = floats(ROW_WORDS), floats(ROWS)
    window, bc_window = floats(kernel.window), floats(kernel.window)
    B, C = floats(kernel.width), floats(kernel.width)
    leftovers = count_leftovers(args.stored, row, head, exists) if kernel.has_buffer else 0

    clear(sums)
    skipped, z, weight = 0.0, 0.0, 0.0
    for turn in unrolled(kernel.passes):  # all loads come before the first use of one
        column = turn * PASS_COLUMNS + place * width
        fetch_rows(raw, kernel, state, column)
        which, bc_column = cuda.threadIdx.x // PASS_COLUMNS, turn * PASS_COLUMNS + cuda.threadIdx.x % PASS_COLUMNS
        bc = Channel(batch, row, _bc_index(args, which, group) + bc_column, bc_column < states.dstate)
        fetch_window(bc_window, convolution, bc)
        fetch_window(window, convolution, channel)
        raw_dt = load_or_zero(dt_params.dt.typed(kernel.element), batch, head, exists)
        raw_dt += load_or_zero(dt_params.bias, head, 0, exists)
        A, skip = load_or_zero(dt_params.A, head, 0, exists), load_or_zero(args.D, head, first + mine, exists)
        z = load_or_zero(args.z.typed(kernel.element), batch, channel.number, exists)
        weight = load_or_zero(args.norm_weight.typed(kernel.element), channel.number, 0, exists)
        bc_value = _convolved(kernel, bc_window, convolution, bc)
        x = _convolved(kernel, window, convolution, channel)
        dt, skipped = activate_dt(dt_params, raw_dt), skip * x
        A = cuda.selp(args.A_is_log, rate_from_log(A), A)
        decay = exp2(dt * A * LOG2E)
        set_shared_float(_shared_bc(kernel, which, bc_column), bc_value)
        cuda.syncthreads()
        if leftovers > 0:
            corner = Corner(opaque(row), opaque(head), opaque(group), opaque(first))  # hoisted addresses would spill
            fold_leftovers(kernel, args.stored, state, corner, column, leftovers, A)
            fetch_rows(raw, kernel, state, column)
        for quad in unrolled(width // 4):
            set_quad(B, quad, shared_float_quad(_shared_bc(kernel, 0, column + 4 * quad)))
            set_quad(C, quad, shared_float_quad(_shared_bc(kernel, 1, column + 4 * quad)))
        for i in unrolled(len(sums)):
            added = cuda.shfl_sync(ALL_LANES, dt * x, cuda.laneid - mine + i)
            sums[i] += update_row(kernel, state, raw, B, C, i, column, decay, added)

    y, gate = skipped + sum_of_own_row(sums, args.lane_bits), silu(z)
    y = cuda.selp(args.norm_weight.present(), rounded_to(kernel.element, y), y)  # as the separate launches do
    is_owner = exists & (place < kernel.rows)
    value = y * gate * cuda.selp(args.norm_weight.present(), weight, 1.0)
    neighbour = cuda.shfl_xor_sync(ALL_LANES, value, 1)
    post_letter(is_owner & (mine % 2 == 0), args.values.at(batch, channel.number // 2, 0, 0), value, neighbour)
    normed = cuda.selp(is_owner, cuda.selp(args.norm_before_gate, y, y * gate), 0.0)
    share_with_block(normed * normed, 0)
    cuda.syncthreads()
    post_letter(cuda.threadIdx.x == 0, args.squares.at(team.number, member, 0, 0), sum_over_block(0), 0.0)
    push_window(window, convolution, Channel(batch, row, channel.number, is_owner))


@device
def _finish(kernel: LayerStep, args: LayerStepArguments, team: Team) -> None:
    channels, first = args.groups_per_team * args.group_channels, team.first_group * args.group_channels
    if kernel.starts_early:
        _prefetch_for_workers(kernel, args, team)
        wait_for_earlier_kernels()
    row, convolution = pool_row(args.states.indices, team.batch, args.states.pool), _convolution(kernel, args)
    window, letters = floats(kernel.window), floats(LETTER_WORDS)
    fetch_window(window, convolution, _bc_of_team(args, team, row, cuda.threadIdx.x))
    first_head = first // args.states.headdim
    leftovers = count_leftovers(args.stored, row, first_head, row != NO_ROW) if kernel.has_buffer else 0
    pairs, workers, scale = 0 if row == NO_ROW else channels // 2, 0 if row == NO_ROW else team.workers, 1.0
    for start in range(0, channels // 2, LETTERS_AT_ONCE * kernel.threads):
        pair = start + cuda.threadIdx.x
        values, square = args.values.at(team.batch, first // 2 + pair, 0, 0), args.squares.at(team.number, pair, 0, 0)
        squares = _take_letters(letters, kernel, values, pairs - pair, square, pair < workers)
        if start == 0:
            share_with_block(squares, 0)
            cuda.syncthreads()
            normalises = args.norm_weight.present() & (row != NO_ROW)
            scale = cuda.selp(normalises, rsqrt(sum_over_block(0) * args.share + args.eps), 1.0)
        address, stride = args.y.at(team.batch, first + 2 * pair, 0, 0), args.y.strides[1]
        for i in unrolled(2 * LETTERS_AT_ONCE):
            offset, y = i // 2 * 2 * kernel.threads + i % 2, letters[i // 2 * 4 + i % 2] * scale
            store_element(address + offset * stride, kernel.element.code, 2 * pair + offset < channels, y)
    for index in range(cuda.threadIdx.x, 2 * args.groups_per_team * args.states.dstate, kernel.threads):
        bc = _bc_of_team(args, team, row, index)
        if index >= kernel.threads:
            fetch_window(window, convolution, bc)
        push_window(window, convolution, bc)
    if leftovers != 0:
        _empty_buffer(kernel, args, row, first_head, channels // args.states.headdim)


@device
def _empty_buffer(kernel: LayerStep, args: LayerStepArguments, row: int, first_head: int, heads: int) -> None:
    """The workers have folded its tokens."""
    for head in range(first_head + cuda.threadIdx.x, first_head + heads, kernel.threads):
        for head_tile in range(ceil_div(args.states.headdim, TILE)):
            set_global_quad(args.stored.header.at(row, head, head_tile, 0), (0, 0, 0, 0))


@device
def _take_letters(
    letters: Floats, kernel: LayerStep, values: Pointer, count: int, square: Pointer, has_square: bool
) -> float:
    """This thread's next values, of the `count` that are left, and in the same trip a worker's sum of squares."""
    arrived, squares = 0, 0.0
    while arrived <= LETTERS_AT_ONCE:
        for i in unrolled(LETTERS_AT_ONCE):
            set_quad(letters, i, look_for_letter(i * kernel.threads < count, values + 16 * i * kernel.threads))
        letter = look_for_letter(has_square, square)
        arrived, squares = int(has_arrived(letter)), letter[0]
        for i in unrolled(LETTERS_AT_ONCE):
            arrived += has_arrived(quad_of(letters, i))
    for i in unrolled(LETTERS_AT_ONCE):
        wipe_letter(i * kernel.threads < count, values + 16 * i * kernel.threads)
    wipe_letter(has_square, square)
    return squares


@device
def _prefetch_for_workers(kernel: LayerStep, args: LayerStepArguments, team: Team) -> None:
    """In a model, a layer's parameters have left L2 by the next token."""
    convolution, channels = args.convolution, args.groups_per_team * args.group_channels
    row, first = likely_row(args.states.indices, team.batch, args.states.pool), team.first_group * args.group_channels
    for place in range(
        8 * cuda.threadIdx.x, channels + 2 * args.groups_per_team * args.states.dstate, 8 * kernel.threads
    ):
        index = first + place if place < channels else _bc_of_team(args, team, row, place - channels).number
        _prefetch_at(convolution.weight, index, 0, wanted=True)
        _prefetch_at(convolution.bias, index, 0, wanted=True)
        _prefetch_at(convolution.state, row, index, row != NO_ROW)
        _prefetch_at(args.norm_weight, index, 0, place < channels)
    head, is_ours = first // args.states.headdim + cuda.threadIdx.x, cuda.threadIdx.x * args.states.headdim < channels
    _prefetch_at(args.dt_params.A, head, 0, is_ours)
    _prefetch_at(args.dt_params.bias, head, 0, is_ours)
    _prefetch_at(args.D, head, 0, is_ours)
    if kernel.has_buffer:
        _prefetch_at(args.stored.header, row, head, is_ours & (row != NO_ROW))


@device
def _prefetch_at(tensor: Tensor, i: int, j: int, wanted: bool) -> None:
    if wanted & tensor.present():
        prefetch(tensor.at(i, j, 0, 0))


@device
def _convolution(kernel: LayerStep, args: LayerStepArguments) -> Convolution:
    given, element = args.convolution, kernel.element
    state, x, weight, bias = (
        given.state.typed(element),
        given.x.typed(element),
        given.weight.typed(element),
        given.bias.typed(element),
    )
    return Convolution(state, x, weight, bias, given.silu, given.length)


@device
def _convolved(kernel: LayerStep, window: Floats, convolution: Convolution, channel: Channel) -> float:
    taps = floats(kernel.window)
    bias = fetch_taps(taps, convolution, channel.number, channel.is_real)
    return rounded_to(kernel.element, convolved(window, taps, bias, convolution.silu))


@device
def _bc_index(args: LayerStepArguments, which: int, group: int) -> int:
    """The first channel of a group of B, or with 1 of C."""
    return args.ngroups * args.group_channels + (which * args.ngroups + group) * args.states.dstate


@device
def _bc_of_team(args: LayerStepArguments, team: Team, row: int, index: int) -> Channel:
    """Its channels of B, and then those of C."""
    each = args.groups_per_team * args.states.dstate
    which = 0 if index < each else 1
    channel = _bc_index(args, which, team.first_group) + index - which * each
    return Channel(team.batch, row, channel, (row != NO_ROW) & (index < 2 * each))


@device
def _shared_bc(kernel: LayerStep, which: int, column: int) -> int:
    return shared_memory() + kernel.sums_bytes + 4 * (which * kernel.most_columns + column)
