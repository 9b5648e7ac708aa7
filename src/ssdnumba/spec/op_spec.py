"""One operation's tensors and options, and the checks and result shapes that follow from them."""

import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from ssdnumba.dtypes import CPU_FLOATS, FLOAT32, FLOAT64, GPU_FLOATS, INTEGERS, DType
from ssdnumba.errors import ArgumentError, ArgumentTypeError
from ssdnumba.layout import HOST, Layouts, device_name
from ssdnumba.spec.args import Arg, Indices, Offsets, Output

Shape = tuple[int, ...]
Shapes = Mapping[str, Shape]
Sizes = dict[str, Any]  # by axis. Torch's may be symbolic, and "..." is a tuple
Results = dict[str, tuple[Shape, DType]]
# The size of an axis that no tensor has alone, from those known so far. None leaves it to the tensor.
Derivation = Callable[[Sizes, Shapes, Any], int | None]


class OpSpec:
    """`leader` decides the device and the framework. `check` raises for sizes that do not fit each other."""

    def __init__(
        self,
        name: str,
        inputs: tuple[Arg, ...],
        outputs: tuple[Output, ...],
        options: Any,
        derived: Mapping[str, Derivation] | None = None,
        check: Callable[[Sizes, Any], None] = lambda sizes, options: None,
        leader: str = "x",
        returns: Callable[..., Any] = lambda *results: results if len(results) > 1 else results[0],
    ) -> None:
        self.name, self.inputs, self.outputs, self.options = name, inputs, outputs, options
        self.derived, self.check, self.leader, self.returns = derived or {}, check, leader, returns
        by_name = {arg.name: arg for arg in (*inputs, *outputs)}
        self.args = {leader: by_name[leader]} | by_name
        self.names = tuple(self.args)
        self.indices = tuple(arg.name for arg in inputs if isinstance(arg, Indices))
        offsets = [arg.name for arg in inputs if isinstance(arg, Offsets)]
        self._give_sizes = list(dict.fromkeys([leader, *offsets, *(arg.name for arg in inputs if not arg.optional)]))
        self._returned, self._has_default = [(out.name, out.flag) for out in outputs], set(options._field_defaults)
        hints = typing.get_type_hints(options, include_extras=True)
        self._readers = [
            (name, hint.__metadata__[0], options._field_defaults.get(name)) for name, hint in hints.items()
        ]

    def read_options(self, arguments: Mapping[str, Any]) -> Any:
        values = []
        for name, read, default in self._readers:  # most are left alone, and a default needs no check
            value = arguments.get(name, default)
            values.append(value if value is default and name in self._has_default else read(name, value))
        return self.options(*values)

    def returned(self, tensors: Mapping[str, Any], options: Any) -> Any:
        """What the public function returns."""
        results = []
        for name, flag in self._returned:
            results.append(None if flag and not getattr(options, flag) else tensors.get(name))
        return self.returns(*results)

    def rows_of(self, pool: str, given: Collection[str]) -> str | None:
        """The indices that point into it."""
        return next(iter([name for name in self.args[pool].rows if name in given]), None)

    def check_tensors(self, layouts: Layouts) -> None:
        """Presence, devices, dtypes and writability."""
        for name, arg in self.args.items():
            if name not in layouts and not arg.optional:
                raise ArgumentTypeError(f"{name} is None; a tensor is needed")
        device = layouts[self.leader].device
        for name, layout in layouts.items():
            arg, is_index = self.args[name], name in self.indices
            if layout.device != device and not (is_index and layout.device == HOST):
                raise ArgumentError(
                    f"{name} is on {device_name(layout.device)}, but {self.leader} is on {device_name(device)}"
                )
            allowed = INTEGERS if is_index else GPU_FLOATS if device >= 0 else CPU_FLOATS
            if layout.dtype not in allowed:
                names = ", ".join(dtype.name for dtype in allowed)
                raise ArgumentTypeError(
                    f"{name} has dtype {layout.dtype}; on {device_name(device)} one of {names} is needed"
                )
            if layout.device >= 0 and layout.misalignment % layout.dtype.itemsize:
                raise ArgumentError(f"{name} starts at an address that is no multiple of its item size")
            if arg.written and not layout.writable:
                raise ArgumentError(f"{name} is read-only; a writable tensor is needed")
            if arg.written and layout.may_repeat_elements:
                raise ArgumentError(
                    f"{name} has strides {layout.strides}, so its elements overlap; distinct ones are needed"
                )

    def sizes_of(self, shapes: Shapes, options: Any) -> Sizes:
        """Raises for a shape that does not fit."""
        sizes: Sizes = {}
        for name in self._give_sizes:
            if name in shapes:
                self._bind(self.args[name], sizes, shapes, options)
                if isinstance(self.args[name], Offsets):
                    self._size("nseqs", sizes, shapes, options)
        for axis in self.derived:
            self._size(axis, sizes, shapes, options)
        self.check(sizes, options)
        for name, arg in self.args.items():
            if name in shapes and name not in self._give_sizes:
                self._bind(arg, sizes, shapes, options)
            elif name not in shapes and arg.rows and arg.rows[0] in shapes:
                raise ArgumentError(f"{arg.rows[0]} is given, so {name} is needed: the pool that it points into")
        return sizes

    def results_of(
        self, shapes: Shapes, dtypes: Mapping[str, Any], sizes: Sizes, options: Any, wide: Any = (FLOAT32, FLOAT64)
    ) -> Results:
        """The outputs that must be allocated. `wide` is float32 and float64, as `dtypes` spells them."""
        results: Results = {}
        for out in self.outputs:
            if (model := out.like or self.leader) not in shapes:
                continue
            keeps = out.dtype == "same" or (out.dtype == "accumulation" and dtypes[model] == wide[1])
            dtype = dtypes[model] if keeps else wide[0]
            if out.name in shapes and not out.any_float and dtypes[out.name] != dtype:
                needed = f"{model}'s dtype, {dtype}," if out.dtype == "same" else dtype
                raise ArgumentTypeError(f"{out.name} has dtype {dtypes[out.name]}; {needed} is needed")
            if out.name not in shapes and (not out.flag or getattr(options, out.flag)):
                results[out.name] = (
                    shapes[model] if out.like else tuple([sizes[axis] for axis in out.axes.split()]),
                    dtype,
                )
        return results

    def _size(self, axis: str, sizes: Sizes, shapes: Shapes, options: Any) -> Any:
        if (
            axis not in sizes
            and axis in self.derived
            and (size := self.derived[axis](sizes, shapes, options)) is not None
        ):
            sizes[axis] = size
        return int(axis) if axis.isdigit() else sizes.get(axis)

    def _bind(self, arg: Arg, sizes: Sizes, shapes: Shapes, options: Any) -> None:
        shape, text = tuple(shapes[arg.name]), arg.axes or self.args[arg.like].axes
        forms = [form.split() for form in text.split("|")]
        expected: list[tuple[Any, ...]]
        if arg.like:
            expected = [tuple(shapes[arg.like])]
            if shape == expected[0]:
                return
        else:
            if self.rows_of(arg.name, shapes):
                forms = [["rows", *form[1:]] for form in forms]
            expected = []
            for form in forms:
                known = [self._size(axis, sizes, shapes, options) for axis in form]
                split = len(shape) - len(form) + 1
                given = [shape[:split], *shape[split:]] if form[0] == "..." and split >= 0 else shape
                if len(given) == len(form) and all(
                    size is None or size == ours for size, ours in zip(known, given, strict=True)
                ):
                    sizes.update({axis: size for axis, size in zip(form, given, strict=True) if axis != "rows"})
                    return
                expected.append(tuple([axis if size is None else size for axis, size in zip(form, known, strict=True)]))
        names, numbers = (" or ".join(dict.fromkeys(map(_written_out, each))) for each in (forms, expected))
        raise ArgumentError(
            f"{arg.name} has shape {shape}; {names if names == numbers else f'{names} = {numbers}'} is needed"
        )


def _written_out(shape: Iterable[Any]) -> str:
    return str(tuple(shape)).replace("'", "")
