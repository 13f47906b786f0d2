"""The exception classes. They have onnxruntime's names and, as there, do not derive from `RuntimeError`.

onnxruntime classifies some errors differently. Each `Ort` class is a base of every error for which onnxruntime may
raise the class of that name, and `tenonrt_compat` exports it under that name. They are separate from tenonrt's own
classes, so that `except tenonrt.Fail` catches no `InvalidArgument` or `InvalidGraph`.
"""

from functools import cache


class Error(Exception):
    """The base of every error that tenonrt raises about a model, a feed or a plugin."""


class OrtFail(Error):
    """onnxruntime may raise `Fail` for this error."""


class OrtInvalidArgument(Error):
    """onnxruntime may raise `InvalidArgument` for this error."""


class OrtInvalidGraph(Error):
    """onnxruntime may raise `InvalidGraph` for this error."""


class Fail(OrtFail):
    """A failure that no other class describes."""


class InvalidArgument(OrtInvalidArgument):
    """A feed, an option or an operand has an invalid value."""


class InvalidOperand(InvalidArgument, OrtFail):
    """A node's operands have shapes or values for which its operator is not defined."""


class GraphRequired(InvalidArgument):
    """A deserialized executable cannot handle its inputs. The session repeats the run on plans built from the graph."""


class InvalidGraph(OrtInvalidGraph, OrtFail):
    """The model can be parsed, but violates the ONNX specification."""


class UndefinedValue(InvalidGraph, OrtInvalidArgument):
    """The graph uses a value that nothing defines."""


class InvalidProtobuf(Error):
    """The file is not a model, or is corrupt."""


class EmptyModel(InvalidProtobuf, OrtInvalidArgument):
    """The file parses, but has no graph."""


class NoSuchFile(Error):
    """The model or one of its data files cannot be opened."""


class NotImplemented(Error):
    """The model is valid, but nothing installed can run it."""


class UndefinedOperator(NotImplemented, OrtFail, OrtInvalidGraph):
    """A node's operator has neither a schema nor a definition."""


class RuntimeException(Error):
    """A kernel failed while it ran."""


class EPFail(Error):
    """An execution provider could not start or compile."""


class CompileError(EPFail):
    """A provider could not generate code for nodes that it claimed. The session then uses a fallback for them."""


class BindingError(InvalidArgument, RuntimeError):
    """A value or a bound buffer is invalid. It is also a `RuntimeError`, which is what onnxruntime raises."""


class Unknown(Exception):
    """Code needs something that is known only at run time, such as the elements of a traced array."""


def to_runtime_error(error: Error) -> Error:
    """Converts `error` to a subclass of its class that also derives from `RuntimeError`."""
    if isinstance(error, RuntimeError):
        return error
    error_class: type = type(error)
    return _make_runtime_error_class(error_class)(*error.args)


@cache
def _make_runtime_error_class(error_class: type) -> type[Error]:
    if issubclass(error_class, InvalidArgument):
        return BindingError
    return type(error_class.__name__, (error_class, RuntimeError), {"__module__": __name__})


def quote_op_type(op_type: str) -> str:
    """Formats `op_type` for a message. A model's function may have any name, so a non-identifier is quoted."""
    return op_type if op_type.isidentifier() else repr(op_type)


def make_out_of_memory_error(error: MemoryError) -> Fail:
    return Fail(f"There is not enough memory for this run: {error}")
