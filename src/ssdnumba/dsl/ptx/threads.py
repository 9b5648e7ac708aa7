"""How threads meet, beyond what `cuda` has."""

from ssdnumba.dsl import cuda
from ssdnumba.dsl.cuda import ALL_LANES
from ssdnumba.dsl.language import Count, Kernel, device
from ssdnumba.dsl.ptx.inline import instruction


@instruction("bar.sync <barrier>, <threads>;")
def sync_named_barrier(barrier: int, threads: int) -> None:
    """Meet some of the block's warps at a named barrier, 1 to 15."""


@instruction(
    "{ .reg .pred p; setp.ne.b32 p, <condition>, 0; bar.red.or.pred p, <barrier>, <threads>, p;"
    " selp.b32 <result>, 1, 0, p; }"
)
def any_thread(barrier: int, threads: int, condition: int) -> int:
    """The same, and tell all whether the condition holds in any."""


@instruction("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.b32 <result>, 1, 0, p; }")
def elected() -> int:
    """1 in one lane of the warp. All lanes must arrive, so this also joins them."""


@device
def uniform(value: int) -> int:
    """Lane 0's value. It also tells ptxas that the result may live in a uniform register."""
    return cuda.shfl_sync(ALL_LANES, value, 0)


@instruction("griddepcontrol.launch_dependents;")
def let_next_kernel_start() -> None:
    """Only a kernel that was launched to overlap does so, and it waits before it touches memory."""


@instruction("griddepcontrol.wait;")
def wait_for_earlier_kernels() -> None: ...


@device
def join_earlier_kernels(kernel: Kernel) -> None:
    """For a kernel that has nothing to do before it touches memory."""
    if kernel.starts_early:
        let_next_kernel_start()
        wait_for_earlier_kernels()


@instruction("setmaxnreg.dec.sync.aligned.u32 <limit.count>;")
def release_registers(limit: Count) -> None: ...


@instruction("setmaxnreg.inc.sync.aligned.u32 <limit.count>;")
def claim_registers(limit: Count) -> None: ...
