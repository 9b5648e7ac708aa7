"""`MixerPool`."""

import copy
import math
import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from ssdnumba.errors import ArgumentError, ArgumentTypeError
from ssdnumba.layout import HOST
from ssdnumba.ops.pool import plan
from ssdnumba.plan.catalogue import precompiled
from ssdnumba.plan.operation import Operation
from ssdnumba.runtime.call import is_captured, plan_call, run_call, run_for_own_use, untraced
from ssdnumba.runtime.frameworks import stream_handle
from ssdnumba.runtime.plan import Plan
from ssdnumba.runtime.views import device_of, layout_of, view_any

_CALLERS_NAMES = {
    "state_indices": "rows",
    "initial_state_indices": "from_rows",
    "checkpoint_indices": "checkpoint_rows",
    "accepted": "counts",
}
_ON_THE_GPU = -1  # stands for rows that the host cannot see


def _for_the_caller(message: str) -> str:
    message = re.sub(rf"\b({'|'.join(_CALLERS_NAMES)})\b", lambda name: _CALLERS_NAMES[name[0]], message)
    return re.sub(r"but (conv_)?states has", "but the pool has", message).replace("the buffer's", "the pool's")


def _shape_of(zxbcdt: Any, stream: Any) -> Any:
    """DLPack does not ask for the attribute."""
    if hasattr(zxbcdt, "shape"):
        return zxbcdt.shape
    return layout_of("zxbcdt", view_any("zxbcdt", zxbcdt, 0 if stream is None else stream_handle(stream))[0]).shape


@precompiled(plan.pool_examples)
class MixerPool:
    """One layer's states, with a row for each request. No order of its calls reads a stale state.

    It keeps the weights, and takes `mixer`'s options. Every row starts as zeros, and a negative row is padding.

    Args:
        dtype: that of zxbcdt. By default, that of `conv_weight`.
        max_tokens: the most drafts in one step, up to 8.
    """

    def __init__(
        self,
        rows: int,
        conv_weight: Any,
        conv_bias: Any,
        A: Any,
        *,
        headdim: int,
        ngroups: int = 1,
        D: Any = None,
        dt_bias: Any = None,
        dt_limit: tuple[float, float] = (0.0, math.inf),
        activation: str | None = "silu",
        norm_weight: Any = None,
        eps: float = 1e-5,
        group_size: int | None = None,
        norm_before_gate: bool = False,
        A_is_log: bool = False,
        batch_invariant: bool = False,
        backend: str | None = None,
        stream: Any = None,
        dtype: Any = None,
        state_dtype: Any = "float32",
        max_tokens: int = 1,
    ) -> None:
        given = {name: value for name, value in locals().items() if name != "self"}
        options = plan.STEP.spec.read_options(given)
        weights = {name: given[name] for name in plan.NEW.spec.names if name in given}
        self._given = weights | options._asdict() | self._allocate(given)
        self.rows, self.max_tokens = rows, max_tokens
        self._drafted: frozenset[int] = frozenset()  # the rows that wait for `accept`
        self._drafts = 0  # in each of them
        self._drafts_may_replay = False  # from a graph, which the host does not see

    def prefill(
        self,
        zxbcdt: Any,
        rows: Any,
        *,
        cu_seqlens: Any = None,
        from_rows: Any = None,
        checkpoint_offsets: Any = None,
        checkpoint_rows: Any = None,
        out: Any = None,
        stream: Any = None,
    ) -> Any:
        """`mixer` of (batch, seqlen, row). Each sequence leaves its state in its entry of `rows`. Returns y.

        It starts from zero, or from its entry of `from_rows` where that is not negative. Its state after
        `checkpoint_offsets` of its tokens also goes to `checkpoint_rows`.
        """
        return self._call(plan.PREFILL, {
            "zxbcdt": zxbcdt, "state_indices": rows, "cu_seqlens": cu_seqlens, "initial_state_indices": from_rows,
            "checkpoint_offsets": checkpoint_offsets, "checkpoint_indices": checkpoint_rows, "out": out,
            "stream": stream,
        })  # fmt: skip

    def step(self, zxbcdt: Any, rows: Any, *, out: Any = None, stream: Any = None) -> Any:
        """One token for each row, as (batch, row). Returns y.

        As (batch, tokens, row) the tokens are drafts, and the next call must be `accept`.
        """
        given = {"zxbcdt": zxbcdt, "state_indices": rows, "out": out, "stream": stream}
        y = self._call(plan.STEP, given)
        if len(shape := _shape_of(zxbcdt, stream)) == 3:
            values = self._on_host(rows)
            self._drafted = frozenset([_ON_THE_GPU] if values is None else [row for row in values if row >= 0])
            self._drafts = shape[1]
            self._drafts_may_replay = self._drafts_may_replay or self._is_captured(given)
        return y

    def accept(self, rows: Any, counts: Any, *, stream: Any = None) -> None:
        """The first `counts` of each row's drafts stay. The others leave no trace."""
        still_drafted = self._left_after(self._on_host(rows), self._on_host(counts))
        self._call(plan.ACCEPT, {"state_indices": rows, "accepted": counts, "stream": stream})
        self._drafted = still_drafted

    def copy(self, from_rows: Any, rows: Any, *, stream: Any = None) -> None:
        """All rows are read before any is written. A pair with a negative row is padding."""
        self._call(plan.COPY, {"initial_state_indices": from_rows, "state_indices": rows, "stream": stream})

    def read(self, rows: Any, *, stream: Any = None) -> tuple[Any, Any]:
        """Copies of `(conv_state, state)`, as `mixer` returns them. Padding gives zeros."""
        states: tuple[Any, Any] = self._call(plan.READ, {"state_indices": rows, "stream": stream})
        return states

    def write(self, rows: Any, conv_state: Any, state: Any, *, stream: Any = None) -> None:
        """From `read`, or from `mixer`."""
        self._call(plan.WRITE, {"state_indices": rows, "conv_state": conv_state, "state": state, "stream": stream})

    def _left_after(self, rows: list[int] | None, counts: list[int] | None) -> frozenset[int]:
        """The drafted rows that this `accept` does not name. Raises for what the host can see to be wrong."""
        named = None if rows is None else {row for row in rows if row >= 0}
        if not self._drafted:
            if self._drafts_may_replay or named == set():
                return frozenset()
            raise ArgumentError("no drafts wait for accept; a step with a token axis is needed before it")
        if counts and max(counts) > self._drafts:
            raise ArgumentError(f"counts holds {max(counts)}, but the last step had {self._drafts} drafts")
        if named is None or _ON_THE_GPU in self._drafted:
            return frozenset()
        if others := named - self._drafted:
            raise ArgumentError(f"rows holds {min(others)}, which has no drafts that wait")
        return self._drafted - named

    def _call(self, operation: Operation, arguments: dict[str, Any]) -> Any:
        if self._drafted and operation is not plan.ACCEPT:
            raise ArgumentError("the last step's drafts wait for their counts; call accept on its rows first")
        try:
            return self._run(operation, self._given | arguments)
        except (ArgumentError, ArgumentTypeError) as error:
            raise type(error)(_for_the_caller(str(error))) from None

    # What the torch adapter does in its own way.

    def _allocate(self, arguments: dict[str, Any]) -> dict[str, Any]:
        tensors: dict[str, Any] = untraced(run_for_own_use)(plan.NEW, arguments)
        return tensors

    def _run(self, operation: Operation, arguments: dict[str, Any]) -> Any:
        return run_call(operation, arguments)

    def _is_captured(self, step: dict[str, Any]) -> bool:
        return bool(untraced(is_captured)(plan.STEP, step))

    def _on_host(self, indices: Any) -> list[int] | None:
        """None if reading them would wait for the GPU, or if the call will refuse them."""
        try:
            is_visible = isinstance(indices, list | tuple | range) or device_of("rows", indices) == HOST
            return [operator.index(each) for each in np.asarray(indices).tolist()] if is_visible else None
        except (TypeError, ValueError):
            return None


def explain_method(method: Callable[..., Any], *arguments: Any, **keywords: Any) -> Plan:
    """It runs on a stand-in, which only plans."""
    pool, plans = copy.copy(method.__self__), []  # type: ignore[attr-defined]
    pool._drafted, pool._drafts_may_replay = frozenset(), True
    pool._run = lambda operation, given: plans.append(plan_call(operation, given))
    getattr(pool, method.__name__)(*arguments, **keywords)
    return plans[0]
