"""The gradients of B and C on any GPU. It follows the formulas of the Hopper kernel, with spans of one tile."""

from ssdnumba.kernels.arguments import B_SIDE, KeyWork
from ssdnumba.kernels.portable.buffers import decay_and_mask, fill_decays, precise_decays, tile_at, weigh_by_step
from ssdnumba.kernels.portable.config import PortableKeyGradients
from ssdnumba.kernels.sequences import strip_at, tokens_of
from ssdnumba.kernels.spans import (
    Span,
    gradient_of,
    leaving_unit,
    saved_state,
    sides_of,
    store_key_diagonal,
    store_state_dot,
    store_token_sums,
    task_of_block,
)
from ssdnumba.ptx.arithmetic import fma
from ssdnumba.ptx.memory import FloatPair, wait_for_copies
from ssdnumba.ptx.registers import Floats, floats, pin
from ssdnumba.ptx.threads import sync_block
from ssdnumba.runtime.language import device, unrolled
from ssdnumba.tiles.decay import head_steps
from ssdnumba.tiles.fragments import (
    at_rows,
    clear,
    clear_diagonal,
    dot_rows,
    own_diagonal,
    scale,
    store_matrix,
)
from ssdnumba.tiles.padded import PaddedTile, add_product, read_fragment, write_fragment
from ssdnumba.tiles.sizes import TILE, TILE_VALUES
from ssdnumba.tiles.tensor import Matrix, Tensor
from ssdnumba.tiles.transfers import start_load
from ssdnumba.tiles.units import inverse_of, unit_of

OWN, OTHER, STATE, OWN_KEYS, SPARE = range(5)  # tiles. The spare holds the other side's keys, or its state


def portable_key_gradients(kernel: PortableKeyGradients, work: KeyWork) -> None:
    task = task_of_block(work)
    span, heads, column, backwards = task.span, work.heads, task.part * TILE, task.side == B_SIDE
    if span.tokens == 0:
        return
    gradient, weights, G, products = floats(TILE_VALUES), floats(TILE_VALUES), floats(TILE_VALUES), floats(TILE_VALUES)
    own, other, state = tile_at(kernel, OWN), tile_at(kernel, OTHER), tile_at(kernel, STATE)
    keys, spare, decays = tile_at(kernel, OWN_KEYS), tile_at(kernel, SPARE), precise_decays(kernel)
    ours, theirs = sides_of(work, task)
    our_slot, their_slot = (span.slots[1], span.slots[0]) if backwards else span.slots
    their_keys = _window(theirs.keys, span, task.group, heads.dstate, column)

    start_load(keys, _window(ours.keys, span, task.group, heads.dstate, column))
    start_load(spare, their_keys)
    _wait_for_tiles()
    _multiply(G, keys, spare.transposed())
    store_key_diagonal(work, task, 0, own_diagonal(G))
    clear_diagonal(G)
    clear(gradient)
    clear(weights)

    for index in range(task.first_strip, task.first_strip + task.strips):
        strip = strip_at(heads, index)
        sync_block()  # everyone is done with the tiles
        start_load(own, _window(ours.values, span, strip.head, heads.headdim, strip.channel))
        start_load(other, _window(theirs.values, span, strip.head, heads.headdim, strip.channel))
        start_load(state, saved_state(ours.states, heads, our_slot, strip).from_column(column))
        start_load(spare, saved_state(theirs.states, heads, their_slot, strip).from_column(column))
        fill_decays(kernel, work.steps, head_steps(work.steps, span.batch, strip.head), span.token, span.live, False)
        _wait_for_tiles()

        read_fragment(products, state)
        shares = _dot_rows(products, spare)
        store_state_dot(work, task, index, 0.0 if backwards else shares[0] + shares[1])

        _multiply(products, own, state)
        if kernel.is_float16 and backwards:
            scale(products, leaving_unit(work.spans, span, index, task.part))
        decay = at_rows(decays.to_end if backwards else decays.vectors.out_of_state)
        weight = at_rows(decays.vectors.into_state) if backwards else decay
        shares = _dot_rows(products, keys)
        for i in unrolled(len(gradient)):
            gradient[i] = fma(products[i], weight[1] if i & 2 else weight[0], gradient[i])
        pin(gradient)

        _multiply(products, own, other.transposed())
        diagonal = own_diagonal(products)
        decay_and_mask(products, decays, backwards, True)
        if not backwards:
            weigh_by_step(products, decays, False)
        through_state = shares[0] * decay[0], shares[1] * decay[1]
        store_token_sums(work, task, index, 0, through_state, dot_rows(products, G), diagonal)
        if backwards:
            weigh_by_step(products, decays, True)
        for i in unrolled(len(weights)):
            weights[i] += products[i]

    sync_block()
    start_load(spare, their_keys)
    unit = 1.0
    if kernel.is_float16:
        unit = unit_of(weights, 1)
        scale(weights, inverse_of(unit))
        scale(gradient, inverse_of(unit))
    write_fragment(own, weights)
    _wait_for_tiles()
    add_product(gradient, own, spare, TILE)
    scale(gradient, unit)
    store_matrix(gradient_of(work, task, 0, TILE), gradient)


@device
def _window(tensor: Tensor, span: Span, head: int, width: int, column: int) -> Matrix:
    return tokens_of(tensor, span.batch, span.token, span.live, head, width).from_column(column)


@device
def _wait_for_tiles() -> None:
    wait_for_copies()
    sync_block()


@device
def _multiply(total: Floats, a: PaddedTile, b: PaddedTile) -> None:
    clear(total)
    add_product(total, a, b, TILE)


@device
def _dot_rows(values: Floats, tile: PaddedTile) -> FloatPair:
    others = floats(TILE_VALUES)
    read_fragment(others, tile)
    return dot_rows(values, others)
