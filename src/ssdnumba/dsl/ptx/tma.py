"""The tensor memory accelerator: boxes of a tensor to and from swizzled shared memory."""

from typing import TYPE_CHECKING, Any

from llvmlite import ir

from ssdnumba.dsl.language import Pointer, TensorMap
from ssdnumba.dsl.numba_bridge import TensorMapType, Typed, cgutils, intrinsic, models, register_model, types
from ssdnumba.dsl.ptx.inline import instruction

Coordinates = tuple[int, int, int, int, int]

_TENSOR_MAP = ir.ArrayType(ir.IntType(8), 128).as_pointer()


@register_model(TensorMapType)
class _TensorMapModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba: TensorMapType) -> None:
        super().__init__(manager, numba, _TENSOR_MAP)


class _ByValue(ir.values.ArgumentAttributes):
    def _to_list(self, _: Any) -> list[str]:
        return ["byval", "align 64"]  # NVVM reads LLVM 7's syntax, where byval carries no type


if TYPE_CHECKING:

    def declare_tensor_maps() -> None: ...

else:

    @intrinsic
    def declare_tensor_maps(_: Any) -> Typed:
        """Make the kernel's tensor maps `__grid_constant__` parameters. Call it in the kernel itself."""

        def generate(context: Any, builder: Any, *_: Any) -> None:
            kernel, module = builder.function, builder.module
            # Positions count from 1, and Numba's return slot at 0 is dropped later.
            positions = [index for index, param in enumerate(kernel.args) if str(param.type) == str(_TENSOR_MAP)]
            for index in positions:
                kernel.args[index].attributes = _ByValue()
            listed = module.add_metadata([ir.IntType(32)(index) for index in positions])
            note = module.add_metadata([kernel, ir.MetaDataString(module, "grid_constant"), listed])
            cgutils.get_or_insert_named_metadata(module, "nvvm.annotations").add(note)

        return types.void(), generate


@instruction("prefetch.tensormap [<tensor>];")
def prefetch_tensor_map(tensor: TensorMap) -> None: ...


@instruction(
    "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
    " [<address>], [<tensor>, <corner>], [<barrier>];"
)
def load_box(address: int, tensor: TensorMap, corner: Coordinates, barrier: int) -> None:
    """What lies outside the tensor arrives as zero."""


@instruction(
    "{ .reg .b64 policy; createpolicy.fractional.L2::evict_first.b64 policy;"
    " cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
    " [<address>], [<tensor>, <corner>], [<barrier>], policy; }"
)
def load_box_once(address: int, tensor: TensorMap, corner: Coordinates, barrier: int) -> None:
    """The same, for what is not read again. L2 drops it first."""


@instruction(
    "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [<address>], [<source>], <size>, [<barrier>];"
)
def load_bytes(address: int, source: Pointer, size: int, barrier: int) -> None:
    """As they lie. Both addresses and the size are multiples of 16."""


@instruction("cp.async.bulk.tensor.5d.global.shared::cta.bulk_group [<tensor>, <corner>], [<address>];")
def store_box(address: int, tensor: TensorMap, corner: Coordinates) -> None:
    """What lies outside the tensor is dropped."""


@instruction("cp.async.bulk.commit_group;")
def commit_stores() -> None: ...


@instruction("cp.async.bulk.wait_group.read 0;")
def wait_until_stores_have_read() -> None: ...
