"""A case of the sweep: one node and its operands."""

import copy
from dataclasses import dataclass
from types import MappingProxyType

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.benchmarks.sweep.operands import Operand, SparseMatrix, draw_floats

CONTRIB_DOMAIN = "com.microsoft"
ML_DOMAIN = "ai.onnx.ml"
_DEFAULT_OPSETS = {"": 24, CONTRIB_DOMAIN: 1, ML_DOMAIN: 3}


@dataclass(frozen=True)
class Size:
    name: str
    batch: int
    channels: int
    side: int
    """The height and width of an image."""
    tokens: int
    """The sequence length of attention and recurrent layers."""
    hidden: int
    """The width of a transformer, which is a multiple of 64."""
    samples: int
    """The rows of a table, or the number of strings."""

    @property
    def pixels(self):
        return self.side**2

    @property
    def image_shape(self):
        return self.batch, self.channels, self.side, self.side

    @property
    def rows_shape(self):
        return self.batch, self.pixels, self.channels

    @property
    def image(self):
        return draw_floats(*self.image_shape)

    @property
    def rows(self):
        return draw_floats(*self.rows_shape)


SIZES = {
    "small": Size("small", batch=1, channels=32, side=6, tokens=4, hidden=64, samples=1),
    "large": Size("large", batch=2, channels=96, side=56, tokens=128, hidden=512, samples=2000),
}


class Case:
    """`Case("Gather", draw_floats(9, 4), [0, 2], axis=0)`. Another domain is a prefix, as in `"ai.onnx.ml.Scaler"`.

    An operand is an `Operand`, None for an omitted input, or the value of an initializer, whose Python floats become
    float32. An attribute may be an `Operand` too.
    """

    variant = ""
    """Distinguishes several cases of one operator."""
    node_input_count = None
    """If set, only the node's subgraphs read the later operands, which are named by index, as in `input1`."""
    output_count = 1
    shared_buffers = MappingProxyType({})
    """Maps an output's name to the input whose buffer it must be bound to. The case then runs through a binding."""
    opsets = MappingProxyType({})
    """The version of each domain that needs another than the default."""
    tolerance = None
    """The limit of the relative L2 error. By default floats have 1e-4, and all other dtypes must be equal."""
    is_random = False
    """If true, only the types of the outputs are compared."""

    def __init__(self, operator, /, *operands, **attributes):
        self.domain, _, self.op_type = operator.rpartition(".")
        self.operands = operands
        self.attributes = attributes

    @property
    def name(self):
        operator = f"{self.domain}.{self.op_type}" if self.domain else self.op_type
        return f"{operator}:{self.variant}" if self.variant else operator

    def replace(self, **fields):
        result = copy.copy(self)
        vars(result).update(fields)
        return result

    def at_opset(self, version, domain=""):
        return self.replace(opsets={domain: version})

    def build_model(self):
        """Returns the model and its feeds."""
        rng = np.random.default_rng(0)
        input_names = ["" if operand is None else f"input{index}" for index, operand in enumerate(self.operands)]
        feeds = {}
        initializers = []
        for name, operand in zip(input_names, self.operands):
            if isinstance(operand, Operand) and operand.is_feed:
                feeds[name] = operand.generate(rng)
            elif name:
                initializers.append(numpy_helper.from_array(_generate_array(operand, rng), name))
        attributes = {name: _generate_attribute(value, rng) for name, value in self.attributes.items()}
        output_names = [f"y{index}" for index in range(self.output_count)]
        node_inputs = input_names[: self.node_input_count]
        node = helper.make_node(self.op_type, node_inputs, output_names, domain=self.domain, **attributes)
        inputs = [helper.make_value_info(name, _infer_type(value)) for name, value in feeds.items()]
        outputs = [onnx.ValueInfoProto(name=name) for name in output_names]
        graph = helper.make_graph([node], self.op_type, inputs, outputs, initializers)
        versions = {**_DEFAULT_OPSETS, **self.opsets}
        opsets = [helper.make_opsetid(domain, version) for domain, version in versions.items()]
        return helper.make_model(graph, ir_version=10, opset_imports=opsets), feeds


def make_contrib_case(op_type, /, *operands, **attributes):
    return Case(f"{CONTRIB_DOMAIN}.{op_type}", *operands, **attributes)


def _generate_array(operand, rng):
    array = np.asarray(operand.generate(rng) if isinstance(operand, Operand) else operand)
    return array.astype(np.float32) if array.dtype == np.float64 else array


def _generate_attribute(attribute, rng):
    value = attribute.generate(rng) if isinstance(attribute, Operand) else attribute
    return value.tolist() if isinstance(value, np.ndarray) else value


def _infer_type(value):
    if isinstance(value, SparseMatrix):
        return helper.make_sparse_tensor_type_proto(onnx.TensorProto.FLOAT, value.shape)
    if isinstance(value, list):
        return helper.make_sequence_type_proto(_infer_type(value[0]))
    if isinstance(value, dict):
        key_type = onnx.TensorProto.STRING if isinstance(next(iter(value)), str) else onnx.TensorProto.INT64
        return helper.make_map_type_proto(key_type, helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, []))
    return helper.make_tensor_type_proto(helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
