"""The Hopper sweep: gives each warp its role."""

from ssdnumba.kernels.hopper.buffers import piece_count_at, set_up_rings
from ssdnumba.kernels.hopper.config import Sweep, SweepArguments
from ssdnumba.kernels.hopper.movers import claim_share, load_gates, load_inputs, store_outputs, sum_decays
from ssdnumba.kernels.hopper.scores import make_scores
from ssdnumba.kernels.hopper.strips import scan_strip
from ssdnumba.kernels.schedule import Cut, Share, piece_count
from ssdnumba.ptx.barriers import fence_for_async_readers
from ssdnumba.ptx.memory import set_shared_word, shared_word
from ssdnumba.ptx.threads import (
    claim_registers,
    elected,
    let_next_kernel_start,
    release_registers,
    sync_block,
    thread_index,
    uniform,
)
from ssdnumba.ptx.tma import declare_tensor_maps, prefetch_tensor_map
from ssdnumba.tiles.sizes import WARP


def sweep(kernel: Sweep, args: SweepArguments) -> None:
    declare_tensor_maps()
    let_next_kernel_start()
    warp = uniform(thread_index() // WARP)
    share = Share(0, Cut(0, 0), Cut(0, 0))
    if warp == 0:
        share = claim_share(args)
        if elected():
            set_shared_word(piece_count_at(kernel), piece_count(args.schedule, args.sequences, share))
    elif thread_index() == WARP:
        set_up_rings(kernel)
        fence_for_async_readers()
    elif thread_index() == 2 * WARP:
        for tensor_map in (args.maps.x, args.maps.B, args.maps.C):
            prefetch_tensor_map(tensor_map)
        if kernel.makes_output:
            prefetch_tensor_map(args.maps.y)
    sync_block()
    pieces = uniform(shared_word(piece_count_at(kernel)))

    if warp < 4:
        release_registers(kernel.mover_registers)
        if warp == 0:
            load_inputs(kernel, args, share, pieces)
        elif warp == 1:
            store_outputs(kernel, args, pieces)
        elif warp - 2 < kernel.decay_warps:
            sum_decays(kernel, args, pieces, warp - 2)
        elif kernel.gated:
            load_gates(kernel, args, pieces)
    elif warp < 8:
        release_registers(kernel.score_registers)
        make_scores(kernel, args, warp - 4, pieces)
    else:
        claim_registers(kernel.strip_registers)
        scan_strip(kernel, args, warp // 4 - 2, pieces)
