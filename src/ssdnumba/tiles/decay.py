"""One head's step sizes and decays over a tile. Half a warp computes them, 4 tokens to a lane."""

from typing import NamedTuple

from ssdnumba.ptx.arithmetic import at_least, exp2, fma, nearest_integer
from ssdnumba.ptx.memory import global_half_if, global_word_if, set_shared_float_quad, shared_float
from ssdnumba.ptx.registers import Floats, Words, floats
from ssdnumba.ptx.threads import from_lane, lane_index
from ssdnumba.runtime.language import F32, Count, Real, device, to_single
from ssdnumba.tiles.activations import LOG2E, step_size
from ssdnumba.tiles.elements import decode, load_or_zero
from ssdnumba.tiles.quads import quad_of
from ssdnumba.tiles.scan import running_sums
from ssdnumba.tiles.sizes import TILE
from ssdnumba.tiles.tensor import Steps, Tensor

LANE_TOKENS = Count(4)
RAW_WORDS = Count(2 * LANE_TOKENS.count)  # dt, then the extra log decays
LOG_DECAY_FLOOR = -110.0  # exp of it is 0 in float32 already, and the floor keeps the sums small


class HeadSteps(NamedTuple):
    """One head of one batch row."""

    batch: int
    head: int
    A: float
    bias: float


class Decays(NamedTuple):
    """Vectors in shared memory, with a float32 for each token of a tile. In reverse the last two trade places."""

    log_decay: int  # s: the running sum of dt A, in base 2
    step: int  # dt
    into_state: int  # dt 2**(s_last - s): a token's weight in the state that leaves the tile
    out_of_state: int  # 2**s: the weight of the state that entered, at a token


@device
def decays_at(address: int) -> Decays:
    return Decays(address, address + 4 * TILE, address + 8 * TILE, address + 12 * TILE)


@device
def tile_decay_at(decays: Decays, reverse: bool) -> int:
    return (decays.into_state if reverse else decays.out_of_state) + 4 * (TILE - 1)


@device
def lane_token() -> int:
    return (lane_index() & 15) * LANE_TOKENS.count


@device
def head_steps(steps: Steps, batch: int, head: int) -> HeadSteps:
    A, bias = load_or_zero(steps.A, head, 0, True), load_or_zero(steps.bias, head, 0, True)
    return HeadSteps(batch, head, A, bias)


@device
def fetch_steps(raw: Words, steps: Steps, batch: int, head: int, token: int, count: int) -> None:
    """Start loading the `count` tokens from `token` on."""
    _fetch(raw, 0, steps.dt, batch, head, token, count)
    if steps.log_decay.present():
        _fetch(raw, LANE_TOKENS.count, steps.log_decay, batch, head, token, count)
    else:
        for i in range(LANE_TOKENS.count):
            raw[LANE_TOKENS.count + i] = 0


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
def decode_steps(dt: Floats, logs: Floats, raw: Words, steps: Steps, head: HeadSteps, count: int) -> None:
    """Fill in the step sizes and the log decays, in base 2. Tokens past `count` do nothing."""
    for i in range(LANE_TOKENS.count):
        real = lane_token() + i < count
        size = step_size(steps, decode(raw[i], steps.dt.dtype) + head.bias)
        log = fma(size, head.A, decode(raw[LANE_TOKENS.count + i], steps.log_decay.dtype))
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
    """The first token's log decay. In reverse it is a factor of every weight in the state, and of the tile's decay.

    It may be too small for float16, so those sweeps leave it out and apply `deferred_decay` to the result.
    """
    return from_lane(to_single(sums[0]), lane_index() & 16)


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
    store_vector(decays.step, dt)
    store_vector(decays.out_of_state if reverse else decays.into_state, into)
    store_vector(decays.into_state if reverse else decays.out_of_state, out)
