"""Decorators and input types for this domain. onnx has no schemas for it, so a function's signature is its schema."""

from collections.abc import Sequence
from functools import partial
from typing import Annotated

from onnx_ir import Value

from tenonrt.plugin import Array, operator
from tenonrt.plugin import Formal as Formal

DOMAIN = "com.microsoft"
INTERNAL_DOMAIN = "tenonrt.contrib"
"""The domain of the operators that expansions use where standard ones are inefficient or insufficient."""
FLOATS = "float32 float16 bfloat16 float64"
Float = Annotated[Value, Formal(FLOATS, "T")]
OptionalFloat = Annotated[Value | None, Formal(FLOATS, "T", optional=True)]
NARROW_FLOATS = "float32 float16 bfloat16"
NarrowFloat = Annotated[Value, Formal(NARROW_FLOATS, "T")]
OptionalNarrowFloat = Annotated[Value | None, Formal(NARROW_FLOATS, "T", optional=True)]
Float32 = Annotated[Value, Formal("float32")]
OptionalFloat32 = Annotated[Value | None, Formal("float32", optional=True)]
FloatArray = Annotated[Array, Formal(NARROW_FLOATS, "T")]
OptionalFloatArray = Annotated[Array, Formal(NARROW_FLOATS, "T", optional=True)]
Int64 = Annotated[Value, Formal("int64")]
OptionalInt64 = Annotated[Value | None, Formal("int64", optional=True)]
Int32 = Annotated[Value, Formal("int32")]
OptionalInt32 = Annotated[Value | None, Formal("int32", optional=True)]
OptionalInts = Sequence[int] | None

expansion = partial(operator, domain=DOMAIN, outputs=1)
array_operator = partial(expansion, prepare=dict)
"""Registers an array function, which receives all the node's attributes as `prepared`."""
internal_operator = partial(operator, domain=INTERNAL_DOMAIN, arithmetic=False)
