"""A device that lives in host memory, but that the host cannot read by accident."""

import numpy as np

from tenonrt.plugin import HOST, DeviceKind, Memory, OrtArenaCfg, ProviderFactory
from tests.support.models import RecordingProvider

DLPACK_TYPE = 12


class RemoteTensor:
    def __init__(self, array):
        self.array = array
        self.shape = array.shape
        self.dtype = array.dtype
        self.flags = array.flags

    def __dlpack__(self, **request):
        return self.array.__dlpack__(**request)

    def __dlpack_device__(self):
        return DLPACK_TYPE, 0


class SecondDevice:
    arena_config = OrtArenaCfg({})
    allocate = HOST.allocate

    def __init__(self, number=0):
        self.memory = Memory("second", number)
        self.transfers = []

    def empty(self, shape, dtype):
        return RemoteTensor(np.empty(shape, dtype))

    def upload(self, value):
        self.transfers.append("up")
        return RemoteTensor(value.copy())

    def download(self, value):
        self.transfers.append("down")
        return value.array.copy()

    def copy(self, target, source):
        self.transfers.append("copy")
        target.array[...] = source.array

    def wrap(self, *arguments):
        return RemoteTensor(HOST.wrap(*arguments))

    def address(self, tensor):
        return tensor.array.ctypes.data

    def from_dlpack(self, source):
        return RemoteTensor(np.from_dlpack(source))

    def synchronize(self):
        self.transfers.append("wait")


class RemoteProvider(RecordingProvider):
    def compile(self, part):
        run = super().compile(part)

        def on_device(inputs, call):
            buffers = [call.output(index) for index in range(len(part.outputs))]
            for buffer, result in zip(buffers, run([x.array for x in inputs], call)):
                buffer.array[...] = result
            return buffers

        return on_device

    def factory(self, name):
        kind = DeviceKind("second", lambda number: self.device, DLPACK_TYPE)
        return ProviderFactory(name, lambda settings: self, devices=[kind])
