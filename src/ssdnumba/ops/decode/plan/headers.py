"""Plans what a pool does to a step buffer between steps."""

from collections.abc import Sequence
from dataclasses import replace

from ssdnumba.dsl.tiles.tensor import ABSENT
from ssdnumba.dtypes import INT32
from ssdnumba.ops.decode import cpu
from ssdnumba.ops.decode.kernels.config import AcceptDrafts, AcceptDraftsArguments, EmptyRows, EmptyRowsArguments
from ssdnumba.ops.decode.plan.buffer import parts_of
from ssdnumba.plan.builder import Builder
from ssdnumba.plan.operand import Operand, Operands, tensor_of
from ssdnumba.plan.operation import can_start_early


def _headers_of(builder: Builder, operands: Operands) -> Operand:
    """As (row, head tile, word)."""
    header = parts_of(builder, {name: operands[name] for name in ("state", "buffer")})["header"]
    rows, nheads, head_tiles, words = header.shape
    return replace(header, shape=(rows, nheads * head_tiles, words), strides=(header.strides[0], words, 1))


def plan_emptying(builder: Builder, operands: Operands, kept: Sequence[Operand], dropped: Operand | None) -> Operand:
    """Forgets the tokens of the `dropped` rows, unless they are `kept`. Returns the kept rows that need a flush.

    There are at most three lists, of one length. A row may repeat in them, but not in the result.
    """
    headers, lists = _headers_of(builder, operands), [*kept, *([dropped] if dropped else [])]
    length = lists[0].size
    to_fold = builder.scratch((len(kept) * length,), INT32)
    if builder.on_cpu:
        named = {f"kept {i}": rows for i, rows in enumerate(kept)} | ({"dropped": dropped} if dropped else {})
        builder.call_on_host(cpu.empty_rows, named | {"header": headers, "to_fold": to_fold})
        return to_fold
    first, second, third, *_ = *map(tensor_of, lists), ABSENT, ABSENT
    arguments = EmptyRowsArguments(
        tensor_of(headers), (first, second, third), to_fold.address, length, to_fold.size, *headers.shape[:2]
    )
    purpose = "the rows whose buffered tokens are to be folded, or forgotten"
    builder.launch(purpose, EmptyRows(can_start_early(builder)), len(lists) * length, arguments)
    return to_fold


def plan_acceptance(builder: Builder, operands: Operands) -> None:
    headers, rows, accepted = _headers_of(builder, operands), operands["state_indices"], operands["accepted"]
    if builder.on_cpu:
        builder.call_on_host(cpu.accept_drafts, {"header": headers, "state_indices": rows, "accepted": accepted})
        return
    arguments = AcceptDraftsArguments(tensor_of(headers), tensor_of(rows), tensor_of(accepted), *headers.shape[:2])
    builder.launch("rejected tokens out of the buffer", AcceptDrafts(can_start_early(builder)), rows.size, arguments)
