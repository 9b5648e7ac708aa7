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
    wide_power: float  # of dstate / 128, that those times grow with
    narrow_power: float  # the same up to 64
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
    table: float  # of packed sequences, or the launch that clears the counters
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
    spared_by_l2: float  # of memory's time, because the last writes stay there


H100 = Timings(
    single=0.876,
    single_state=0.371,
    pair=1.56,
    pair_state=0.587,
    rotating=1.41,
    rotating_state=0.97,
    convolving=1.23,
    convolving_state=0.946,
    wide_power=0.701,
    narrow_power=0.132,
    saving=0.143,
    ungating_factor=1.76,
    mixing_factor=1.26,
    mixed_decays=1.21,
    portable=4.17,
    portable_state=4.05,
    portable_wide=8.26,
    portable_wide_state=3.91,
    launch=3.23,
    start=1.02,
    sequence=0.695,
    state_in=2.36,
    state_out=1.75,
    table=2.77,
    handing_on=1.71,
    copying=3.11,
    summaries=16.3,
    idle_summaries=7.2,
    two_chains=0.559,
    out_of_sync_share=0.319,
    memory_out_of_sync_share=0.128,
    memory_share=0.801,
    few_stages_factor=1.06,
    replayed_share=0.188,
    spared_by_l2=0.845,
)
