"""A tensor with nothing but the two DLPack methods. Unlike torch's, its strides may be negative."""

import ctypes
from ctypes import POINTER, Structure, c_char_p, c_int32, c_int64, c_uint8, c_uint16, c_uint32, c_uint64, c_void_p

from ssdnumba.dtypes import BFLOAT16

CPU, CUDA = 1, 2
_READ_ONLY = 1
_Deleter = ctypes.CFUNCTYPE(None, c_void_p)
_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, c_void_p, c_char_p, c_void_p)(("PyCapsule_New", ctypes.pythonapi))
_EXPORTED = {}  # address -> what must live until the consumer calls the deleter
_delete = _Deleter(_EXPORTED.pop)


class _Tensor(Structure):
    _fields_ = (
        *(("data", c_void_p), ("device_type", c_int32), ("device_id", c_int32), ("ndim", c_int32)),
        *(("code", c_uint8), ("bits", c_uint8), ("lanes", c_uint16)),
        *(("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)), ("byte_offset", c_uint64)),
    )


class _Legacy(Structure):
    _fields_ = (("tensor", _Tensor), ("context", c_void_p), ("deleter", _Deleter))


class _Versioned(Structure):
    _fields_ = (
        *(("major", c_uint32), ("minor", c_uint32), ("context", c_void_p), ("deleter", _Deleter)),
        *(("flags", c_uint64), ("tensor", _Tensor)),
    )


class Producer:
    def __init__(self, address, byte_offset, shape, strides, dtype, device, owner, readonly=False):
        self._device, self._owner, self._readonly, self.streams = device, owner, readonly, []
        self._sizes = [(c_int64 * len(shape))(*values) for values in (shape, strides)]
        code = 4 if dtype == BFLOAT16 else {"i": 0, "u": 1, "f": 2}[dtype.kind]
        self._tensor = _Tensor(address, *device, len(shape), code, 8 * dtype.itemsize, 1, *self._sizes, byte_offset)

    def __dlpack_device__(self):
        return self._device

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        self.streams.append(stream)
        managed = _Versioned(1, 0, None, _delete, _READ_ONLY * self._readonly, self._tensor)
        return self._export(managed, b"dltensor_versioned")

    def _export(self, managed, name):
        _EXPORTED[ctypes.addressof(managed)] = managed, self
        return _new_capsule(ctypes.addressof(managed), name, None)


class LegacyProducer(Producer):
    """From before DLPack 1.0."""

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        return self._export(_Legacy(self._tensor, None, _delete), b"dltensor")
