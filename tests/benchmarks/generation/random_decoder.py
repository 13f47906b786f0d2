"""Writes a 4-bit decoder with the operators of onnxruntime-genai's builder. Its weights are random bytes."""

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

BLOCK_SIZE = 32
MAX_POSITION_COUNT = 8192
_CONTRIB = "com.microsoft"
_NIBBLE_STANDARD_DEVIATION = 4.6
_RESIDUAL_GAIN = 0.25
"""Small updates keep the logits of two correct runtimes close."""


@dataclass(frozen=True)
class DecoderConfig:
    layer_count: int
    head_count: int
    kv_head_count: int
    head_size: int
    intermediate_size: int
    vocabulary_size: int
    expert_count: int = 0
    experts_per_token: int = 0

    @property
    def hidden_size(self):
        return self.head_count * self.head_size


class _DecoderBuilder:
    def __init__(self, config):
        self.config = config
        self.nodes = []
        self.initializers = []
        self._rng = np.random.default_rng(0)

    def add_constant(self, array):
        name = f"constant{len(self.initializers)}"
        self.initializers.append(numpy_helper.from_array(np.asarray(array), name))
        return name

    def add_node(self, op_type, *inputs, outputs=None, **attributes):
        """Returns the first output."""
        name = f"{op_type}{len(self.nodes)}"
        outputs = outputs or [name]
        self.nodes.append(helper.make_node(op_type, inputs, outputs, name, **attributes))
        return outputs[0]

    def add_weights(self, rows, k, gain=1.0, byte_dims=None):
        """The bytes and the scales of `[*rows, k]` weights. The scales are float16 values, as a checkpoint's give."""
        quantized = self._rng.integers(0, 256, (*rows, *(byte_dims or (k // BLOCK_SIZE, BLOCK_SIZE // 2))), np.uint8)
        scales = self._rng.standard_normal((*rows, k // BLOCK_SIZE), np.float32)
        scales *= gain / (_NIBBLE_STANDARD_DEVIATION * k**0.5)
        return self.add_constant(quantized), self.add_constant(scales.astype(np.float16).astype(np.float32))

    def add_projection(self, x, k, n, gain=1.0, weights=None, outputs=None):
        weights = weights or self.add_weights([n], k, gain)
        attributes = {"K": k, "N": n, "bits": 4, "block_size": BLOCK_SIZE, "accuracy_level": 4}
        return self.add_node("MatMulNBits", x, *weights, outputs=outputs, domain=_CONTRIB, **attributes)

    def add_norm_weight(self):
        return self.add_constant(self._rng.uniform(0.9, 1.1, self.config.hidden_size).astype(np.float32))

    def add_skip_norm(self, residual, update):
        """Returns the normalized sum, and the sum."""
        outputs = [f"{update}.norm", "", "", f"{update}.sum"]
        operands = (residual, update, self.add_norm_weight())
        self.add_node("SkipSimplifiedLayerNormalization", *operands, outputs=outputs, domain=_CONTRIB, epsilon=1e-5)
        return outputs[0], outputs[-1]

    def add_attention_operands(self):
        """The lengths and the rotary tables, which all layers share."""
        lengths = self.add_node("ReduceSum", "attention_mask", self.add_constant([1]), keepdims=0)
        last_indices = self.add_node("Sub", lengths, self.add_constant([1]))
        total_length = self.add_node("Gather", self.add_node("Shape", "attention_mask"), self.add_constant(1))
        frequencies = 10000.0 ** -np.linspace(0, 1, self.config.head_size // 2, endpoint=False)
        angles = np.outer(np.arange(MAX_POSITION_COUNT), frequencies)
        sizes = [self.add_node("Cast", size, to=TensorProto.INT32) for size in (last_indices, total_length)]
        return [*sizes, *(self.add_constant(np.float32(function(angles))) for function in (np.cos, np.sin))]

    def add_attention(self, x, layer, shared_operands):
        config = self.config
        head_counts = (config.head_count, config.kv_head_count, config.kv_head_count)
        attended = self.add_node(
            "GroupQueryAttention",
            *(self.add_projection(x, config.hidden_size, count * config.head_size) for count in head_counts),
            *_list_cache_names("past_key_values", [layer]),
            *shared_operands,
            outputs=[f"attention{layer}", *_list_cache_names("present", [layer])],
            domain=_CONTRIB,
            num_heads=config.head_count,
            kv_num_heads=config.kv_head_count,
            do_rotary=1,
        )
        return self.add_projection(attended, config.hidden_size, config.hidden_size, _RESIDUAL_GAIN)

    def add_feed_forward(self, x):
        hidden_size = self.config.hidden_size
        intermediate_size = self.config.intermediate_size
        gate = self.add_projection(x, hidden_size, intermediate_size)
        up = self.add_projection(x, hidden_size, intermediate_size)
        gated = self.add_node("Mul", self.add_node("Mul", gate, self.add_node("Sigmoid", gate)), up)
        return self.add_projection(gated, intermediate_size, hidden_size, _RESIDUAL_GAIN)

    def add_experts(self, x):
        config = self.config
        hidden_size = config.hidden_size
        intermediate_size = config.intermediate_size
        router_logits = self.add_projection(x, hidden_size, config.expert_count)
        fc1 = self.add_weights([config.expert_count, 2 * intermediate_size], hidden_size, 1.0, [hidden_size // 2])
        fc2_rows = [config.expert_count, hidden_size]
        fc2 = self.add_weights(fc2_rows, intermediate_size, _RESIDUAL_GAIN, [intermediate_size // 2])
        return self.add_node(
            "QMoE",
            x,
            self.add_node("Reshape", router_logits, self.add_constant([-1, config.expert_count])),
            *fc1,
            "",
            *fc2,
            domain=_CONTRIB,
            k=config.experts_per_token,
            activation_type="swiglu",
            swiglu_fusion=1,
            normalize_routing_weights=1,
            block_size=BLOCK_SIZE,
        )

    def add_decoder(self):
        """The embedding is tied to the output projection."""
        config = self.config
        hidden_size = config.hidden_size
        quantized, scales = self.add_weights([config.vocabulary_size], hidden_size, gain=hidden_size**0.5)
        table = self.add_node("Reshape", quantized, self.add_constant([config.vocabulary_size, hidden_size // 2]))
        operands = (table, "input_ids", scales)
        residual = self.add_node("GatherBlockQuantized", *operands, domain=_CONTRIB, bits=4, block_size=BLOCK_SIZE)
        x = self.add_node("SimplifiedLayerNormalization", residual, self.add_norm_weight(), epsilon=1e-5)
        shared_operands = self.add_attention_operands()
        for layer in range(config.layer_count):
            x, residual = self.add_skip_norm(residual, self.add_attention(x, layer, shared_operands))
            update = self.add_experts(x) if config.expert_count else self.add_feed_forward(x)
            x, residual = self.add_skip_norm(residual, update)
        self.add_projection(x, hidden_size, config.vocabulary_size, weights=(quantized, scales), outputs=["logits"])


def _list_cache_names(prefix, layers):
    return [f"{prefix}.{layer}.{kind}" for layer in layers for kind in ("key", "value")]


def write_random_decoder(path, config):
    builder = _DecoderBuilder(config)
    builder.add_decoder()

    def declare_caches(prefix, length):
        shape = ["batch_size", config.kv_head_count, length, config.head_size]
        names = _list_cache_names(prefix, range(config.layer_count))
        return [helper.make_tensor_value_info(name, TensorProto.FLOAT, shape) for name in names]

    inputs = [
        helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch_size", "sequence_length"]),
        helper.make_tensor_value_info("attention_mask", TensorProto.INT64, ["batch_size", "total_sequence_length"]),
        *declare_caches("past_key_values", "past_sequence_length"),
    ]
    logits_shape = ["batch_size", "sequence_length", config.vocabulary_size]
    outputs = [
        helper.make_tensor_value_info("logits", TensorProto.FLOAT, logits_shape),
        *declare_caches("present", "total_sequence_length"),
    ]
    graph = helper.make_graph(builder.nodes, "decoder", inputs, outputs, builder.initializers)
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid(_CONTRIB, 1)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")
