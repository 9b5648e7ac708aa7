"""The ways to deal a chunk scan's work to blocks. `kernels/schedule.py` carries out a choice."""

import math
from typing import NamedTuple

from ssdnumba.ops.scan.kernels.arguments import DELIVER, NOT_PACKED, REPLAY, RESUME, STREAM_K, Schedule

NO_CUTS = 0, 0


class Bundling(NamedTuple):
    """One way for a kernel to take the head tiles of a sequence."""

    head_tiles: int  # in a block
    bundles: int
    resident: int  # blocks, on the whole GPU
    chunk_time: float  # microseconds for a block to take one chunk
    state_only_time: float
    mixes_heads: bool = False
    runs_alone: bool = False  # on its multiprocessor. More blocks then cost it nothing, and being out of step shows
    memory_time: float = 0.0  # for one chunk of all bundles, if memory may be slower than the blocks
    sequence_time: float = 0.0  # for a block to start and end one, with its states


class Choice(NamedTuple):
    has_cuts: bool
    bundling: Bundling
    lines: int
    line: int
    blocks: int
    handover: int
    rounds: int
    entries: int = NOT_PACKED
    has_table: bool = False
    cuts: tuple[int, int] = NO_CUTS
    copies_initial_states: bool = False  # first, since a replay must not find them overwritten

    @property
    def schedule(self) -> Schedule:
        lines = self.lines - self.rounds * self.blocks
        per_block, remainder = divmod(lines * self.line, self.blocks)
        sizes = self.blocks, self.bundling.bundles, self.rounds, self.line, per_block, remainder
        team = lines if self.cuts != NO_CUTS else math.gcd(lines, self.blocks)
        return Schedule(*sizes, self.handover, team, self.entries, self.cuts)

    def __str__(self) -> str:
        ways = {
            STREAM_K: "states handed on",
            REPLAY: "states recomputed",
            RESUME: "states from summaries",
            DELIVER: "summaries joined",
        }
        cuts = "whole sequences"
        if self.has_cuts:
            cuts = f"stream-K, {ways[self.handover]} at the cuts"
        tiles = "two head tiles" if self.bundling.head_tiles == 2 else "one head tile"
        return f"{tiles} to a block{', cut across heads' * self.bundling.mixes_heads}, {cuts}"
