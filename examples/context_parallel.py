"""One sequence across several processes:

torchrun --standalone --nproc-per-node=2 examples/context_parallel.py

Each takes a GPU and NCCL if there are enough GPUs, and else the CPU and gloo.
"""

import os
import sys

import torch
import torch.distributed as dist

from ssdnumba_adapters import distributed
from ssdnumba_adapters.torch import ssd

TOKENS, HEADS, HEADDIM, DSTATE = 4096, 8, 64, 128


def main() -> int:
    on_gpus = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if on_gpus else torch.device("cpu")
    dist.init_process_group("nccl" if on_gpus else "gloo", device_id=device if on_gpus else None)
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)  # every rank makes the whole sequence, so that it can check its part
    shapes = (HEADS, HEADDIM), (HEADS,), (1, DSTATE), (1, DSTATE)
    x, dt, B, C = (torch.randn(1, TOKENS, *shape).to(device, torch.bfloat16) for shape in shapes)
    A = (-torch.rand(HEADS) / 100).to(device).requires_grad_()

    def mine(tensor: torch.Tensor) -> torch.Tensor:
        return tensor.tensor_split(ranks, 1)[rank]

    y, _ = distributed.ssd(mine(x), mine(dt), A, mine(B), mine(C), dt_softplus=True)
    (dA,) = torch.autograd.grad(y.float().square().sum(), A)
    dist.all_reduce(dA)  # each rank has its share, as in data parallelism

    whole, _ = ssd(x, dt, A, B, C, dt_softplus=True)
    (whole_dA,) = torch.autograd.grad(whole.float().square().sum(), A)
    y_error, dA_error = (((a - b).norm() / b.norm()).item() for a, b in ((y.float(), mine(whole)), (dA, whole_dA)))
    print(f"rank {rank} of {ranks} on {device}: y differs from one process's by {y_error:.1e}, dA by {dA_error:.1e}")
    dist.destroy_process_group()
    return 0 if y_error <= 8e-3 and dA_error <= 2e-2 else 1


if __name__ == "__main__":
    sys.exit(main())
