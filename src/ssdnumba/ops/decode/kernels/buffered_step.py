"""Some tokens' outputs from one read of the state. The tokens wait in a buffer until it is full.

With s the running sum of dt A over the buffer's tokens and the new ones:

    y_t = exp(s_t) S C_t + sum over j <= t of exp(s_t - s_j) dt_j (B_j . C_t) x_j + D x_t

If the new tokens do not fit, the old ones are first folded into S. Nothing that is computed for a token reads
a later one, and a rejected token is never loaded, so not even a NaN of theirs gets anywhere.
"""

from typing import NamedTuple

from ssdnumba.dsl import cuda
from ssdnumba.dsl.cuda import ALL_LANES
from ssdnumba.dsl.language import Element, Pointer, device, narrow, unrolled
from ssdnumba.dsl.ptx.arithmetic import exp2
from ssdnumba.dsl.ptx.memory import (
    FloatPair,
    FloatQuad,
    Quad,
    global_float,
    global_quad,
    set_global_float,
    set_global_quad,
    set_shared_float,
    shared_float,
    shared_float_quad,
    shared_memory,
    shared_quad,
    start_copy,
    wait_for_copies,
)
from ssdnumba.dsl.ptx.registers import floats
from ssdnumba.dsl.ptx.threads import join_earlier_kernels, uniform
from ssdnumba.dsl.tiles.activations import LOG2E, activate_dt, silu
from ssdnumba.dsl.tiles.elements import load_element, load_or_zero, store_element
from ssdnumba.dsl.tiles.fragments import fragment_column, fragment_row
from ssdnumba.dsl.tiles.sequences import NO_ROW, clamped, count_or_all, pool_row
from ssdnumba.dsl.tiles.sizes import TILE, WARP, WARPGROUP, ceil_div
from ssdnumba.dsl.tiles.tensor import Matrix
from ssdnumba.ops.decode.kernels.config import (
    PASS_COLUMNS,
    SHARED_SLOTS,
    SUMS_PITCH,
    BufferedStep,
    BufferedStepArguments,
)
from ssdnumba.ops.decode.kernels.held_state import (
    add_B_times_C,
    add_state_times_C,
    fetch_state,
    fold,
    shared_value,
    store_state,
)
from ssdnumba.ops.decode.spec import CAPACITY, MAX_TOKENS

DOTS_WARP = 3  # the first warps have the tokens' decays


class Place(NamedTuple):
    """What a block has in hand."""

    batch: int
    row: int
    head: int
    group: int
    channel: int  # the first of 64
    column: int  # the first of 128


class Fill(NamedTuple):
    old: int  # the tokens in the buffer that count
    kept: int  # those that stay there: all, or none if they are folded
    ring_start: int

    @device
    def first_row(self) -> int:
        """Of those in shared memory, the one that the buffer will start with."""
        return CAPACITY if self.kept < self.old else 0


class Shared(NamedTuple):
    B: int  # (slot, column)
    C: int  # (token, column)
    x: int  # (slot, channel)
    from_state: int  # (token, channel): S C. This and the rest are float32
    dots: int  # (token, slot): B . C
    weights: int  # (token, slot): dt, decayed
    decays: int  # (token,): of the state


def buffered_step(kernel: BufferedStep, args: BufferedStepArguments) -> None:
    rest, channel = cuda.blockIdx.x, 0
    if args.headdim > TILE:
        rest, channel = rest // ceil_div(args.headdim, TILE), rest % ceil_div(args.headdim, TILE) * TILE
    batch, head = rest // args.nheads, rest % args.nheads
    group = head // args.heads_per_group
    join_earlier_kernels(kernel)
    row = pool_row(args.indices, batch, args.pool)
    if row != NO_ROW:
        _take_head_tile(kernel, args, Place(batch, row, head, group, channel, 0))
        return
    channel += cuda.threadIdx.x % TILE
    for token in range(cuda.threadIdx.x // TILE, args.tokens, kernel.threads // TILE):
        store_element(args.y.at(batch, token, head, channel), args.y.dtype, channel < args.headdim, 0.0)


@device
def _take_head_tile(kernel: BufferedStep, args: BufferedStepArguments, place: Place) -> None:
    raw, shared, warp = floats(kernel.state_words), _shared_of(kernel), uniform(cuda.threadIdx.x // WARP)
    (batch, row, head, group, channel, _), strides = place, args.state.strides
    header = global_quad(args.stored.header.at(row, head, channel // TILE, 0))
    from_state = dots = 0.0, 0.0, 0.0, 0.0
    fill, skip = Fill(0, 0, 0), 0.0
    for column in range(0, args.dstate if kernel.wide else 1, PASS_COLUMNS):
        place, rows = Place(batch, row, head, group, channel, column), args.headdim - channel
        address = args.state.at(row, head, channel, column)
        state = Matrix(address, kernel.state.code, strides[2], strides[3], rows, args.dstate - column)
        fetch_state(raw, kernel, state)
        fill = _fill_of(args, batch, header)
        if column > 0:
            cuda.syncthreads()  # everyone is done with the pass before
        _start_copies(kernel, args, place, fill)
        if column == 0 and 2 * warp < args.tokens:
            _weigh_tokens(kernel, args, place, fill)
        skip = load_or_zero(args.D, head, channel + cuda.threadIdx.x % TILE, cuda.threadIdx.x % TILE < rows)
        weight, decay = 0.0, 0.0
        if fill.kept < fill.old:
            A = load_or_zero(args.dt_params.A, head, 0, wanted=True)
            weight, decay = _decayed(global_float(_stored_dt_at(args, place)), A, fill.old)
        wait_for_copies()
        cuda.syncthreads()
        if fill.kept < fill.old:
            fold(raw, kernel, cuda.shfl_sync(ALL_LANES, decay, 0), weight, shared.x, shared.B)
            store_state(state, kernel, raw)
        if args.tokens:
            from_state = add_state_times_C(from_state, kernel, raw, shared.C, args.tokens)
            if warp == DOTS_WARP:
                dots = add_B_times_C(dots, kernel, shared.B + fill.first_row() * kernel.B_pitch, shared.C, args.tokens)
            if head == group * args.heads_per_group and channel == 0:
                _append_B(kernel, args, place, fill)
    _store_by_token(shared.from_state + 4 * fragment_row(), SUMS_PITCH, from_state)
    if warp == DOTS_WARP:
        _store_by_token(shared.dots + 4 * (cuda.laneid >> 2), 4 * CAPACITY, dots)
    cuda.syncthreads()
    _write_outputs(kernel, args, place, fill, skip)
    if warp == DOTS_WARP:
        _write_header(kernel, args, place, fill)


@device
def _shared_of(kernel: BufferedStep) -> Shared:
    """With folded slots the dots read past B's rows, for slots that nothing uses."""
    C = shared_memory() + SHARED_SLOTS * kernel.B_pitch
    x = C + MAX_TOKENS * kernel.C_pitch
    from_state = x + SHARED_SLOTS * kernel.x_pitch
    dots, size = from_state + MAX_TOKENS * SUMS_PITCH, 4 * MAX_TOKENS * CAPACITY
    return Shared(shared_memory(), C, x, from_state, dots, dots + size, dots + 2 * size)


@device
def _store_by_token(address: int, pitch: int, values: FloatQuad) -> None:
    address += fragment_column() * pitch
    set_shared_float(address, values[0])
    set_shared_float(address + pitch, values[1])
    set_shared_float(address + 32, values[2])
    set_shared_float(address + pitch + 32, values[3])


@device
def _fill_of(args: BufferedStepArguments, batch: int, header: Quad) -> Fill:
    """The header is forced into range, as offsets and indices are."""
    count = clamped(header[0], CAPACITY)
    pending = clamped(header[1], min(count, args.stored.max_tokens))
    old = count - pending + count_or_all(args.accepted, batch, pending)
    fits = args.tokens > 0 and old + args.tokens <= CAPACITY
    return Fill(old, old if fits else 0, clamped(header[2], CAPACITY + args.stored.max_tokens - 1))


@device
def _vector_of_thread(values: int, element: Element) -> tuple[int, int, int]:
    """For rows of that many values: this thread's first row and column, and the rows that the block takes at once."""
    in_a_row = values * element.size // 16
    return cuda.threadIdx.x // in_a_row, cuda.threadIdx.x % in_a_row * 16 // element.size, WARPGROUP // in_a_row


@device
def _start_copies(kernel: BufferedStep, args: BufferedStepArguments, place: Place, fill: Fill) -> None:
    """Of the buffer's slots, with zeros for those that do not count, and of the new tokens."""
    shared, size, first_new = _shared_of(kernel), kernel.stored.size, fill.first_row() + fill.kept
    slots = max(CAPACITY if fill.kept < fill.old else 0, first_new + args.tokens)

    first, column, apart = _vector_of_thread(PASS_COLUMNS, kernel.stored)
    whole, offset = clamped((args.dstate - place.column - column) * size, 16), (place.column + column) * size
    old, new = (
        args.stored.B.at(place.row, place.group, 0, 0) + offset,
        args.B.at(place.batch, 0, place.group, 0) + offset,
    )
    for slot in range(first, slots, apart):
        source = old + args.stored.in_ring(fill.ring_start + slot) * narrow(args.stored.B.strides[2])
        source = source if slot < first_new else new + (slot - first_new) * args.B.strides[1]
        start_copy(
            shared.B + slot * kernel.B_pitch + column * size, source, 0 if fill.old <= slot < first_new else whole
        )

    first, channel, apart = _vector_of_thread(TILE, kernel.stored)
    whole, offset = clamped((args.headdim - place.channel - channel) * size, 16), (place.channel + channel) * size
    old, new = args.stored.x.at(place.row, place.head, 0, 0) + offset, args.x.at(place.batch, 0, place.head, 0) + offset
    for slot in range(first, slots, apart):
        source = old + slot * narrow(args.stored.x.strides[2])
        source = source if slot < first_new else new + (slot - first_new) * args.x.strides[1]
        start_copy(
            shared.x + slot * kernel.x_pitch + channel * size, source, 0 if fill.old <= slot < first_new else whole
        )

    first, column, apart = _vector_of_thread(PASS_COLUMNS, kernel.C)
    for token in range(first, args.tokens, apart):
        source = args.C.at(place.batch, token, place.group, 0) + (place.column + column) * kernel.C.size
        whole = clamped((args.dstate - place.column - column) * kernel.C.size, 16)
        start_copy(shared.C + token * kernel.C_pitch + column * kernel.C.size, source, whole)


@device
def _append_B(kernel: BufferedStep, args: BufferedStepArguments, place: Place, fill: Fill) -> None:
    (first, column, apart), size = _vector_of_thread(PASS_COLUMNS, kernel.stored), kernel.stored.size
    source = _shared_of(kernel).B + (fill.first_row() + fill.kept) * kernel.B_pitch + column * size
    for token in range(first, args.tokens if place.column + column < args.dstate else 0, apart):
        target = args.stored.B.at(place.row, place.group, args.stored.in_ring(fill.ring_start + fill.old + token), 0)
        set_global_quad(target + (place.column + column) * size, shared_quad(source + token * kernel.B_pitch))


@device
def _stored_dt_at(args: BufferedStepArguments, place: Place) -> Pointer:
    """Lane s of a half warp has slot s."""
    return args.stored.dt.at(place.row, place.head, place.channel // TILE, 0) + 4 * (cuda.laneid & 15)


@device
def _weigh_tokens(kernel: BufferedStep, args: BufferedStepArguments, place: Place, fill: Fill) -> None:
    """Half a warp takes a token."""
    params, shared, token, slot = args.dt_params, _shared_of(kernel), cuda.threadIdx.x >> 4, cuda.laneid & 15
    old, is_new = global_float(_stored_dt_at(args, place)), fill.kept <= slot < fill.kept + args.tokens
    given = load_element(params.dt.at(place.batch, slot - fill.kept, place.head, 0), params.dt.dtype, is_new)
    A, bias = load_or_zero(params.A, place.head, 0, wanted=True), load_or_zero(params.bias, place.head, 0, wanted=True)
    weight, decay = _decayed(cuda.selp(is_new, activate_dt(params, given + bias), old), A, fill.kept + token + 1)
    set_shared_float(shared.weights + 4 * cuda.threadIdx.x, weight)
    if slot == 0:
        set_shared_float(shared.decays + 4 * token, decay)


@device
def _decayed(dt: float, A: float, count: int) -> FloatPair:
    """For lane s of a half warp: slot s's dt decayed to the end of `count` slots, and the decay from before that slot.

    Each sum starts at that end, since a difference of sums would lose float32's accuracy under strong decay.
    """
    slot = cuda.laneid & 15
    log = cuda.selp(slot < count, dt * A * LOG2E, 0.0)
    for bit in unrolled(4):
        log += cuda.selp(slot + (1 << bit) < CAPACITY, cuda.shfl_sync(ALL_LANES, log, cuda.laneid + (1 << bit)), 0.0)
    after = cuda.selp(slot + 1 < CAPACITY, cuda.shfl_sync(ALL_LANES, log, cuda.laneid + 1), 0.0)
    return cuda.selp(slot < count, dt * exp2(after), 0.0), exp2(log)


@device
def _write_outputs(kernel: BufferedStep, args: BufferedStepArguments, place: Place, fill: Fill, skip: float) -> None:
    """A thread takes one channel of every other token, and appends its x."""
    shared, ours, channel = _shared_of(kernel), cuda.threadIdx.x % TILE, place.channel + cuda.threadIdx.x % TILE
    first_x = shared.x + fill.first_row() * kernel.x_pitch + ours * kernel.stored.size
    for token in range(cuda.threadIdx.x // TILE, args.tokens if channel < args.headdim else 0, kernel.threads // TILE):
        y = shared_float(shared.from_state + token * SUMS_PITCH + 4 * ours) * shared_float(shared.decays + 4 * token)
        count, at = fill.kept + token + 1, 4 * token * CAPACITY
        for first in range(0, count, 4):
            weights, dots = (
                shared_float_quad(shared.weights + at + 4 * first),
                shared_float_quad(shared.dots + at + 4 * first),
            )
            for i in unrolled(4):
                x = shared_value(first_x + (first + i) * kernel.x_pitch, kernel.stored)
                y = cuda.selp(first + i < count, cuda.fma(weights[i] * dots[i], x, y), y)
        x = shared_value(first_x + (count - 1) * kernel.x_pitch, kernel.stored)
        y = cuda.fma(skip, x, y)
        if args.z.present():
            y *= silu(load_element(args.z.at(place.batch, token, place.head, channel), args.z.dtype, wanted=True))
        store_element(args.y.at(place.batch, token, place.head, channel), args.y.dtype, wanted=True, value=y)
        target = args.stored.x.at(place.row, place.head, count - 1, 0) + channel * kernel.stored.size
        store_element(target, kernel.stored.code, wanted=True, value=x)


@device
def _write_header(kernel: BufferedStep, args: BufferedStepArguments, place: Place, fill: Fill) -> None:
    """By one warp, once nobody will read the old one again. A token's own weight is its dt."""
    token = cuda.laneid - fill.kept
    if 0 <= token < args.tokens:
        set_global_float(
            _stored_dt_at(args, place), shared_float(_shared_of(kernel).weights + 4 * (token * CAPACITY + cuda.laneid))
        )
    if cuda.laneid == 0:
        ring_start = args.stored.in_ring(fill.ring_start + fill.old - fill.kept) if args.tokens else 0
        address = args.stored.header.at(place.row, place.head, place.channel // TILE, 0)
        set_global_quad(address, (fill.kept + args.tokens, args.drafts, ring_start, 0))
