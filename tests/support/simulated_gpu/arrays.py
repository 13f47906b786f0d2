"""A fake of CuPy's arrays and functions. As in CuPy, device and host arrays never mix or convert implicitly."""

import ctypes
from types import SimpleNamespace

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from tenonrt.plugin import HOST
from tests.support.simulated_gpu.simulator import SIMULATOR

DLPACK_CUDA = 2


def _unwrap_device_arrays(value, allows_host_arrays=False):
    if isinstance(value, list | tuple):
        return type(value)(_unwrap_device_arrays(element, allows_host_arrays) for element in value)
    if isinstance(value, np.ndarray) and not allows_host_arrays:
        raise TypeError(f"Unsupported type {type(value)}")
    return value.host_view if isinstance(value, ndarray) else value


def _wrap_device_arrays(value):
    if isinstance(value, list | tuple):
        return tuple(map(_wrap_device_arrays, value))
    if not isinstance(value, np.ndarray | np.generic):
        return value
    if not SIMULATOR.contains_address(np.asarray(value).ctypes.data) or not value.size:
        allocate = getattr(SIMULATOR.local, "allocator", None) or SIMULATOR.default_allocator
        result = ndarray(value.shape, value.dtype, allocate(value.nbytes))
        result.host_view[...] = value
        return result
    return ndarray.from_host_view(value)


def wrap_cupy_function(function, name=None, allows_host_arrays=False):
    """Wraps a NumPy function as a CuPy one. It drains the current stream, which is equivalent to running on it."""

    def call(*arguments, **options):
        SIMULATOR.library_calls.append((name, len(arguments), tuple(options)))
        with SIMULATOR.lock:
            SIMULATOR.streams[SIMULATOR.current_stream].drain()
            host_options = {key: _unwrap_device_arrays(value, allows_host_arrays) for key, value in options.items()}
            return _wrap_device_arrays(function(*_unwrap_device_arrays(arguments, allows_host_arrays), **host_options))

    return call


class ndarray(NDArrayOperatorsMixin):
    def __init__(self, shape, dtype=float, memptr=None):
        self.host_view = HOST.wrap(memptr.ptr, shape, np.dtype(dtype), memptr)
        self._device = memptr.device_id
        self._empty_address = memptr.ptr

    @classmethod
    def from_host_view(cls, array):
        result = cls.__new__(cls)
        result.host_view = array
        result._device = SIMULATOR.device
        result._empty_address = 0
        return result

    @property
    def data(self):
        return SimpleNamespace(ptr=self.host_view.ctypes.data if self.host_view.size else self._empty_address)

    def __getattr__(self, name):
        if name.startswith("_") or name == "static_value":
            raise AttributeError(name)
        attribute = getattr(self.host_view, name)
        if name in ("tolist", "item"):
            return getattr(self.get(), name)
        if callable(attribute):
            return wrap_cupy_function(attribute, f"ndarray.{name}")
        return wrap_cupy_function(lambda: attribute)() if isinstance(attribute, np.ndarray) else attribute

    def get(self):
        SIMULATOR.streams[SIMULATOR.current_stream].drain()
        return self.host_view.copy()

    def __array__(self, *arguments, **options):
        raise TypeError("Implicit conversion to a NumPy array is not allowed.")

    def __array_ufunc__(self, ufunc, method, *inputs, **options):
        return wrap_cupy_function(getattr(ufunc, method), ufunc.__name__)(*inputs, **options)

    def __array_function__(self, function, types, arguments, options):
        return wrap_cupy_function(function, function.__name__)(*arguments, **options)

    def __getitem__(self, index):
        return wrap_cupy_function(lambda array, key: array[key], allows_host_arrays=True)(self, index)

    def __setitem__(self, index, value):
        wrap_cupy_function(self.host_view.__setitem__)(index, value)

    def __len__(self):
        return len(self.host_view)

    def __iter__(self):
        return (self[index] for index in range(len(self)))

    def __bool__(self):
        return bool(self.get())

    def __int__(self):
        return int(self.get())

    def __float__(self):
        return float(self.get())

    def __format__(self, specification):
        return format(self.get(), specification)

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        return set_dlpack_device(self.host_view.__dlpack__(), *self.__dlpack_device__())

    def __dlpack_device__(self):
        return DLPACK_CUDA, self._device


def set_dlpack_device(capsule, device_type, device_id):
    """Overwrites the device of a `DLTensor`, which follows its 8-byte data pointer."""
    get_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    (ctypes.c_int32 * 2).from_address(get_capsule_pointer(capsule, b"dltensor") + 8)[:] = device_type, device_id
    return capsule


def from_dlpack(array):
    capsule = set_dlpack_device(array.__dlpack__(stream=1), 1, 0)
    read_only = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **request: capsule))
    writable = read_only.__array_interface__ | {"data": (read_only.ctypes.data, False)}
    return ndarray.from_host_view(np.asarray(SimpleNamespace(__array_interface__=writable, owner=read_only)))


class FakeCupyModule:
    """Wraps a NumPy module or ufunc as its CuPy counterpart."""

    def __init__(self, module, prefix=""):
        self._module = module
        self._prefix = prefix

    def __getattr__(self, name):
        attribute = getattr(self._module, name)
        path = self._prefix + name
        if name.startswith("__") or name == "errstate":
            raise AttributeError(name)
        if isinstance(attribute, np.ufunc | type(np)):
            return FakeCupyModule(attribute, f"{path}.")
        if isinstance(attribute, type) or not callable(attribute):
            return attribute
        return wrap_cupy_function(attribute, path, allows_host_arrays=name in ("asarray", "array"))

    def __call__(self, *arguments, **options):
        return wrap_cupy_function(self._module, self._prefix[:-1])(*arguments, **options)
