"""The FlatBuffers schema of a `.ort` file.

A field that ONNX also has bears ONNX's name, so that the encoder accepts an ONNX message in place of a record.
"""

from typing import Any

import numpy as np

from tenonrt.plugin import FlatBufferSchema

type Record = dict[str, Any]

TYPE_KINDS = {1: "tensor_type", 2: "sequence_type", 3: "map_type"}
"""The members of the format's one union, by the value of the field `kind` that comes before it."""
DIM_KINDS = {1: "dim_value", 2: "dim_param"}
ATTRIBUTE_FIELDS = dict(enumerate("f i s t g floats ints strings tensors graphs".split(), 1))

_STRUCT_DTYPES = {"edge": np.dtype([("node", "<u4"), ("output", "<i4"), ("input", "<i4")])}
_TABLE_SPECS = {
    "File": "version:text model:Model - resolver:Resolver",
    "Model": """ir_version:int64 opset_import:[Opset] producer_name:text producer_version:text domain:text
        model_version:int64 doc_string:text graph:Graph graph_doc_string:text metadata_props:[Entry]""",
    "Opset": "domain:text version:int64",
    "Entry": "key:text value:text",
    "Graph": """initializer:[Tensor] value_info:[Value] node:[Node] node_count:uint32 edges:[Edges] input:[text]
        output:[text] sparse_initializer:[Sparse]""",
    "Node": """name:text doc_string:text domain:text since_version:int32 index:uint32 op_type:text - - input:[text]
        output:[text] attribute:[Attribute] input_counts:[int32] implicit_inputs:[text]""",
    "Edges": "node:uint32 incoming:[edge] outgoing:[edge]",
    "Attribute": """name:text doc_string:text type:int32 f:float32 i:int64 s:bytes t:Tensor g:Graph floats:[float32]
        ints:[int64] strings:[bytes] tensors:[Tensor] graphs:[Graph]""",
    "Tensor": "name:text doc_string:text dims:[int64] data_type:int32 raw_data:[uint8] string_data:[bytes]",
    "Sparse": "values:Tensor indices:Tensor dims:[int64]",
    "Value": "name:text doc_string:text type:Type",
    "Type": "denotation:text kind:uint8 value:union",
    "tensor_type": "elem_type:int32 shape:Shape",
    "sequence_type": "elem_type:Type",
    "map_type": "key_type:int32 value_type:Type",
    "Shape": "dim:[Dim]",
    "Dim": "value:DimValue denotation:text",
    "DimValue": "kind:int8 dim_value:int64 dim_param:text",
    "Resolver": "operators:[Signature]",
    "Signature": "id:text variables:[Variable]",
    "Variable": "name:text arguments:[Argument]",
    "Argument": "is_output:int8 index:uint32",
}
SCHEMA = FlatBufferSchema(_TABLE_SPECS, _STRUCT_DTYPES, TYPE_KINDS)
