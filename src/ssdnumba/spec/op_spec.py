"""One operation's tensors and options, and the checks and result shapes that follow from them."""

import typing
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from ssdnumba.dtypes import CPU_FLOATS, GPU_FLOATS, INTEGERS, DType
from ssdnumba.errors import ArgumentError, ArgumentTypeError
from ssdnumba.layout import HOST, Layouts, device_name
from ssdnumba.spec.args import Arg, Indices, Kept, Offsets, Output
from ssdnumba.spec.options import FLOAT_NAMES

Shape = tuple[int, ...]
Shapes = Mapping[str, Shape]
Sizes = dict[str, Any]  # by axis. Torch's may be symbolic, and "..." is a tuple
Results = dict[str, tuple[Shape, DType]]
# The size of an axis that no tensor has alone, from those known so far. None leaves it to the tensor.
Derivation = Callable[[Sizes, Shapes, Any], int | None]


class OpSpec:
    """`leader` decides the device and the framework. `check` raises for sizes that do not fit each other.

    `tuples` are the arguments that hold several tensors. The field `x` of `state` is then the tensor `state_x`.
    """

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
        tuples: Mapping[str, Any] | None = None,
    ) -> None:
        self.name, self.inputs, self.outputs, self.options = name, inputs, outputs, options
        self.tuples = tuples or {}
        self.derived, self.check, self.leader, self.returns = derived or {}, check, leader, returns
        by_name = {arg.name: arg for arg in (*inputs, *outputs)}
        self.args = {leader: by_name[leader]} | by_name
        self.names = tuple(self.args)
        self.indices = tuple(arg.name for arg in inputs if isinstance(arg, Indices))
        offsets = [arg.name for arg in inputs if isinstance(arg, Offsets)]
        self._give_sizes = list(dict.fromkeys([leader, *offsets, *(arg.name for arg in inputs if not arg.optional)]))
        self._returned, defaults = [(out.name, out.flag) for out in outputs], options._field_defaults
        self._forms = {
            name: [form.split() for form in (arg.axes or self.args[arg.like].axes).split("|")]
            for name, arg in self.args.items()
        }
        self._have_tokens = {name for name, forms in self._forms.items() if "tokens" in forms[-1] and name != leader}
        self._required = {name for name, arg in self.args.items() if not arg.optional}
        self._dependent = {name for name, arg in self.args.items() if arg.needs or arg.excludes}
        self._defaults = [defaults.get(name) for name in options._fields]
        self._last_options: tuple[Any, Any, Any] = None, None, None
        hints = typing.get_type_hints(options, include_extras=True)
        # A default needs no check. `torch.compile` cannot tell if a tuple is the default, so those are always read.
        self._readers = [
            (name, hint.__metadata__[0], defaults.get(name), not isinstance(defaults.get(name, ()), tuple))
            for name, hint in hints.items()
        ]

    def keeping(self, name: str, *kept: Output) -> "OpSpec":
        return OpSpec(name, self.inputs, (*self.outputs, *kept), self.options, self.derived, self.check, self.leader)

    def taking(self, name: str, *kept: Kept) -> "OpSpec":
        """The backward of a forward that is `keeping` these."""
        inputs = *self.inputs, *(Arg(each.name, each.axes) for each in kept)
        return OpSpec(name, inputs, self.outputs, self.options, self.derived, self.check, self.leader, self.returns)

    def flattened(self, arguments: dict[str, Any]) -> dict[str, Any]:
        """With each of `tuples` as its tensors."""
        for name, kind in self.tuples.items():
            if name in arguments:
                parts = (None,) * len(kind._fields) if arguments[name] is None else arguments[name]
                if not isinstance(parts, tuple | list) or len(parts) != len(kind._fields):
                    raise ArgumentTypeError(
                        f"{name} is a {type(parts).__name__}; a {kind.__name__}, ({', '.join(kind._fields)}), is needed"
                    )
                arguments = {key: value for key, value in arguments.items() if key != name}
                arguments |= {f"{name}_{field}": part for field, part in zip(kind._fields, parts, strict=True)}
        return arguments

    def read_options(self, arguments: Mapping[str, Any]) -> Any:
        values = []
        for name, read, default, may_skip in self._readers:
            value = arguments.get(name, default)
            values.append(value if may_skip and value is default else read(name, value))
        return tuple.__new__(self.options, values)

    def recall_options(self, arguments: Mapping[str, Any]) -> Any:
        """`read_options`, which a call like the last one is spared. `torch.compile` must not trace this."""
        given = list(map(arguments.get, self.options._fields, self._defaults))
        kinds, last = list(map(type, given)), self._last_options
        if kinds == last[0] and given == last[1]:
            return last[2]
        options = self.read_options(arguments)
        if all(map(_is_constant, given)):
            self._last_options = kinds, given, options
        return options

    def returned(self, allocated: Mapping[str, Any], given: Mapping[str, Any], options: Any) -> Any:
        """What the public function returns."""
        results = []
        for name, flag in self._returned:
            if name in allocated:
                results.append(allocated[name])
            else:
                results.append(None if flag and not getattr(options, flag) else given.get(name))
        return self.returns(*results)

    def rows_of(self, pool: str, given: Collection[str]) -> str | None:
        """The indices that point into it."""
        return next(iter([name for name in self.args[pool].rows if name in given]), None)

    def check_tensors(self, layouts: Layouts) -> None:
        """Presence, devices, dtypes and writability."""
        if missing := self._required - layouts.keys():
            raise ArgumentTypeError(f"{min(missing, key=self.names.index)} is None; a tensor is needed")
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
        for name in self._dependent.intersection(shapes):
            if missing := [other for other in self.args[name].needs if other not in shapes]:
                raise ArgumentError(f"{name} is given, so {missing[0]} is needed")
            if clashing := [other for other in self.args[name].excludes if other in shapes]:
                raise ArgumentError(f"{name} and {clashing[0]} are both given; at most one is needed")
        sizes: Sizes = {"1": 1}
        for name in self._give_sizes:
            if name in shapes:
                self._bind(self.args[name], sizes, shapes, options)
                if isinstance(self.args[name], Offsets):
                    self._derive("nseqs", sizes, shapes, options)
        for axis in self.derived:
            self._derive(axis, sizes, shapes, options)
        self.check(sizes, options)
        for name, arg in self.args.items():
            if name in shapes and name not in self._give_sizes:
                self._bind(arg, sizes, shapes, options)
            elif name not in shapes and arg.rows and arg.rows[0] in shapes:
                raise ArgumentError(f"{arg.rows[0]} is given, so {name} is needed: the pool that it points into")
        return sizes

    def results_of(
        self,
        shapes: Shapes,
        dtypes: Mapping[str, Any],
        sizes: Sizes,
        options: Any,
        floats: Mapping[str, Any] = FLOAT_NAMES,
    ) -> Results:
        """The outputs that must be allocated. `floats` are the float types by name, as `dtypes` spells them."""
        results: Results = {}
        for out in self.outputs:
            if (model := out.like or self.leader) not in shapes or isinstance(out, Kept):
                continue
            sources = [name for name in out.dtype_from if name in dtypes or getattr(options, name, None) is not None]
            source = sources[0] if sources else model
            dtype = dtypes[source] if source in dtypes else floats[getattr(options, source)]
            if out.dtype == "float32" or (out.dtype == "accumulation" and dtype != floats["float64"]):
                dtype = floats["float32"]
            if out.name in shapes and not out.any_float and dtypes[out.name] != dtype:
                owner = f"{source}'s dtype" if source in dtypes else source
                needed = f"{owner}, {dtype}," if out.dtype == "same" else dtype
                raise ArgumentTypeError(f"{out.name} has dtype {dtypes[out.name]}; {needed} is needed")
            if out.name not in shapes and (not out.flag or getattr(options, out.flag)):
                results[out.name] = (
                    shapes[model] if out.like else tuple([sizes[axis] for axis in self._forms_of(out.name, sizes)[0]]),
                    dtype,
                )
        return results

    def _forms_of(self, name: str, sizes: Sizes) -> list[list[str]]:
        forms = self._forms[name]
        return (
            [form for form in forms if ("tokens" in form) == ("tokens" in sizes)]
            if name in self._have_tokens
            else forms
        )

    def _derive(self, axis: str, sizes: Sizes, shapes: Shapes, options: Any) -> None:
        if axis not in sizes and (size := self.derived[axis](sizes, shapes, options)) is not None:
            sizes[axis] = size

    def _bind(self, arg: Arg, sizes: Sizes, shapes: Shapes, options: Any) -> None:
        shape, forms = shapes[arg.name], self._forms_of(arg.name, sizes)
        if arg.like and shape == shapes[arg.like]:
            return
        if arg.rows and self.rows_of(arg.name, shapes):
            forms = [["rows", *form[1:]] for form in forms]
        for form in () if arg.like else forms:
            split = len(shape) - len(form) + 1
            given = (shape[:split], *shape[split:]) if form[0] == "..." and split >= 0 else shape
            for axis in form:
                if axis in self.derived:
                    self._derive(axis, sizes, shapes, options)
            if len(given) != len(form):
                continue
            for place, axis in enumerate(form):
                if axis in sizes and sizes[axis] != given[place]:
                    break
            else:
                sizes.update(zip(form, given, strict=False))
                sizes.pop("rows", None)
                return
        expected = [shapes[arg.like]] if arg.like else [[sizes.get(axis, axis) for axis in form] for form in forms]
        names, numbers = (" or ".join(dict.fromkeys(map(_written_out, each))) for each in (forms, expected))
        raise ArgumentError(
            f"{arg.name} has shape {tuple(shape)}; {names if names == numbers else f'{names} = {numbers}'} is needed"
        )


def _is_constant(value: Any) -> bool:
    """A list or a tensor may have changed by the next call."""
    return all(map(_is_constant, value)) if type(value) is tuple else type(value) in (bool, int, float, str, type(None))


def _written_out(shape: Iterable[Any]) -> str:
    return str(tuple(shape)).replace("'", "")
