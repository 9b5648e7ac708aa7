"""Barriers in shared memory, flags in global memory, and fences."""

from ssdnumba.dsl.language import Pointer
from ssdnumba.dsl.ptx.inline import instruction


@instruction("mbarrier.init.shared::cta.b64 [<barrier>], <arrivals>;")
def init_barrier(barrier: int, arrivals: int) -> None: ...


@instruction("mbarrier.arrive.shared::cta.b64 _, [<barrier>];")
def arrive(barrier: int) -> None: ...


@instruction("mbarrier.arrive.expect_tx.shared::cta.b64 _, [<barrier>], <size>;")
def arrive_expecting(barrier: int, size: int) -> None:
    """Arrive, and hold the phase open until TMA has delivered `size` bytes."""


@instruction("{ .reg .pred p; W: mbarrier.try_wait.parity.shared::cta.b64 p, [<barrier>], <parity>; @!p bra W; }")
def wait_for_phase(barrier: int, parity: int) -> None: ...


@instruction("fence.proxy.async.shared::cta;")
def fence_for_async_readers() -> None:
    """Make this thread's writes to shared memory visible to wgmma and TMA."""


@instruction("atom.relaxed.gpu.global.add.s32 <result>, [<counter>], 1;")
def take_ticket(counter: Pointer) -> int: ...


@instruction("red.release.gpu.global.add.s32 [<counter>], 1;")
def count_release(counter: Pointer) -> None:
    """Add 1, after every earlier write of this thread and of those that it has met."""


@instruction("ld.acquire.gpu.global.s32 <result>, [<counter>];")
def load_acquire(counter: Pointer) -> int: ...
