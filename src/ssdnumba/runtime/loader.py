"""Brings kernels onto a GPU, once in a process."""

from collections.abc import Iterable
from typing import Any

from ssdnumba.dsl.language import Kernel
from ssdnumba.runtime.cache import cubins_for
from ssdnumba.runtime.driver import api, checked, gpu_at, on_device

loaded: dict[tuple[Kernel, int], Any] = {}  # the driver's handles, by device. They serve all of its contexts


def load(kernels: Iterable[Kernel], device: int) -> None:
    """The driver waits for the GPU here, as it does at the first use of any kernel."""
    if not (missing := {kernel for kernel in kernels if (kernel, device) not in loaded}):
        return
    cuda = api()
    for kernel, cubin in cubins_for(missing, gpu_at(device).capability):
        with on_device(device):
            library = checked(cuda.cuLibraryLoadData(cubin, [], [], 0, [], [], 0))
            handle = checked(cuda.cuLibraryGetKernel(library, kernel.name.encode()))
            limit = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
            checked(cuda.cuKernelSetAttribute(limit, kernel.shared_bytes, handle, device))
            checked(cuda.cuKernelGetFunction(handle))  # or the driver would put off loading until the first launch
        loaded[kernel, device] = handle
