"""Lays a kernel's arguments out in memory, as the driver reads them."""

import ctypes
import functools
import itertools
import struct
import typing
from typing import Any

import numpy as np

from ssdnumba.dsl.language import NO_MAP, Address, Long, Pointer, TensorMap
from ssdnumba.runtime.driver import fail, raw_function

PLACEHOLDER_ADDRESS = 1 << 40  # in a tensor map, until a call gives the true one
_MAP_BYTES = 128
_MAP = struct.Struct(f"{_MAP_BYTES}s")
_STEPS = struct.pack("5I", 1, 1, 1, 1, 1)
_FORMATS: dict[Any, str] = {int: "i4x", Long: "q", Pointer: "q", float: "f4x"}  # every scalar gets 8 bytes


def _pattern(annotation: Any, kinds: list[Any]) -> str:
    """That unpacks such a value. Numba passes each leaf of a nested tuple as a parameter of its own."""
    if annotation in _FORMATS or annotation is TensorMap:
        kinds.append(annotation)
        return f"leaf{len(kinds) - 1}"
    is_plain = typing.get_origin(annotation) is tuple
    fields = (
        typing.get_args(annotation) if is_plain else typing.get_type_hints(annotation, include_extras=True).values()
    )
    return f"({''.join(_pattern(field, kinds) + ', ' for field in fields)})"


class _Signature:
    """What follows from the arguments' type. The tensor maps lie first, since they must be aligned."""

    def __init__(self, annotation: Any) -> None:
        kinds: list[Any] = []
        pattern, names = _pattern(annotation, kinds), dict[str, Any]()
        maps, scalars = (
            [i for i, kind in enumerate(kinds) if (kind is TensorMap) == wanted] for wanted in (True, False)
        )
        # Written out, because walking some 200 leaves would take a third of a new plan's time.
        lists = ", ".join(f"[{', '.join(f'leaf{i}' for i in each)}]" for each in (maps, scalars))
        exec(f"def flatten(arguments):\n {pattern} = arguments\n return {lists}", names)
        self.flatten, self.maps_bytes = names["flatten"], len(maps) * _MAP_BYTES
        self.scalars = struct.Struct("".join(_FORMATS[kinds[i]] for i in scalars))
        self.pointers = [place for place, i in enumerate(scalars) if kinds[i] == Pointer]
        self.offsets = np.empty(len(kinds), np.int64)
        self.offsets[maps + scalars] = [0, *itertools.accumulate([_MAP_BYTES] * len(maps) + [8] * len(scalars))][:-1]
        self.memory_type = ctypes.c_int64 * ((_MAP_BYTES + self.maps_bytes + self.scalars.size) // 8)
        self.table_type = ctypes.c_int64 * len(kinds)


_signature_of = functools.cache(_Signature)


@functools.cache
def _encoder() -> Any:
    word, pointer = ctypes.c_uint32, ctypes.c_void_p
    return raw_function("cuTensorMapEncodeTiled", pointer, word, word, *[pointer] * 5, *[word] * 4)


@functools.lru_cache(64)  # x and y have one layout, and so have B and C
def _encoded(sizes: tuple[int, ...], byte_strides: tuple[int, ...], box: tuple[int, ...]) -> bytes:
    uint16, rank, no_interleave, swizzle_128b, promote_128b, fill_zeros = 1, 5, 0, 3, 2, 0
    memory = ctypes.create_string_buffer(2 * _MAP_BYTES)
    skipped = -ctypes.addressof(memory) % _MAP_BYTES
    arrays = struct.pack("5Q", *sizes), struct.pack("4Q", *byte_strides), struct.pack("5I", *box), _STEPS
    options = no_interleave, swizzle_128b, promote_128b, fill_zeros
    if status := _encoder()(ctypes.addressof(memory) + skipped, uint16, rank, PLACEHOLDER_ADDRESS, *arrays, *options):
        fail(status)
    return memory.raw[skipped : skipped + _MAP_BYTES]


class Parameters:
    """`addresses` and `maps` say where a call must put its pointers."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        signature = _signature_of(type(arguments))
        maps, scalars = signature.flatten(arguments)
        self.memory = signature.memory_type()
        skipped = -ctypes.addressof(self.memory) % _MAP_BYTES
        base, first = ctypes.addressof(self.memory) + skipped, (skipped + signature.maps_bytes) // 8
        signature.scalars.pack_into(self.memory, 8 * first, *scalars)
        self._table = signature.table_type.from_buffer((signature.offsets + base).data)
        self.table = ctypes.addressof(self._table)
        self.addresses = [
            (first + place, value.buffer, int(value))
            for place in signature.pointers
            if type(value := scalars[place]) is Address
        ]
        self.maps: list[tuple[int, int, str, int]] = []
        for index, each in enumerate(maps):
            if each is not NO_MAP:
                _MAP.pack_into(
                    self.memory, skipped + index * _MAP_BYTES, _encoded(each.sizes, each.byte_strides, each.box)
                )
                self.maps.append((len(self.maps), base + index * _MAP_BYTES, each.address.buffer, int(each.address)))
