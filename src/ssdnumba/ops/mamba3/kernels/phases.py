"""Fills in each chunk's record: the tokens' weights and decays, and the phases they add. A lane takes one angle."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import Count, Pointer, device, to_single, unrolled
from ssdnumba.dsl.ptx.arithmetic import at_least, float_from_bits
from ssdnumba.dsl.ptx.memory import (
    set_global_float,
    set_global_float_pair,
    set_global_float_pair_if,
    set_global_float_quad_if,
    set_shared_float,
    set_shared_float_if,
    set_shared_float_quad,
    shared_float,
    shared_float_pair,
    shared_float_quad,
    shared_memory,
)
from ssdnumba.dsl.ptx.registers import Floats, doubles, floats
from ssdnumba.dsl.ptx.threads import join_earlier_kernels
from ssdnumba.dsl.tiles.activations import LOG2E, LOG_DECAY_FLOOR
from ssdnumba.dsl.tiles.elements import load_at, load_element
from ssdnumba.dsl.tiles.phases import DT, LOG_DECAY, OWN_DT, RUN, TILE_ANGLES, added_offset, run_offset, starts_offset
from ssdnumba.dsl.tiles.quads import quad_of, set_quad
from ssdnumba.dsl.tiles.rotations import to_fixed_point, wrapped
from ssdnumba.dsl.tiles.sequences import Span, span_at
from ssdnumba.dsl.tiles.sizes import CHUNK, WARP, ceil_div
from ssdnumba.dsl.tiles.warp_sums import running_sums
from ssdnumba.ops.mamba3.kernels.config import AddPhases, AddPhasesArguments, Scan
from ssdnumba.ops.mamba3.kernels.terms import (
    RUN_PAIRS,
    phase_size,
    rate_of,
    record_of,
    weights_of,
)

BATCH, TWO = Count(16), Count(2)  # tokens whose angles a lane asks for at once, and those whose weights it makes
THREE_TOKENS = Count(9)  # dt, trap and log_decay of each
STEP, OWN, EARLIER, LOG = range(4)  # vectors in shared memory


def add_phases(kernel: AddPhases, args: AddPhasesArguments) -> None:
    """It leaves each chunk's total in place of its start."""
    join_earlier_kernels(kernel)
    scan, blocks = args.scan, ceil_div(args.scan.dims.nheads, kernel.heads)
    rest, first = cuda.blockIdx.x // blocks, cuda.blockIdx.x % blocks * kernel.heads
    span = span_at(scan.sequences, rest // scan.phases.tiles, CHUNK)
    tile = rest % scan.phases.tiles
    if span.live() == 0:
        return
    if kernel.shares_angles:
        _stage_rates(kernel, scan, span, tile)
    _stage_tokens(kernel, args, span, first)
    cuda.syncthreads()
    head = first + cuda.threadIdx.x // WARP
    if head < scan.dims.nheads:
        _add_up(kernel, scan, span, head, tile)
        if tile == 0:
            _store_vectors(kernel, args, span, head)


@device
def _staged_at(kernel: AddPhases, vector: int, head: int, token: int) -> int:
    return shared_memory() + (vector * kernel.heads + head) * kernel.pitch + 4 * token


@device
def _stage_tokens(kernel: AddPhases, args: AddPhasesArguments, span: Span, first_head: int) -> None:
    """Through shared memory, because in global memory the heads are neighbours. The chunk's last token looks ahead."""
    inputs, batch = args.scan.inputs, span.extent.batch
    ours = cuda.threadIdx.x % kernel.heads
    head = first_head + ours
    first = cuda.threadIdx.x // kernel.heads
    values = floats(THREE_TOKENS)
    tokens = min(CHUNK + 1, span.extent.stop - span.token) if head < args.scan.dims.nheads else 0
    for i in unrolled(3):
        token, wanted = span.token + first + i * WARP, first + i * WARP < tokens
        values[3 * i] = load_at(inputs.dt, batch, token, head, wanted)
        values[3 * i + 1] = load_at(inputs.trap, batch, token, head, wanted)
        values[3 * i + 2] = load_at(args.log_decay, batch, token, head, wanted & (i < 2))
    for i in unrolled(3):
        token = first + i * WARP
        (own, earlier) = weights_of(values[3 * i], values[3 * i + 1])
        set_shared_float_if(token <= CHUNK, _staged_at(kernel, EARLIER, ours, token), earlier)
        if i < 2:
            set_shared_float(_staged_at(kernel, STEP, ours, token), values[3 * i])
            set_shared_float(_staged_at(kernel, OWN, ours, token), own)
            set_shared_float(_staged_at(kernel, LOG, ours, token), at_least(values[3 * i + 2], LOG_DECAY_FLOOR) * LOG2E)


@device
def _store_vectors(kernel: AddPhases, args: AddPhasesArguments, span: Span, head: int) -> None:
    """A lane takes two tokens."""
    warp = cuda.threadIdx.x // WARP
    token = 2 * cuda.laneid
    logs = doubles(TWO)
    batch = span.extent.batch
    own = shared_float_pair(_staged_at(kernel, OWN, warp, token))
    earlier = _staged_at(kernel, EARLIER, warp, token)
    weights = own[0] + shared_float(earlier + 4), own[1] + shared_float(earlier + 8)
    logs[0], logs[1] = shared_float_pair(_staged_at(kernel, LOG, warp, token))
    running_sums(logs, 5)
    ours = record_of(args.scan, span, head) + 4 * token
    set_global_float_pair(ours + OWN_DT, own)
    set_global_float_pair(ours + DT, weights)
    set_global_float_pair(ours + LOG_DECAY, (to_single(logs[0]), to_single(logs[1])))
    for i in unrolled(2):
        if token + i < span.tokens:
            set_global_float(args.weights.at(batch, span.token + token + i, head, 0), weights[i])
            if args.own_dt.present():
                set_global_float(args.own_dt.at(batch, span.token + token + i, head, 0), own[i])


@device
def _load_rates(rates: Floats, kernel: AddPhases, scan: Scan, span: Span, head: int, tile: int, first: int) -> None:
    angles = scan.inputs.angles.typed(kernel.angles)
    angle = tile * TILE_ANGLES + cuda.laneid
    address = angles.at(span.extent.batch, span.token + first, head, angle)
    tokens = span.tokens - first if angle < scan.dims.nangles else 0
    for i in unrolled(len(rates)):
        rates[i] = load_element(address, angles.dtype, i < tokens)
        address += angles.strides[1]
    for i in unrolled(len(rates)):
        rates[i] = rate_of(rates[i])


@device
def _rates_at(kernel: AddPhases, token: int) -> int:
    return shared_memory() + kernel.rates_offset + run_offset(token, cuda.laneid, 4)


@device
def _stage_rates(kernel: AddPhases, scan: Scan, span: Span, tile: int) -> None:
    """Each warp makes those of two runs, for all."""
    rates, first = floats(RUN_PAIRS), cuda.threadIdx.x // WARP * 2 * RUN.count
    _load_rates(rates, kernel, scan, span, 0, tile, first)
    for run in unrolled(2):
        set_shared_float_quad(_rates_at(kernel, first + run * RUN.count), quad_of(rates, run))


@device
def _add_up(kernel: AddPhases, scan: Scan, span: Span, head: int, tile: int) -> None:
    rates = floats(BATCH)
    added = floats(RUN)
    size = phase_size(scan.phases)
    record = record_of(scan, span, head)
    phase = 0.0
    address = record + added_offset(tile, 0, cuda.laneid, size)
    for first in range(0, span.tokens, len(rates)):
        if not kernel.shares_angles:
            _load_rates(rates, kernel, scan, span, head, tile, first)
        for run in unrolled(len(rates) // RUN.count):
            if kernel.shares_angles:
                set_quad(rates, run, shared_float_quad(_rates_at(kernel, first + run * RUN.count)))
            dt = shared_float_quad(_staged_at(kernel, STEP, cuda.threadIdx.x // WARP, first + run * RUN.count))
            for i in unrolled(RUN.count):
                phase = added[i] = wrapped(cuda.fma(dt[i], rates[run * RUN.count + i], phase))
            _store_run(address, size, added)
            address += run_offset(RUN.count, 0, size)
    set_global_float(record + starts_offset(tile, size) + 4 * cuda.laneid, phase)


@device
def _store_run(address: Pointer, size: int, added: Floats) -> None:
    first, second = to_fixed_point(added[0], added[1]), to_fixed_point(added[2], added[3])
    set_global_float_quad_if(size == 4, address, quad_of(added, 0))
    set_global_float_pair_if(size == 2, address, (float_from_bits(first), float_from_bits(second)))
