"""Who a thread is, and how threads meet."""

from ssdnumba.ptx.inline import by_precision, instruction
from ssdnumba.runtime.language import Count, Double


@instruction("mov.u32 <result>, %tid.x;", pure=True)
def thread_index() -> int: ...


@instruction("mov.u32 <result>, %laneid;", pure=True)
def lane_index() -> int: ...


@instruction("mov.u32 <result>, %ctaid.x;", pure=True)
def block_index() -> int: ...


@instruction("mov.u32 <result>, %nctaid.x;", pure=True)
def block_count() -> int: ...


@instruction("bar.sync 0;")
def sync_block() -> None: ...


@instruction("bar.sync <barrier>, <threads>;")
def sync_threads(barrier: int, threads: int) -> None:
    """Meet some of the block's warps at a named barrier, 1 to 15."""


@instruction(
    "{ .reg .pred p; setp.ne.b32 p, <condition>, 0; bar.red.or.pred p, <barrier>, <threads>, p;"
    " selp.b32 <result>, 1, 0, p; }"
)
def any_thread(barrier: int, threads: int, condition: int) -> int:
    """The same, and tell all whether the condition holds in any."""


@instruction("bar.warp.sync 0xffffffff;")
def sync_warp() -> None: ...


@instruction("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 <result>, 1, 0, p; }")
def elected() -> int:
    """1 in one lane of the warp. All lanes must arrive, so this also joins them."""


@instruction("shfl.sync.idx.b32 <result>, <value>, 0, 31, 0xffffffff;")
def uniform(value: int) -> int:
    """Lane 0's value. It also tells ptxas that the result may live in a uniform register."""


@instruction("shfl.sync.bfly.b32 <result>, <value>, <mask>, 31, 0xffffffff;")
def from_lane_xor(value: float, mask: int) -> float: ...


@instruction(
    "{ .reg .b32 a, b; mov.b64 {a, b}, <value>; shfl.sync.idx.b32 a, a, <lane>, 31, 0xffffffff;"
    " shfl.sync.idx.b32 b, b, <lane>, 31, 0xffffffff; mov.b64 <result>, {a, b}; }"
)
def _double_from_lane(value: Double, lane: int) -> Double: ...


@instruction("shfl.sync.idx.b32 <result>, <value>, <lane>, 31, 0xffffffff;")
def _single_from_lane(value: float, lane: int) -> float: ...


from_lane = by_precision(_single_from_lane, _double_from_lane)


@instruction("griddepcontrol.launch_dependents;")
def let_next_kernel_start() -> None:
    """Only a kernel that was launched to overlap does so, and it waits before it touches memory."""


@instruction("griddepcontrol.wait;")
def wait_for_earlier_kernels() -> None: ...


@instruction("setmaxnreg.dec.sync.aligned.u32 <limit.count>;")
def release_registers(limit: Count) -> None: ...


@instruction("setmaxnreg.inc.sync.aligned.u32 <limit.count>;")
def claim_registers(limit: Count) -> None: ...
