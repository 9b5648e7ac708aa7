"""The vocabulary of device code. It does not import Numba, so a cached kernel never does.

Device code is Python with C's arithmetic: `int` and `float` have 32 bits, literals included, and
an operation has the type of its wider operand. `//` and `%` need operands that are not negative. A
scalar argument is converted to the type in its annotation. Records are named tuples. Device
functions take keyword arguments, and `dsl.cuda` has the names of numba.cuda.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Self, TypeVar

from ssdnumba.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType

Function = TypeVar("Function", bound=Callable[..., Any])

Long = Annotated[int, "int64"]
Double = Annotated[float, "float64"]
Real = Annotated[float, "float32 or float64, as given"]
Pointer = Annotated[int, "pointer"]  # a byte address in global memory

DEVICE_FUNCTIONS: set[Callable[..., Any]] = set()


def device(function: Function) -> Function:
    """Let kernels call a function or a method. It is inlined there, and stays plain Python here."""
    DEVICE_FUNCTIONS.add(function)
    return function


def unrolled(count: int) -> range:
    """`range` for a loop that must be unrolled although it is long, as one over registers must."""
    return range(count)


def widen(value: int) -> Long:
    """The value in 64 bits."""
    return value


def narrow(value: Long) -> int:
    """The value in 32 bits."""
    return value


def to_double(value: float) -> Double:
    """The value in float64."""
    return value


def to_single(value: Double) -> float:
    """The value rounded to float32."""
    return value


class Namespace:
    """Its attributes are looked up while compiling, as a module's are."""


class SpecialRegister(int):
    """A name such as `cuda.laneid`, which device code reads by calling `read`."""

    read: Callable[[], int]

    def __new__(cls, read: Callable[[], int]) -> Self:
        register = super().__new__(cls)
        register.read = read
        return register


@dataclass(frozen=True)
class Static:
    """A value known at compile time. In device code its fields and properties are constants."""


@dataclass(frozen=True)
class Count(Static):
    """A number that must be known to the compiler, such as the length of a register array."""

    count: int


@dataclass(frozen=True)
class Element(Static):
    """A float type in memory."""

    ptx: str
    size: int
    code: int  # names the type where a kernel learns it at run time


BF16, F16, F32 = Element("bf16", 2, 0), Element("f16", 2, 1), Element("f32", 4, 2)
ELEMENTS: dict[DType, Element] = {BFLOAT16: BF16, FLOAT16: F16, FLOAT32: F32}


class Address(int):
    """A `Pointer` before its tensor is known: a byte offset into the buffer of that name."""

    buffer: str

    def __new__(cls, buffer: str, offset: int = 0) -> Self:
        address = int.__new__(cls, offset)
        address.buffer = buffer
        return address

    def moved(self, offset: int) -> "Address":
        return Address(self.buffer, int(self) + offset)


@dataclass(slots=True)
class TensorMap:
    """TMA's view of a 16-bit tensor, fastest axis first. Opaque in device code."""

    address: Address
    sizes: tuple[int, ...]
    byte_strides: tuple[int, ...]  # of every axis but the first
    box: tuple[int, ...]


NO_MAP = TensorMap(Address(""), (), (), ())  # for a tensor that the variant does not touch


@dataclass(frozen=True)
class Kernel(Static):
    """One variant of a kernel: what the compiler needs, and the first argument of its function."""

    @property
    def entry(self) -> str:
        """The function, as `module:name`. It is imported only to be compiled."""
        raise NotImplementedError

    @property
    def name(self) -> str:
        return self.entry.partition(":")[2]

    @property
    def threads(self) -> int:
        raise NotImplementedError

    @property
    def shared_bytes(self) -> int:
        return 0

    @property
    def blocks_per_sm(self) -> int:
        """How many blocks must fit on a multiprocessor, which caps the registers."""
        return 1

    @property
    def is_tight(self) -> bool:
        """Whether it only just fits that cap. Blackwell's code takes more registers, so it gets a block less there."""
        return False

    @property
    def starts_early(self) -> bool:
        """Whether it may start while the kernel before it ends. It must then wait before it touches memory."""
        return False
