"""A fake of the cuDNN frontend subset in use. Axes are [batch, channel, *spatial], or [b, h, s, d] for attention."""

from enum import Enum

import ml_dtypes
import numpy as np

from tests.support.simulated_gpu.simulator import SIMULATOR, view_device_memory

data_type = Enum("data_type", "FLOAT HALF BFLOAT16")
heur_mode = Enum("heur_mode", "A FALLBACK")
numerical_note = Enum("numerical_note", "TENSOR_CORE DOWN_CONVERT_INPUTS REDUCED_PRECISION_REDUCTION NONDETERMINISTIC")
_DTYPES = {data_type.FLOAT: np.float32, data_type.HALF: np.float16, data_type.BFLOAT16: ml_dtypes.bfloat16}
_streams = []


class cudnnGraphNotSupportedError(Exception):
    pass


def backend_version():
    return 92000


def create_handle():
    _streams.append(0)
    return len(_streams)


def set_stream(handle, stream):
    _streams[handle - 1] = stream


class tensor:
    def __init__(self, compute):
        self._compute = compute

    def set_output(self, arg0):
        return self

    def set_dim(self, arg0):
        self._dim = arg0
        return self

    def set_stride(self, arg0):
        self._stride = arg0
        return self

    def set_uid(self, arg0):
        self._uid = arg0
        return self

    def _view(self, pointers, dtype):
        assert pointers[self._uid] % 16 == 0 and min(*self._dim, *self._stride) > 0
        return view_device_memory(pointers[self._uid], dtype, self._dim, self._stride)


class pygraph:
    def __init__(self, *, io_data_type, intermediate_data_type, compute_data_type, handle):
        assert intermediate_data_type == compute_data_type == data_type.FLOAT
        self._dtype = _DTYPES[io_data_type]
        self._operations = []
        self._built_plans = set()

    def tensor(self, dim, stride, data_type, *, uid):
        input_tensor = tensor(lambda pointers: input_tensor._view(pointers, _DTYPES[data_type]).astype(np.float32))
        return input_tensor.set_dim(dim).set_stride(stride).set_uid(uid)

    def _add_node(self, name, function, *operands):
        self._operations.append(name)
        self._output = tensor(lambda pointers: function(*(x._compute(pointers) for x in operands)))
        return self._output

    def conv_fprop(self, image, weight, padding, stride, dilation):
        assert len(image._dim) - 2 == len(padding) in (2, 3) and image._stride[1] == weight._stride[1] == 1
        return self._add_node("convolution", lambda x, w: _convolve(x, w, padding, stride, dilation), image, weight)

    def add(self, a, b):
        return self._add_node("add", np.add, a, b)

    def relu(self, input):
        return self._add_node("relu", lambda x: np.maximum(x, 0), input)

    def sdpa(self, q, k, v, *, attn_scale, generate_stats):
        assert self._dtype != np.float32 and not generate_stats and {x._stride[3] for x in (q, k, v)} == {1}

        def attend(q, k, v):
            scores = q @ k.swapaxes(2, 3) * attn_scale
            weights = np.exp(scores - scores.max(3, keepdims=True))
            return weights / weights.sum(3, keepdims=True) @ v

        return self._add_node("attention", attend, q, k, v), None

    def validate(self):
        assert self._output._uid

    def build_operation_graph(self):
        self._notes = []

    def create_execution_plans(self, arg0):
        assert arg0

    def deselect_numeric_notes(self, arg0):
        self._notes += [note.name for note in arg0]

    def deselect_workspace_greater_than(self, arg0):
        self._workspace = arg0

    def check_support(self):
        if any(map(SIMULATOR.is_unsupported, self._operations)):
            raise cudnnGraphNotSupportedError

    def get_execution_plan_count(self):
        return len(SIMULATOR.algorithm_costs)

    def build_plan_at_index(self, index):
        self._built_plans.add(index)

    def get_workspace_size_plan_at_index(self, index):
        return self._workspace >> 10

    def execute_plan_at_index(self, tensor_to_device_buffer, workspace, index, handle=None):
        assert index in self._built_plans and SIMULATOR.contains_address(workspace + (self._workspace >> 10) - 1)
        y = self._output._view(tensor_to_device_buffer, self._dtype)

        @np.errstate(all="ignore")
        def compute_output():
            result = self._output._compute(tensor_to_device_buffer)
            assert result.shape == y.shape
            y[...] = result

        detail = {
            "operations": self._operations,
            "dtype": y.dtype.name,
            "excluded_notes": self._notes,
            "algorithm": index,
        }
        SIMULATOR.submit(
            _streams[handle - 1], self._operations[0], detail, lambda: SIMULATOR.run_algorithm(index, compute_output)
        )


def _convolve(x, w, padding, stride, dilation):
    """Accumulates one grouped matrix multiplication for each filter tap."""
    x = np.pad(x, [(0, 0), (0, 0), *zip(padding, padding)])
    group_count = x.shape[1] // w.shape[1]
    output_shape = (np.array(x.shape[2:]) - (np.array(w.shape[2:]) - 1) * dilation - 1) // stride + 1
    y = np.zeros((group_count, len(w) // group_count, len(x) * output_shape.prod()), np.float32)
    for tap in np.ndindex(w.shape[2:]):
        starts = np.multiply(tap, dilation)
        slices = [slice(start, start + size * step, step) for start, size, step in zip(starts, output_shape, stride)]
        pixels = x[:, :, *slices].swapaxes(0, 1).reshape(group_count, w.shape[1], -1)
        y += w[:, :, *tap].reshape(group_count, -1, w.shape[1]) @ pixels
    return y.reshape(len(w), len(x), *output_shape).swapaxes(0, 1)
