"""What the schedule's estimates are made of. `python -m benchmarks.fit_timings` finds them again."""

from typing import NamedTuple


class Timings(NamedTuple):
    """Microseconds, but for the factors and shares."""

    # For a Hopper block to take one chunk at dstate 128, with its output and for the state alone.
    single: float
    single_state: float
    pair: float
    pair_state: float
    rotating: float
    rotating_state: float
    convolving: float
    convolving_state: float
    wide_power: float  # of dstate / 128, with which those times grow above that
    saving: float  # more, if it saves states
    ungating_factor: float  # if it also turns z and dy into dz and g
    mixing_factor: float
    mixed_decays: float  # at least, since both decay warps then work on every chunk
    # For a portable block to take 64 columns of the state through one chunk, in 16 bits and in float32.
    portable: float
    portable_state: float
    portable_wide: float
    portable_wide_state: float

    launch: float
    start: float  # of the next part of a chain, or of the outputs after a replay
    sequence: float  # for a block to start and end one
    state_in: float  # more, for each head tile at dstate 128
    state_out: float
    shared_cuts: float  # more, if all chains are cut at the same chunks
    table: float  # of packed sequences
    clearing: float  # the counters, when no table does that
    handing_on: float  # a state through L2
    copying: float  # the initial states
    summaries: float  # two more launches, and the states through memory
    idle_summaries: float  # those launches, when the GPU finds that it can do without them
    two_chains: float  # more, if a summarised work range ends one chain and starts another

    # Blocks that read neighbouring heads at different times open memory's pages, and fetch B and C, more often.
    out_of_sync_share: float  # of the time, for teams of one
    memory_out_of_sync_share: float  # the same, of memory's time
    memory_share: float  # of the peak rate, that a chunk scan reaches while it saves states
    few_stages_factor: float  # for a pair whose outputs and saved states wait for the same few stages
    replayed_share: float  # of memory's time, for the chunks that a replay reads again


H100 = Timings(
    single=0.889,
    single_state=0.376,
    pair=1.59,
    pair_state=0.593,
    rotating=1.42,
    rotating_state=0.974,
    convolving=1.24,
    convolving_state=0.903,
    wide_power=0.663,
    saving=0.152,
    ungating_factor=1.74,
    mixing_factor=1.26,
    mixed_decays=1.22,
    portable=4.23,
    portable_state=4.03,
    portable_wide=8.23,
    portable_wide_state=3.71,
    launch=3.15,
    start=0.911,
    sequence=0.56,
    state_in=2.12,
    state_out=1.62,
    shared_cuts=0.0138,
    table=4.62,
    clearing=2.11,
    handing_on=1.07,
    copying=3.35,
    summaries=15.9,
    idle_summaries=6.73,
    two_chains=0.498,
    out_of_sync_share=0.409,
    memory_out_of_sync_share=0.502,
    memory_share=0.805,
    few_stages_factor=1.06,
    replayed_share=0.19,
)
