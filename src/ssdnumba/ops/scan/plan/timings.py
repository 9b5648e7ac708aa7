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
    saving: float  # more, if it saves states
    ungating_factor: float  # if it also turns z and dy into dz and g
    mixing_factor: float
    mixed_decays: float  # at least, since both decay warps then work on every chunk
    # For a portable block to take 64 columns of the state through one chunk, in 16 bits and in float32.
    portable: float
    portable_state: float
    portable_wide: float
    portable_wide_state: float

    launch: float  # with the first work tile's start and the last one's end
    start: float  # of a later work tile, or of the outputs after a replay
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
    single=0.95,
    single_state=0.48,
    pair=1.7,
    pair_state=0.68,
    rotating=1.8,
    rotating_state=1.1,
    convolving=1.05,
    convolving_state=0.6,
    saving=0.15,
    ungating_factor=1.7,
    mixing_factor=1.3,
    mixed_decays=1.35,
    portable=4.5,
    portable_state=2.5,
    portable_wide=8.0,
    portable_wide_state=3.5,
    launch=3.0,
    start=0.7,
    table=2.0,
    handing_on=2.0,
    copying=4.0,
    summaries=19.0,
    idle_summaries=5.0,
    two_chains=8.0,
    out_of_sync_share=0.2,
    memory_out_of_sync_share=2.0,
    memory_share=0.78,
    few_stages_factor=1.05,
    replayed_share=0.1,
    spared_by_l2=3.0,
)
