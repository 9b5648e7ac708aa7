"""One head's step sizes and decays over a chunk. Half a warp computes them, 4 tokens to a lane."""

from typing import NamedTuple

from ssdnumba.dsl import cuda
from ssdnumba.dsl.cuda import ALL_LANES
from ssdnumba.dsl.language import F32, Count, Real, device, to_single
from ssdnumba.dsl.ptx.arithmetic import at_least, exp2, nearest_integer
from ssdnumba.dsl.ptx.memory import global_half_if, global_word_if, prefetch, set_shared_float_quad, shared_float
from ssdnumba.dsl.ptx.registers import Floats, Words, floats
from ssdnumba.dsl.tiles.activations import LOG2E, LOG_DECAY_FLOOR, activate_dt
from ssdnumba.dsl.tiles.elements import load_or_zero, to_float
from ssdnumba.dsl.tiles.quads import quad_of
from ssdnumba.dsl.tiles.sizes import CHUNK, WARP
from ssdnumba.dsl.tiles.tensor import DtParams, Tensor
from ssdnumba.dsl.tiles.warp_sums import running_sums

LANE_TOKENS = Count(4)
RAW_WORDS = Count(2 * LANE_TOKENS.count)  # dt, then the extra log decays


class HeadParams(NamedTuple):
    """One head of one batch row."""

    batch: int
    head: int
    A: float
    bias: float


class Decays(NamedTuple):
    """Vectors in shared memory, with a float32 for each token of a chunk. In reverse the last two trade places."""

    log_decay: int  # s: the running sum of dt A, in base 2
    dt: int
    into_state: int  # dt 2**(s_last - s): a token's weight in the state that leaves the chunk
    out_of_state: int  # 2**s: the weight of the state that entered, at a token


@device
def decays_at(address: int) -> Decays:
    return Decays(address, address + 4 * CHUNK, address + 8 * CHUNK, address + 12 * CHUNK)


@device
def chunk_decay_at(decays: Decays, reverse: bool) -> int:
    return (decays.into_state if reverse else decays.out_of_state) + 4 * (CHUNK - 1)


@device
def lane_token() -> int:
    return (cuda.laneid & 15) * LANE_TOKENS.count


@device
def head_params(dt_params: DtParams, batch: int, head: int) -> HeadParams:
    A, bias = load_or_zero(dt_params.A, head, 0, wanted=True), load_or_zero(dt_params.bias, head, 0, wanted=True)
    return HeadParams(batch, head, A, bias)


@device
def fetch_dt(raw: Words, dt_params: DtParams, batch: int, head: int, token: int, count: int) -> None:
    """Start loading the `count` tokens from `token` on."""
    _fetch(raw, 0, dt_params.dt, batch, head, token, count)
    if dt_params.log_decay.present():
        _fetch(raw, LANE_TOKENS.count, dt_params.log_decay, batch, head, token, count)
    else:
        for i in range(LANE_TOKENS.count):
            raw[LANE_TOKENS.count + i] = 0


@device
def prefetch_dt(dt_params: DtParams, batch: int, head: int, token: int, count: int) -> None:
    """Into L2, for a later `fetch_dt`. The whole warp takes one head."""
    for i in range(CHUNK // WARP):
        row = cuda.laneid + i * WARP
        if row < count:
            prefetch(dt_params.dt.at(batch, token + row, head, 0))


@device
def _fetch(raw: Words, first: int, tensor: Tensor, batch: int, head: int, token: int, count: int) -> None:
    """Nothing here touches a loaded value, so the warp does not wait for it."""
    address, stride, left = tensor.at(batch, token + lane_token(), head, 0), tensor.strides[1], count - lane_token()
    if tensor.dtype == F32.code:
        for i in range(LANE_TOKENS.count):
            raw[first + i] = global_word_if(i < left, address + i * stride)
    else:
        for i in range(LANE_TOKENS.count):
            raw[first + i] = global_half_if(i < left, address + i * stride)


@device
def fill_log_decays(dt: Floats, logs: Floats, raw: Words, dt_params: DtParams, head: HeadParams, count: int) -> None:
    """Fill in the step sizes and the log decays, in base 2. Tokens past `count` do nothing."""
    for i in range(LANE_TOKENS.count):
        real = lane_token() + i < count
        size = activate_dt(dt_params, to_float(raw[i], dt_params.dt.dtype) + head.bias)
        log = cuda.fma(size, head.A, to_float(raw[LANE_TOKENS.count + i], dt_params.log_decay.dtype))
        dt[i] = size if real else 0.0
        logs[i] = at_least(log if real else 0.0, LOG_DECAY_FLOOR) * LOG2E


@device
def sum_logs(sums: Floats, to_end: Floats, in_two_parts: bool) -> Real:
    """Turn the log decays into their running sums s, and fill in s_last - s. Returns s_last.

    Under strong decay the sums reach 10,000, where each float32 addition is off by up to 5e-4. bfloat16
    can afford that. float16 needs the whole parts summed apart, which is exact, and float32 needs float64.
    """
    fractions = floats(LANE_TOKENS)
    if in_two_parts:
        for i in range(LANE_TOKENS.count):
            whole = nearest_integer(to_single(sums[i]))
            sums[i], fractions[i] = whole, sums[i] - whole
    total = running_sums(sums, 4)
    for i in range(LANE_TOKENS.count):
        to_end[i] = total - sums[i]
    if in_two_parts:
        fraction = running_sums(fractions, 4)
        for i in range(LANE_TOKENS.count):
            sums[i], to_end[i] = sums[i] + fractions[i], to_end[i] + (fraction - fractions[i])
        total += fraction
    return total


@device
def store_vector(vector: int, values: Floats) -> None:
    set_shared_float_quad(vector + 4 * lane_token(), quad_of(values, 0))


@device
def deferred_log(sums: Floats) -> float:
    """The first token's log decay. In reverse it is a factor of every weight in the state, and of the chunk's decay.

    It may be too small for float16, so those chunk scans leave it out and apply `deferred_decay` to the result.
    """
    return cuda.shfl_sync(ALL_LANES, to_single(sums[0]), cuda.laneid & 16)


@device
def deferred_decay(decays: Decays) -> float:
    return exp2(shared_float(decays.log_decay))


@device
def store_decays(decays: Decays, dt: Floats, sums: Floats, to_end: Floats, deferred: float, reverse: bool) -> None:
    log, into, out = floats(LANE_TOKENS), floats(LANE_TOKENS), floats(LANE_TOKENS)
    for i in range(LANE_TOKENS.count):
        log[i] = to_single(sums[i])
        into[i] = dt[i] * exp2(to_end[i])
        out[i] = exp2(log[i] - deferred)
    store_vector(decays.log_decay, log)
    store_vector(decays.dt, dt)
    store_vector(decays.out_of_state if reverse else decays.into_state, into)
    store_vector(decays.into_state if reverse else decays.out_of_state, out)
