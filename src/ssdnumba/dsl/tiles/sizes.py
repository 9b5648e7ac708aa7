"""The tile size, and the little arithmetic on it that the host and the kernels share."""

from ssdnumba.dsl.language import Count, device

TILE = 64  # the side of a tile in shared memory, and the channels of a head tile
CHUNK = TILE  # tokens that are scanned as one matrix
WARP = 32
WARPGROUP = 128
TILE_BYTES = TILE * TILE * 2
PACKED_WINDOW = 2**30  # tokens; see `boxes`

TILE_VALUES = Count(TILE * TILE // WARPGROUP)  # of a tile, in each thread of a warpgroup
TILE_COLUMNS = TILE_PAIRS = Count(TILE_VALUES.count // 2)
HALF, HALF_VALUES = TILE // 2, Count(TILE_VALUES.count // 2)  # half of a tile's columns
HALF_COLUMNS = HALF_PAIRS = Count(HALF_VALUES.count // 2)


@device
def ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple
