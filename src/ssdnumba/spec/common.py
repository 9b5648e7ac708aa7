"""What several operations' specifications share."""

from typing import Any

from ssdnumba.errors import ArgumentError
from ssdnumba.spec.args import Arg, Indices, Kept, Labels, Offsets
from ssdnumba.spec.op_spec import Derivation, Shapes, Sizes

WIDTHS = (2, 3, 4)  # of the convolution
CU_SEQLENS = Offsets("cu_seqlens", "nseqs+1")
SEQ_IDX = Labels("seq_idx", "batch seqlen", excludes=("cu_seqlens",))
SKIP = Arg("D", "nheads | nheads headdim | nheads 1", optional=True)
MASK = Arg("mask", "batch seqlen", optional=True)  # multiplies the convolution's result
READ_ROWS, WRITTEN_ROWS = ("initial_state_indices", "state_indices"), ("state_indices",)
SAVED_STATES = Kept("saved_states", "slots nheads headdim dstate")
POOL_INDICES = (
    Indices("state_indices", "nseqs"),
    Indices("initial_state_indices", "nseqs"),
    Indices("checkpoint_offsets", "nseqs", needs=("checkpoint_indices",)),
    Indices("checkpoint_indices", "nseqs", needs=("checkpoint_offsets", "state_indices")),
)
BUFFER = Arg("buffer", "buffer_rows buffer_groups max_tokens buffer_values", optional=True, written=True)
ACCEPTED = Indices("accepted", "batch", needs=("buffer",))


def count_spans(name: str, offsets: Any, batch: Any) -> Any:
    if offsets == 0:
        raise ArgumentError(f"{name} is empty; nseqs + 1 offsets from 0 are needed")
    if batch != 1:
        raise ArgumentError(f"the batch has {batch} rows; with {name} a batch of 1 is needed")
    return offsets - 1


def count_sequences(sizes: Sizes, shapes: Shapes, _: Any) -> Any:
    """The derivation of `nseqs`."""
    return count_spans("cu_seqlens", sizes["nseqs+1"], sizes["batch"]) if "cu_seqlens" in shapes else sizes["batch"]


def check_heads(sizes: Sizes, _: Any) -> None:
    for name in ("nheads", "headdim", "ngroups", "dstate"):
        if sizes[name] < 1:
            raise ArgumentError(f"{name} is {sizes[name]}; at least 1 is needed")
    if sizes["nheads"] % sizes["ngroups"]:
        raise ArgumentError(
            f"there are {sizes['nheads']} heads, which the {sizes['ngroups']} groups of B and C do not divide"
        )


def check_width(sizes: Sizes, _: Any) -> None:
    if sizes["width"] not in WIDTHS:
        raise ArgumentError(f"the convolution's weight has width {sizes['width']}; 2 to 4 is needed")


def state_length(name: str) -> Derivation:
    """The derivation of the last axis of a convolution's state."""

    def derive(sizes: Sizes, shapes: Shapes, _: Any) -> Any:
        shape, least = shapes.get(name), sizes["width"] - 1
        if shape is not None and len(shape) == 3 and shape[2] < least:
            raise ArgumentError(f"{name} has shape {tuple(shape)}; a length of at least width - 1 = {least} is needed")
        return least if shape is None else None

    return derive


def check_groups(channels: int, group_size: int | None) -> None:
    if group_size is not None and channels % group_size:
        raise ArgumentError(f"group_size is {group_size}, which does not divide the {channels} channels")
