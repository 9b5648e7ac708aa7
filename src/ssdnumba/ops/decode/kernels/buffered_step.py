"""Some tokens' outputs from one read of the state. The tokens wait in a buffer until it is full.

With s the running sum of dt A over the buffer's tokens and the new ones:

    y_t = exp(s_t) S C_t + sum over j <= t of exp(s_t - s_j) dt_j (B_j . C_t) x_j + D x_t

If the new tokens do not fit, the old ones are first folded into S. Nothing that is computed for a token reads
a later one, and a rejected token is never loaded, so not even a NaN of theirs gets anywhere.
"""

from typing import NamedTuple

from ssdnumba.dsl import cuda
from ssdnumba.dsl.cuda import ALL_LANES
from ssdnumba.dsl.language import F32, Count, Pointer, device, unrolled
from ssdnumba.dsl.ptx.arithmetic import exp2, opaque
from ssdnumba.dsl.ptx.memory import (
    FloatPair,
    FloatQuad,
    Quad,
    global_float,
    global_quad,
    global_word,
    prefetch,
    set_global_float,
    set_global_quad,
    set_shared_float,
    set_shared_float_quad,
    shared_float,
    shared_float_quad,
    shared_memory,
)
from ssdnumba.dsl.ptx.registers import Floats, floats
from ssdnumba.dsl.ptx.threads import join_earlier_kernels
from ssdnumba.dsl.tiles.activations import LOG2E, activate_dt, silu
from ssdnumba.dsl.tiles.elements import load_element, load_or_zero, store_element
from ssdnumba.dsl.tiles.fragments import fragment_column, fragment_row
from ssdnumba.dsl.tiles.quads import set_quad
from ssdnumba.dsl.tiles.sequences import NO_ROW, clamped, count_or_all, pool_row
from ssdnumba.dsl.tiles.sizes import TILE, WARP, ceil_div
from ssdnumba.dsl.tiles.tensor import Matrix, Tensor
from ssdnumba.dsl.tiles.vectors import fetch_vector, value_of
from ssdnumba.dsl.tiles.warp_sums import sum_lanes
from ssdnumba.ops.decode.kernels.config import CHANNELS_PITCH, PASS_COLUMNS, BufferedStep, BufferedStepArguments
from ssdnumba.ops.decode.kernels.held_state import add_state_times_C, fetch_state, fold, store_state
from ssdnumba.ops.decode.spec import CAPACITY, MAX_TOKENS

NEW_VALUES = Count(PASS_COLUMNS // WARP)
SLOT_VALUES = Count(16)  # of B, in each of the 8 threads that share a slot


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


class Shared(NamedTuple):
    """All in float32. x and B have the buffer's slots, and then the new tokens."""

    B: int
    C: int
    x: int
    from_state: int  # (token, channel): S C
    dots: int  # (token, slot): B . C
    weights: int  # (token, slot): dt, decayed
    decays: int  # (token,): of the state


def buffered_step(kernel: BufferedStep, args: BufferedStepArguments) -> None:
    join_earlier_kernels(kernel)
    place, later = (
        _place_of(args, cuda.blockIdx.x),
        _place_of(args, min(cuda.blockIdx.x + args.ahead, cuda.gridDim.x - 1)),
    )
    batch, row, head, _, channel, _ = place
    if row != NO_ROW:
        count, later_x = (
            _prefetch_state(kernel, args, later),
            args.stored.x.at(later.row, later.head, cuda.threadIdx.x, later.channel),
        )
        _take_head_tile(kernel, args, place)
        if cuda.threadIdx.x < min(count, CAPACITY):
            prefetch(later_x)
        return
    channel += cuda.threadIdx.x % TILE
    for token in range(cuda.threadIdx.x // TILE, args.tokens, kernel.threads // TILE):
        store_element(args.y.at(batch, token, head, channel), args.y.dtype, channel < args.headdim, 0.0)


@device
def _place_of(args: BufferedStepArguments, block: int) -> Place:
    head_tiles = ceil_div(args.headdim, TILE)
    rest, channel = block // head_tiles, block % head_tiles * TILE
    batch, head = rest // args.nheads, rest % args.nheads
    return Place(batch, pool_row(args.indices, batch, args.pool), head, head // args.heads_per_group, channel, 0)


@device
def _prefetch_state(kernel: BufferedStep, args: BufferedStepArguments, later: Place) -> int:
    """Returns the number of tokens in that block's buffer."""
    channel = later.channel + (cuda.threadIdx.x >> 1)
    if later.row == NO_ROW or args.ahead == 0:
        return 0
    if channel < args.headdim:
        for column in range((cuda.threadIdx.x & 1) * 128 // kernel.state.size, args.dstate, 256 // kernel.state.size):
            prefetch(args.state.at(later.row, later.head, channel, column))
    prefetch(args.stored.dt.at(later.row, later.head, later.channel // TILE, 0))
    return global_word(args.stored.header.at(later.row, later.head, later.channel // TILE, 0))


@device
def _take_head_tile(kernel: BufferedStep, args: BufferedStepArguments, place: Place) -> None:
    raw, stored, shared = floats(kernel.state_words), floats(kernel.stored_words), _shared_of(kernel)
    batch, row, head, group, channel, _ = place
    from_state, fill, dt, skip, slot = (0.0, 0.0, 0.0, 0.0), Fill(0, 0, 0), 0.0, 0.0, cuda.laneid & 15
    for column in range(0, args.dstate if kernel.wide else 1, PASS_COLUMNS):
        if kernel.wide:  # or every address would be computed ahead, and not fit in the registers
            batch, row = opaque(batch), opaque(row)
        place, strides, params = Place(batch, row, head, group, channel, column), args.state.strides, args.dt_params
        address, rows, columns = args.state.at(row, head, channel, column), args.headdim - channel, args.dstate - column
        state = Matrix(address, kernel.state.code, strides[2], strides[3], rows, columns)
        fetch_state(raw, kernel, state)  # first, since all else can wait for it
        header = global_quad(args.stored.header.at(row, head, channel // TILE, 0))
        old_dt = global_float(args.stored.dt.at(row, head, channel // TILE, 0) + 4 * slot)
        raw_dt = load_element(params.dt.at(batch, slot, head, 0), params.dt.dtype, slot < args.tokens)
        A, bias = load_or_zero(params.A, head, 0, wanted=True), load_or_zero(params.bias, head, 0, wanted=True)
        skip = load_or_zero(args.D, head, channel + cuda.threadIdx.x % TILE, cuda.threadIdx.x % TILE < rows)
        if column > 0:
            cuda.syncthreads()  # everyone is done with the pass before
        _stage_new_tokens(kernel, args, place)
        fill = _fill_of(args, batch, header)
        _fetch_stored(stored, kernel, args, place, fill)
        new_dt = cuda.shfl_sync(ALL_LANES, activate_dt(params, raw_dt + bias), slot - fill.kept & 15)
        dt, token = old_dt if slot < fill.kept else new_dt, cuda.threadIdx.x >> 4
        weight, decay = _decayed(dt, A, fill.kept + token + 1)
        set_shared_float(shared.weights + 4 * cuda.threadIdx.x, weight)
        if slot == 0:
            set_shared_float(shared.decays + 4 * token, decay)
        _stage_stored(stored, kernel)
        cuda.syncthreads()
        if head == group * args.heads_per_group and channel == 0:
            _append_B(kernel, args, place, fill)
        if fill.kept < fill.old:
            weight, decay = _decayed(old_dt, A, fill.old)
            fold(raw, kernel, cuda.shfl_sync(ALL_LANES, decay, 0), weight, shared.x, shared.B)
            store_state(state, kernel, raw)
        if args.tokens:
            from_state = add_state_times_C(from_state, kernel, raw, shared.C, args.tokens, args.C.dtype == F32.code)
            _add_dots(kernel, args, fill, is_first=column == 0)
    for e in range(2):
        address = shared.from_state + (fragment_column() + e) * CHANNELS_PITCH + 4 * fragment_row()
        set_shared_float(address, from_state[1] if e else from_state[0])
        set_shared_float(address + 32, from_state[3] if e else from_state[2])
    cuda.syncthreads()
    _write_outputs(kernel, args, place, fill, skip)
    if cuda.threadIdx.x < CAPACITY:
        _write_header(args, place, fill, dt)


@device
def _shared_of(kernel: BufferedStep) -> Shared:
    C = shared_memory() + (CAPACITY + MAX_TOKENS) * kernel.pitch
    x = C + MAX_TOKENS * kernel.pitch
    from_state = x + (CAPACITY + MAX_TOKENS) * CHANNELS_PITCH
    dots, size = from_state + MAX_TOKENS * CHANNELS_PITCH, 4 * MAX_TOKENS * CAPACITY
    return Shared(shared_memory(), C, x, from_state, dots, dots + size, dots + 2 * size)


@device
def _fill_of(args: BufferedStepArguments, batch: int, header: Quad) -> Fill:
    """The header is forced into range, as offsets and indices are."""
    count = clamped(header[0], CAPACITY)
    pending = clamped(header[1], min(count, args.stored.max_tokens))
    old = count - pending + count_or_all(args.accepted, batch, pending)
    fits = args.tokens > 0 and old + args.tokens <= CAPACITY
    return Fill(old, old if fits else 0, clamped(header[2], CAPACITY + args.stored.max_tokens - 1))


@device
def _in_ring(args: BufferedStepArguments, fill: Fill, slot: int) -> int:
    place, size = fill.ring_start + slot, CAPACITY + args.stored.max_tokens
    return place - size if place >= size else place


@device
def _fetch_stored(bits: Floats, kernel: BufferedStep, args: BufferedStepArguments, place: Place, fill: Fill) -> None:
    """Eight threads share a slot, and take four neighbours of each 32."""
    slot, first, vector = cuda.threadIdx.x >> 3, 4 * (cuda.threadIdx.x & 7), kernel.stored_vector
    B = (
        args.stored.B.at(place.row, place.group, _in_ring(args, fill, slot), 0)
        + (place.column + first) * kernel.stored.size
    )
    x = args.stored.x.at(place.row, place.head, slot, 0) + (place.channel + first) * kernel.stored.size
    columns, channels = (args.dstate - place.column, args.headdim - place.channel) if slot < fill.old else (0, 0)
    for i in unrolled(4):
        fetch_vector(bits, i, vector, B + 32 * i * kernel.stored.size, kernel.stored.code, first + 32 * i < columns)
    for i in unrolled(2):
        fetch_vector(
            bits, 4 + i, vector, x + 32 * i * kernel.stored.size, kernel.stored.code, first + 32 * i < channels
        )


@device
def _stored_quad(bits: Floats, kernel: BufferedStep, index: int) -> FloatQuad:
    vector, code = kernel.stored_vector, kernel.stored.code
    first, second = value_of(bits, index, 0, vector, code), value_of(bits, index, 1, vector, code)
    return first, second, value_of(bits, index, 2, vector, code), value_of(bits, index, 3, vector, code)


@device
def _stage_stored(bits: Floats, kernel: BufferedStep) -> None:
    shared, slot, offset = _shared_of(kernel), cuda.threadIdx.x >> 3, 16 * (cuda.threadIdx.x & 7)
    for i in unrolled(2):
        set_shared_float_quad(shared.x + slot * CHANNELS_PITCH + offset + 128 * i, _stored_quad(bits, kernel, 4 + i))
    for i in unrolled(4):
        set_shared_float_quad(shared.B + slot * kernel.pitch + offset + 128 * i, _stored_quad(bits, kernel, i))


@device
def _fetch_row(values: Floats, count: int, address: Pointer, tensor: Tensor, left: int) -> None:
    """Every 32nd of the `left` values, for this lane."""
    for i in unrolled(count):
        values[i] = load_element(address + WARP * i * tensor.strides[3], tensor.dtype, WARP * i < left)


@device
def _stage_new_tokens(kernel: BufferedStep, args: BufferedStepArguments, place: Place) -> None:
    """A warp takes a token."""
    B, C, x, shared = floats(NEW_VALUES), floats(NEW_VALUES), floats(NEW_VALUES), _shared_of(kernel)
    column, channel = place.column + cuda.laneid, place.channel + cuda.laneid
    for token in range(cuda.threadIdx.x // WARP, args.tokens, kernel.threads // WARP):
        _fetch_row(B, len(B), args.B.at(place.batch, token, place.group, column), args.B, args.dstate - column)
        _fetch_row(C, len(C), args.C.at(place.batch, token, place.group, column), args.C, args.dstate - column)
        _fetch_row(x, TILE // WARP, args.x.at(place.batch, token, place.head, channel), args.x, args.headdim - channel)
        for i in unrolled(len(B)):
            offset = 4 * (cuda.laneid + WARP * i)
            set_shared_float(shared.B + (CAPACITY + token) * kernel.pitch + offset, B[i])
            set_shared_float(shared.C + token * kernel.pitch + offset, C[i])
            if i < TILE // WARP:
                set_shared_float(shared.x + (CAPACITY + token) * CHANNELS_PITCH + offset, x[i])


@device
def _append_B(kernel: BufferedStep, args: BufferedStepArguments, place: Place, fill: Fill) -> None:
    column = place.column + cuda.threadIdx.x
    for token in range(args.tokens):
        value = shared_float(_shared_of(kernel).B + (CAPACITY + token) * kernel.pitch + 4 * cuda.threadIdx.x)
        target = args.stored.B.at(place.row, place.group, _in_ring(args, fill, fill.old + token), column)
        store_element(target, kernel.stored.code, column < args.dstate, value)


@device
def _shared_row(fill: Fill, slot: int) -> int:
    return slot if slot < fill.kept else CAPACITY + slot - fill.kept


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
def _add_dots(kernel: BufferedStep, args: BufferedStepArguments, fill: Fill, is_first: bool) -> None:
    B, shared, slot, offset = (
        floats(SLOT_VALUES),
        _shared_of(kernel),
        cuda.threadIdx.x >> 3,
        16 * (cuda.threadIdx.x & 7),
    )
    if slot & -4 >= fill.kept + args.tokens:  # the whole warp
        return
    row = shared.B + _shared_row(fill, min(slot, fill.kept + args.tokens - 1)) * kernel.pitch
    for i in unrolled(4):
        set_quad(B, i, shared_float_quad(row + offset + 128 * i))
    for token in range(args.tokens):
        even, odd, target = 0.0, 0.0, shared.dots + 4 * (token * CAPACITY + slot)
        for i in unrolled(4):
            C = shared_float_quad(shared.C + token * kernel.pitch + offset + 128 * i)
            even = cuda.fma(B[4 * i], C[0], cuda.fma(B[4 * i + 2], C[2], even))
            odd = cuda.fma(B[4 * i + 1], C[1], cuda.fma(B[4 * i + 3], C[3], odd))
        dot = sum_lanes(even + odd, 0, 2)
        if offset == 0:
            set_shared_float(target, dot if is_first else dot + shared_float(target))


@device
def _write_outputs(kernel: BufferedStep, args: BufferedStepArguments, place: Place, fill: Fill, skip: float) -> None:
    """A thread takes one channel of every other token, and appends its x."""
    shared, offset, channel = _shared_of(kernel), 4 * (cuda.threadIdx.x % TILE), place.channel + cuda.threadIdx.x % TILE
    for token in range(cuda.threadIdx.x // TILE, args.tokens if channel < args.headdim else 0, kernel.threads // TILE):
        z = load_element(args.z.at(place.batch, token, place.head, channel), args.z.dtype, args.z.present())
        y = shared_float(shared.from_state + token * CHANNELS_PITCH + offset) * shared_float(shared.decays + 4 * token)
        x = 0.0
        for slot in range(fill.kept + token + 1):
            x = shared_float(shared.x + _shared_row(fill, slot) * CHANNELS_PITCH + offset)
            at = 4 * (token * CAPACITY + slot)
            y = cuda.fma(shared_float(shared.weights + at) * shared_float(shared.dots + at), x, y)
        y = cuda.fma(skip, x, y) * (silu(z) if args.z.present() else 1.0)
        store_element(args.y.at(place.batch, token, place.head, channel), args.y.dtype, wanted=True, value=y)
        target = args.stored.x.at(place.row, place.head, fill.kept + token, channel)
        store_element(target, kernel.stored.code, wanted=True, value=x)


@device
def _write_header(args: BufferedStepArguments, place: Place, fill: Fill, dt: float) -> None:
    """From a thread for each slot, once nobody will read the old one again."""
    slot, count = cuda.threadIdx.x, fill.kept + args.tokens
    if fill.kept <= slot < count:
        set_global_float(args.stored.dt.at(place.row, place.head, place.channel // TILE, slot), dt)
    if slot == 0:
        ring_start = _in_ring(args, fill, fill.old - fill.kept) if args.tokens else 0
        set_global_quad(
            args.stored.header.at(place.row, place.head, place.channel // TILE, 0), (count, args.tokens, ring_start, 0)
        )
