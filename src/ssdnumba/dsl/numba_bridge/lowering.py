"""From typed Numba IR to LLVM, in fewer instructions than Numba would emit.

LLVM would remove the surplus, but each instruction is first built, printed and parsed.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from numba.cuda.core import funcdesc, ir
from numba.cuda.core.callconv import CUDACallConv, create_error_model
from numba.cuda.lowering import CUDALower

from ssdnumba.dsl.numba_bridge.contexts import TARGET, TYPING
from ssdnumba.dsl.numba_bridge.operators import request_unrolling


class _WholeRecords(CUDACallConv):
    """For calls that get inlined. Numba would pass each scalar of a record alone, and a kernel's has over a hundred."""

    def _get_arg_packer(self, arguments: Sequence[Any]) -> "_PassThrough":
        return _PassThrough(arguments)


class _PassThrough:
    """Numba's packer of arguments, without the packing."""

    def __init__(self, arguments: Sequence[Any]) -> None:
        self.argument_types = [TARGET.get_value_type(argument) for argument in arguments]

    def as_arguments(self, builder: Any, values: Sequence[Any]) -> Sequence[Any]:
        return values

    from_arguments = as_arguments

    def assign_names(self, *_: Any) -> None:
        pass


class _Lowerer(CUDALower):
    def _find_singly_assigned_variable(self) -> None:
        """These get no stack slot. Numba wants every use in the assignment's block, but dominance is enough."""
        assigned, lifetime = defaultdict(list), self.func_ir.variable_lifetime
        for label, block in self.blocks.items():
            for assignment in block.find_insts(ir.Assign):
                assigned[assignment.target.name].append(label)
        once = {name: labels[0] for name, labels in assigned.items() if len(labels) == 1}
        for label, names in lifetime.usedefs.usemap.items():
            for name in names & once.keys():
                if once[name] >= label or once[name] not in lifetime.cfg.dominators()[label]:
                    del once[name]
        self._singly_assigned_vars, self._blk_local_varmap = set(once), dict[str, Any]()

    def lower_binop(self, result: Any, expression: Any, operation: Any) -> Any:
        """With the signature that type inference found. Numba would look for it again."""
        typed = self.fndesc.calltypes[expression]
        operands = list(map(self._cast_var, (expression.lhs, expression.rhs), typed.args))
        value = self.context.get_function(TYPING.resolve_value_type(operation), typed)(self.builder, operands)
        return self.context.cast(self.builder, value, typed.return_type, result)


def lower(code: Any, inferred: Any, inline: bool) -> tuple[Any, Any]:
    """The function's descriptor, and the library that holds its LLVM."""
    convention = _WholeRecords(TARGET) if inline else CUDACallConv(TARGET)
    descriptor = funcdesc.PythonFunctionDescriptor.from_specialized_function(
        code, inferred.typemap, inferred.return_type, inferred.calltypes, convention.mangler, inline,
        noalias=False, abi_tags=[], call_conv=convention, abi_info={},
    )  # fmt: skip
    if not inline:  # the driver finds a kernel by its name, and profilers show it
        descriptor.mangled_name = descriptor.qualname
    library = TARGET.codegen().create_library(descriptor.qualname)
    target = TARGET.subtarget(error_model=create_error_model("numpy", convention))
    with target.push_code_library(library):
        lowerer = _Lowerer(target, library, descriptor, code)
        lowerer.lower()
    request_unrolling(lowerer.function)
    library.finalize()
    return descriptor, library
