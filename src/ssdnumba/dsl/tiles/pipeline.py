"""A pipeline of buffers between producers and consumers.

Both sides count their positions from 0, and position p uses stage p mod `stages`. A stage has two
barriers: `full`, at which its producers arrive, and `empty`, at which its consumers do. Every lane
arrives for itself, which lets racecheck follow the order.
"""

from typing import NamedTuple

from ssdnumba.dsl.language import device
from ssdnumba.dsl.ptx.barriers import arrive, init_barrier, wait_for_phase
from ssdnumba.dsl.ptx.registers import Words
from ssdnumba.dsl.tiles.sizes import WARP


class Pipeline(NamedTuple):
    barriers: int  # 16 bytes for each stage
    stages: int

    @device
    def stage(self, position: int) -> int:
        return position % self.stages

    @device
    def full_barrier(self, position: int) -> int:
        return self.barriers + 16 * self.stage(position)

    @device
    def set_up(self, tma_threads: int, producer_warps: int, consumer_warps: int) -> None:
        """By one thread, before the block meets."""
        for stage in range(self.stages):
            init_barrier(self.barriers + 16 * stage, tma_threads + WARP * producer_warps)
            init_barrier(self.barriers + 16 * stage + 8, WARP * consumer_warps)

    @device
    def acquire(self, position: int) -> int:
        """A producer waits until the stage is empty, and gets its number. On the first lap this passes at once."""
        wait_for_phase(self.full_barrier(position) + 8, ((position // self.stages) & 1) ^ 1)
        return self.stage(position)

    @device
    def commit(self, position: int) -> None:
        arrive(self.full_barrier(position))

    @device
    def wait(self, position: int) -> int:
        """A consumer waits until the stage is full, and gets its number."""
        wait_for_phase(self.full_barrier(position), (position // self.stages) & 1)
        return self.stage(position)

    @device
    def release(self, position: int) -> None:
        arrive(self.full_barrier(position) + 8)


class PipelineState(NamedTuple):
    """The place of a role that takes the stages in order: `PipelineState(pipeline, counter())`."""

    pipeline: Pipeline
    passed: Words

    @device
    def position(self) -> int:
        return self.passed[0]

    @device
    def advance(self) -> None:
        self.passed[0] += 1

    @device
    def acquire(self) -> int:
        return self.pipeline.acquire(self.position())

    @device
    def commit(self) -> None:
        self.pipeline.commit(self.position())
        self.advance()

    @device
    def wait(self) -> int:
        return self.pipeline.wait(self.position())

    @device
    def release(self) -> None:
        self.pipeline.release(self.position())
        self.advance()
