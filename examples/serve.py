"""Continuous batching for one SSD layer: ragged prompts are prefilled into a pool of states, and one
CUDA graph decodes while requests come and go. Without a GPU the same steps run eagerly.
"""

import random
import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import accumulate

import torch
from torch import Tensor

import ssdnumba

SLOTS, REQUESTS, HEADS, HEADDIM, DSTATE = 4, 10, 8, 64, 128
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHAPES = {"x": (HEADS, HEADDIM), "dt": (HEADS,), "B": (1, DSTATE), "C": (1, DSTATE)}


def random_tokens(count: int) -> dict[str, Tensor]:
    """Stands for what a model's projections and convolution would make."""
    return {name: torch.randn(count, *shape, device=DEVICE, dtype=torch.bfloat16) for name, shape in SHAPES.items()}


@dataclass
class Request:
    prompt_length: int
    tokens: dict[str, Tensor]  # the prompt, then those that are decoded
    outputs: list[Tensor] = field(default_factory=list)

    @property
    def position(self) -> int:
        return sum(map(len, self.outputs))


class Server:
    def __init__(self) -> None:
        self.layer = {
            "A": -torch.rand(HEADS, device=DEVICE),
            "dt_bias": torch.full((HEADS,), -3.0, device=DEVICE),
            "dt_softplus": True,
        }
        self.pool = torch.empty(SLOTS, HEADS, HEADDIM, DSTATE, device=DEVICE)
        self.running: dict[int, Request] = {}
        # The graph reads and writes these buffers. An index of -1 marks a place that nobody has.
        self.inputs, self.indices = random_tokens(SLOTS), torch.full((SLOTS,), -1, device=DEVICE)
        self.outputs = torch.empty_like(self.inputs["x"])
        self.replay = self._capture()

    def _capture(self) -> Callable[[], object]:
        def step() -> None:
            ssdnumba.ssd_step(self.pool, **self.inputs, **self.layer, state_indices=self.indices, out=self.outputs)

        if DEVICE == "cpu":
            return step
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        return graph.replay

    def prefill(self, requests: list[Request]) -> None:
        """One call for all the new prompts. Each starts from zero, whatever its slot held before."""
        slots = [slot for slot in range(SLOTS) if slot not in self.running][: len(requests)]
        lengths = [request.prompt_length for request in requests]
        packed = {name: torch.cat([r.tokens[name][: r.prompt_length] for r in requests])[None] for name in SHAPES}
        y, _ = ssdnumba.ssd(
            **packed, **self.layer, cu_seqlens=[0, *accumulate(lengths)], final_state=self.pool, state_indices=slots
        )
        for slot, request, outputs in zip(slots, requests, y[0].split(lengths), strict=True):
            request.outputs.append(outputs)
            self.running[slot] = request

    def decode(self) -> None:
        self.indices.copy_(torch.tensor([*self.running, *[-1] * (SLOTS - len(self.running))]))
        for place, request in enumerate(self.running.values()):
            for name, buffer in self.inputs.items():
                buffer[place] = request.tokens[name][request.position]
        self.replay()
        for place, (slot, request) in enumerate(list(self.running.items())):
            request.outputs.append(self.outputs[place : place + 1].clone())
            if request.position == len(request.tokens["x"]):
                del self.running[slot]


def main() -> int:
    random.seed(0)
    torch.manual_seed(0)
    lengths = [random.randint(1, 300) for _ in range(REQUESTS)]
    requests = [Request(length, random_tokens(length + random.randint(1, 20))) for length in lengths]
    server, waiting, steps = Server(), deque(requests), 0
    while waiting or server.running:
        if arrivals := [waiting.popleft() for _ in range(min(len(waiting), SLOTS - len(server.running)))]:
            server.prefill(arrivals)
        server.decode()
        steps += 1

    errors = []
    for request in requests:
        alone, _ = ssdnumba.reference.ssd(
            **{name: tensor[None] for name, tensor in request.tokens.items()}, **server.layer
        )
        expected = torch.from_numpy(alone[0])
        errors.append(float((torch.cat(request.outputs).cpu() - expected).norm() / expected.norm()))
    print(f"served {REQUESTS} requests in {steps} decode steps on {DEVICE}; largest error {max(errors):.1e}")
    return 0 if all(error <= 4e-3 for error in errors) else 1


if __name__ == "__main__":
    sys.exit(main())
