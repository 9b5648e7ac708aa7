"""The Hopper chunk scan: gives each warp its role.

A prologue is one more warpgroup. It changes each stage in place, between the `loads` and the `inputs`, and the
consumers know nothing of it. The loader may bring it a record with each chunk, from a tensor of (batch, head, chunk).
Each prologue has its own kernel here, so the plain scan neither compiles its code nor takes its tensors.
"""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.language import device
from ssdnumba.dsl.ptx.barriers import fence_for_async_readers
from ssdnumba.dsl.ptx.memory import set_shared_word, shared_word
from ssdnumba.dsl.ptx.threads import (
    claim_registers,
    elected,
    let_next_kernel_start,
    release_registers,
    uniform,
    wait_for_earlier_kernels,
)
from ssdnumba.dsl.ptx.tma import declare_tensor_maps, prefetch_tensor_map
from ssdnumba.dsl.tiles.sizes import WARP
from ssdnumba.dsl.tiles.tensor import ABSENT, Tensor
from ssdnumba.ops.scan.kernels.handover import claim_work_range
from ssdnumba.ops.scan.kernels.hopper.buffers import handover_at, set_up_pipelines, work_tile_count_at
from ssdnumba.ops.scan.kernels.hopper.config import (
    ChunkScan,
    ChunkScanArguments,
    ConvolvingChunkScan,
    ConvolvingChunkScanArguments,
    RotatingChunkScan,
    RotatingChunkScanArguments,
)
from ssdnumba.ops.scan.kernels.hopper.consumers import scan_head_tile
from ssdnumba.ops.scan.kernels.hopper.convolution import convolve_stages
from ssdnumba.ops.scan.kernels.hopper.producers import (
    load_inputs,
    store_outputs,
    sum_decays,
)
from ssdnumba.ops.scan.kernels.hopper.rotation import rotate_stages
from ssdnumba.ops.scan.kernels.hopper.scores import make_scores
from ssdnumba.ops.scan.kernels.schedule import Cut, WorkRange, settled, work_tile_count


def chunk_scan(kernel: ChunkScan, args: ChunkScanArguments) -> None:
    declare_tensor_maps()
    _scan(kernel, args, records=ABSENT)


def rotating_chunk_scan(kernel: RotatingChunkScan, args: RotatingChunkScanArguments) -> None:
    declare_tensor_maps()
    if _scan(kernel, args.scan, args.rotation.phases.records):
        release_registers(kernel.prologue_registers)
        rotate_stages(kernel, args, uniform(shared_word(work_tile_count_at(kernel))))


def convolving_chunk_scan(kernel: ConvolvingChunkScan, args: ConvolvingChunkScanArguments) -> None:
    declare_tensor_maps()
    if _scan(kernel, args.scan, records=ABSENT):
        release_registers(kernel.prologue_registers)
        convolve_stages(kernel, args, uniform(shared_word(work_tile_count_at(kernel))))


@device
def _scan(kernel: ChunkScan, args: ChunkScanArguments, records: Tensor) -> bool:
    """Every role but the prologue. Returns whether this warp is one of the prologue's."""
    let_next_kernel_start()
    warp = uniform(cuda.threadIdx.x // WARP)
    schedule, work_range = args.schedule, WorkRange(0, Cut(0, 0), Cut(0, 0))
    if warp == 0:
        sequences = args.sequences
        has_indices = sequences.packed() or sequences.initial_rows.present() or sequences.final_rows.present()
        if has_indices or args.states.carry.flags != 0:
            wait_for_earlier_kernels()
        schedule = settled(schedule)
        work_range = claim_work_range(schedule, sequences, args.states.carry)
        if elected():
            set_shared_word(work_tile_count_at(kernel), work_tile_count(schedule, sequences, work_range))
            set_shared_word(handover_at(kernel), schedule.handover)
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

    if kernel.has_prologue and warp >= kernel.threads // WARP - 4:
        return True
    if warp < 4:
        release_registers(kernel.producer_registers)
        if warp == 0:
            load_inputs(kernel, args, records, schedule, work_range, work_tiles)
        elif warp == 1:
            store_outputs(kernel, args, work_tiles)
        else:
            sum_decays(kernel, args, work_tiles, warp - 2)
    elif warp < 8:
        release_registers(kernel.score_registers)
        make_scores(kernel, args, warp - 4, work_tiles)
    else:
        claim_registers(kernel.consumer_registers)
        scan_head_tile(kernel, args, warp // 4 - 2, work_tiles)
    return False
