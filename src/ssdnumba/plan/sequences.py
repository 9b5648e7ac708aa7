"""Tells a kernel where each sequence's tokens and states lie."""

from ssdnumba.dsl.tiles.sizes import ceil_div
from ssdnumba.dsl.tiles.tensor import Sequences
from ssdnumba.plan.operand import Operands, tensor_of


def sequences_of(operands: Operands, nseqs: int, seqlen: int) -> Sequences:
    final_rows = operands.get("state_indices")
    initial_pool, final_pool = (
        operands[name].shape[0] if name in operands else 0 for name in ("initial_state", "final_state")
    )
    return Sequences(
        total=nseqs,
        tokens=seqlen,
        offsets=tensor_of(operands.get("cu_seqlens")),
        initial_rows=tensor_of(operands.get("initial_state_indices", final_rows)),
        final_rows=tensor_of(final_rows),
        initial_pool=initial_pool,
        final_pool=final_pool,
    )


def most_pieces(length: int, batch: int, seqlen: int, packed_sequences: int | None) -> int:
    """Of up to `length` tokens. Packed sequences, and the padding after them, may each end in a partial one."""
    return batch * ceil_div(seqlen, length) if packed_sequences is None else seqlen // length + packed_sequences + 1
