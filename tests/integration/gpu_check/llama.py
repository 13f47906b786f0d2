"""A Llama-style decoder with random weights, in the form that onnxruntime-genai's builder exports."""

import itertools
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

BLOCK_SIZE = 32
_POOL_SIZE = (1 << 22) + 9
"""Weights repeat a pool of this many random numbers, as drawing a billion of them takes too long."""


@dataclass(frozen=True)
class LlamaShape:
    """The defaults are those of Llama 3.2 1B, with an untied output projection."""

    layer_count: int = 16
    hidden_size: int = 2048
    intermediate_size: int = 8192
    head_count: int = 32
    kv_head_count: int = 8
    vocabulary_size: int = 128256
    max_length: int = 8192

    @property
    def head_size(self):
        return self.hidden_size // self.head_count

    @property
    def cache_suffixes(self):
        return [f"{layer}.{part}" for layer in range(self.layer_count) for part in ("key", "value")]


TINY = LlamaShape(2, 128, 256, 4, 2, 96, 256)


class _GraphBuilder:
    def __init__(self, dtype, bits):
        self.dtype = np.dtype(dtype)
        self.bits = bits
        self.nodes = []
        self.weights = {}
        self._generator = np.random.default_rng(0)
        self._normal_pool = self._generator.standard_normal(_POOL_SIZE, np.float32)
        self._byte_pool = self._generator.integers(0, 256, _POOL_SIZE, np.uint8)
        self._names = (f"t{index}" for index in itertools.count())

    def add_node(self, op_type, *inputs, outputs=None, domain="", **attributes):
        outputs = outputs or [next(self._names)]
        inputs = [x if isinstance(x, str) else self.add_weight(x) for x in inputs]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, outputs[0], domain=domain, **attributes))
        return outputs[0]

    def add_weight(self, array):
        name = next(self._names)
        self.weights[name] = array
        return name

    def generate_floats(self, shape, deviation, mean=0.0):
        return self._tile_pool((self._normal_pool * deviation + mean).astype(self.dtype), shape)

    def add_projection(self, x, depth, width, outputs=None):
        deviation = depth**-0.5
        if self.bits is None:
            return self.add_node("MatMul", x, self.generate_floats((depth, width), deviation), outputs=outputs)
        block_count = depth // BLOCK_SIZE
        packed = self._tile_pool(self._byte_pool, (width, block_count, BLOCK_SIZE * self.bits // 8))
        scales = self.generate_floats((width, block_count), deviation * 12**0.5 / 2**self.bits)
        attributes = {"K": depth, "N": width, "bits": self.bits, "block_size": BLOCK_SIZE}
        return self.add_node("MatMulNBits", x, packed, scales, outputs=outputs, domain="com.microsoft", **attributes)

    def add_residual_norm(self, residual, update, size):
        """Returns the normalized sum and the sum."""
        outputs = [next(self._names), "", "", next(self._names)]
        gain = self.generate_floats((size,), 0.1, 1)
        op_type = "SkipSimplifiedLayerNormalization"
        self.add_node(op_type, residual, update, gain, outputs=outputs, domain="com.microsoft", epsilon=1e-5)
        return outputs[0], outputs[3]

    def _tile_pool(self, pool, shape):
        return np.resize(np.roll(pool, self._generator.integers(_POOL_SIZE)), shape)


def write_llama(path, shape, dtype, bits=None, **attention_attributes):
    """Saves the model with its weights beside it. With `bits`, each projection is a MatMulNBits."""
    builder = _GraphBuilder(dtype, bits)
    add_node = builder.add_node
    hidden_size = shape.hidden_size
    token_counts = add_node("ReduceSum", "attention_mask", np.array([1]), keepdims=0)
    last_indices = add_node("Cast", add_node("Sub", token_counts, np.array([1])), to=onnx.TensorProto.INT32)
    mask_length = add_node("Gather", add_node("Shape", "attention_mask"), np.array(1))
    total_length = add_node("Cast", mask_length, to=onnx.TensorProto.INT32)
    angles = np.outer(np.arange(shape.max_length), 5e5 ** -np.linspace(0, 1, shape.head_size // 2, endpoint=False))
    rotary_tables = [builder.add_weight(function(angles).astype(dtype)) for function in (np.cos, np.sin)]

    residual = add_node("Gather", builder.generate_floats((shape.vocabulary_size, hidden_size), 1), "input_ids")
    x = add_node(
        "SimplifiedLayerNormalization", residual, builder.generate_floats((hidden_size,), 0.1, 1), epsilon=1e-5
    )
    kv_size = shape.kv_head_count * shape.head_size
    for layer in range(shape.layer_count):
        suffixes = shape.cache_suffixes[2 * layer : 2 * layer + 2]
        attended = add_node(
            "GroupQueryAttention",
            *(builder.add_projection(x, hidden_size, width) for width in (hidden_size, kv_size, kv_size)),
            *(f"past.{suffix}" for suffix in suffixes),
            last_indices,
            total_length,
            *rotary_tables,
            outputs=[f"attended.{layer}", *(f"present.{suffix}" for suffix in suffixes)],
            domain="com.microsoft",
            num_heads=shape.head_count,
            kv_num_heads=shape.kv_head_count,
            do_rotary=1,
            **attention_attributes,
        )
        update = builder.add_projection(attended, hidden_size, hidden_size)
        x, residual = builder.add_residual_norm(residual, update, hidden_size)
        gate, up = (builder.add_projection(x, hidden_size, shape.intermediate_size) for _ in range(2))
        gated = add_node("Mul", add_node("Mul", gate, add_node("Sigmoid", gate)), up)
        update = builder.add_projection(gated, shape.intermediate_size, hidden_size)
        x, residual = builder.add_residual_norm(residual, update, hidden_size)
    builder.add_projection(x, hidden_size, shape.vocabulary_size, ["logits"])
    _save_model(path, shape, builder)
    return path


def _save_model(path, shape, builder):
    make_value_info = helper.make_tensor_value_info
    element_type = helper.np_dtype_to_tensor_dtype(builder.dtype)

    def make_cache_value_infos(prefix):
        dims = ["batch", shape.kv_head_count, f"{prefix}_length", shape.head_size]
        return [make_value_info(f"{prefix}.{suffix}", element_type, dims) for suffix in shape.cache_suffixes]

    inputs = [
        make_value_info("input_ids", onnx.TensorProto.INT64, ["batch", "length"]),
        make_value_info("attention_mask", onnx.TensorProto.INT64, ["batch", "total_length"]),
        *make_cache_value_infos("past"),
    ]
    outputs = [
        make_value_info("logits", element_type, ["batch", "length", shape.vocabulary_size]),
        *make_cache_value_infos("present"),
    ]
    with path.with_suffix(".data").open("wb") as data_file:
        initializers = [_write_weight(name, array, data_file) for name, array in builder.weights.items()]
    graph = helper.make_graph(builder.nodes, "llama", inputs, outputs, initializers)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets, ir_version=10), path)


def _write_weight(name, array, data_file):
    if array.nbytes < 1024:
        return numpy_helper.from_array(array, name)
    tensor = onnx.TensorProto(name=name, dims=array.shape, data_type=helper.np_dtype_to_tensor_dtype(array.dtype))
    tensor.data_location = onnx.TensorProto.EXTERNAL
    entries = {"location": data_file.name.rpartition("/")[2], "offset": data_file.tell(), "length": array.nbytes}
    for key, value in entries.items():
        tensor.external_data.add(key=key, value=str(value))
    data_file.write(array.view(np.uint8))
    return tensor


class BoundDecoder:
    """Decodes with each layer's past and present bound to one buffer of `capacity` slots on `device`."""

    def __init__(self, library, session, shape, dtype, capacity, *, batch_size=1, device="cuda"):
        self.binding = session.io_binding()
        self._library = library
        self._device = device
        self._logits = np.empty((batch_size, 0, shape.vocabulary_size), dtype)
        self._values = {}
        self.caches = []
        # NaN simulates uninitialized memory, which must never affect a result.
        stale = np.full((batch_size, shape.kv_head_count, capacity, shape.head_size), np.nan, dtype)
        self._set_value("logits", self._logits, self.binding.bind_ortvalue_output)
        for suffix in shape.cache_suffixes:
            self.caches.append(library.OrtValue.ortvalue_from_numpy(stale.copy(), device, 0))
            self.binding.bind_ortvalue_input(f"past.{suffix}", self.caches[-1])
            self.binding.bind_ortvalue_output(f"present.{suffix}", self.caches[-1])

    def set_inputs(self, input_ids, attention_mask):
        """An input of the same shape as before is updated in place, and any other is bound anew."""
        self._set_value("input_ids", input_ids, self.binding.bind_ortvalue_input)
        self._set_value("attention_mask", attention_mask, self.binding.bind_ortvalue_input)
        if self._logits.shape[:2] != input_ids.shape:
            self._logits = np.empty((*input_ids.shape, self._logits.shape[2]), self._logits.dtype)
            self._set_value("logits", self._logits, self.binding.bind_ortvalue_output)

    def get_logits(self):
        return self._values["logits"].numpy().copy()

    def _set_value(self, name, array, bind):
        if name in self._values and self._values[name].shape() == list(array.shape):
            self._values[name].update_inplace(array)
        else:
            self._values[name] = self._library.OrtValue.ortvalue_from_numpy(array.copy(), self._device, 0)
            bind(name, self._values[name])
