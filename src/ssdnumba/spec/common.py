"""What several operations' specifications share."""

from typing import Any

from ssdnumba.errors import ArgumentError
from ssdnumba.spec.args import Indices, Offsets
from ssdnumba.spec.op_spec import Shapes, Sizes

CU_SEQLENS = Offsets("cu_seqlens", "nseqs+1")
POOL_INDICES = Indices("state_indices", "nseqs"), Indices("initial_state_indices", "nseqs")


def count_sequences(sizes: Sizes, shapes: Shapes, _: Any) -> Any:
    """The derivation of `nseqs`."""
    if "cu_seqlens" not in shapes:
        return sizes["batch"]
    if sizes["nseqs+1"] == 0:
        raise ArgumentError("cu_seqlens is empty; nseqs + 1 offsets from 0 are needed")
    if sizes["batch"] != 1:
        raise ArgumentError(f"the batch has {sizes['batch']} rows; with cu_seqlens a batch of 1 is needed")
    return sizes["nseqs+1"] - 1


def check_heads(sizes: Sizes, _: Any) -> None:
    for name in ("nheads", "headdim", "ngroups", "dstate"):
        if sizes[name] < 1:
            raise ArgumentError(f"{name} is {sizes[name]}; at least 1 is needed")
    if sizes["nheads"] % sizes["ngroups"]:
        raise ArgumentError(
            f"there are {sizes['nheads']} heads, which the {sizes['ngroups']} groups of B and C do not divide"
        )
