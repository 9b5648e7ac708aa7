"""The Hopper chunk scan: gives each warp its role."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.ptx.barriers import fence_for_async_readers
from ssdnumba.dsl.ptx.memory import set_shared_word, shared_word
from ssdnumba.dsl.ptx.threads import claim_registers, elected, let_next_kernel_start, release_registers, uniform
from ssdnumba.dsl.ptx.tma import declare_tensor_maps, prefetch_tensor_map
from ssdnumba.dsl.tiles.sizes import WARP
from ssdnumba.ops.scan.kernels.hopper.buffers import set_up_pipelines, work_tile_count_at
from ssdnumba.ops.scan.kernels.hopper.config import ChunkScan, ChunkScanArguments
from ssdnumba.ops.scan.kernels.hopper.consumers import scan_head_tile
from ssdnumba.ops.scan.kernels.hopper.producers import (
    claim_work_range,
    load_gates,
    load_inputs,
    store_outputs,
    sum_decays,
)
from ssdnumba.ops.scan.kernels.hopper.scores import make_scores
from ssdnumba.ops.scan.kernels.schedule import Cut, WorkRange, work_tile_count


def chunk_scan(kernel: ChunkScan, args: ChunkScanArguments) -> None:
    declare_tensor_maps()
    let_next_kernel_start()
    warp = uniform(cuda.threadIdx.x // WARP)
    work_range = WorkRange(0, Cut(0, 0), Cut(0, 0))
    if warp == 0:
        work_range = claim_work_range(args)
        if elected():
            set_shared_word(work_tile_count_at(kernel), work_tile_count(args.schedule, args.sequences, work_range))
    elif cuda.threadIdx.x == WARP:
        set_up_pipelines(kernel)
        fence_for_async_readers()
    elif cuda.threadIdx.x == 2 * WARP:
        for tensor_map in (args.maps.x, args.maps.B, args.maps.C):
            prefetch_tensor_map(tensor_map)
        if kernel.makes_output:
            prefetch_tensor_map(args.maps.y)
    cuda.syncthreads()
    work_tiles = uniform(shared_word(work_tile_count_at(kernel)))

    if warp < 4:
        release_registers(kernel.producer_registers)
        if warp == 0:
            load_inputs(kernel, args, work_range, work_tiles)
        elif warp == 1:
            store_outputs(kernel, args, work_tiles)
        elif warp - 2 < kernel.decay_warps:
            sum_decays(kernel, args, work_tiles, warp - 2)
        elif kernel.gated:
            load_gates(kernel, args, work_tiles)
    elif warp < 8:
        release_registers(kernel.score_registers)
        make_scores(kernel, args, warp - 4, work_tiles)
    else:
        claim_registers(kernel.consumer_registers)
        scan_head_tile(kernel, args, warp // 4 - 2, work_tiles)
