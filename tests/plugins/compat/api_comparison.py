"""Compares the public names and signatures of onnxruntime with those of tenonrt_compat."""

import inspect
import pkgutil
import re
from importlib import import_module, util

COMPAT_PACKAGE = "tenonrt_compat.site.onnxruntime"
MODULES = ["", "capi._pybind_state", "capi.onnxruntime_pybind11_state", "backend", "datasets"]
TORCH_MODULES = ["transformers.io_binding_helper"]
_MISSING = object()


def find_api_gaps(modules):
    """What onnxruntime has and tenonrt lacks: a module, a name, `Class.member`, or `function(parameter)`."""
    gaps = (
        set(_find_missing_modules(""))
        | set(_find_missing_modules(".capi"))
        | set(_find_missing_modules(".transformers"))
    )
    for module in modules:
        reference, actual = (import_module(f"{root}.{module}".rstrip(".")) for root in ("onnxruntime", COMPAT_PACKAGE))
        for name, member in vars(reference).items():
            if (
                not name.startswith("_")
                and _is_defined_by_onnxruntime(member)
                and not _is_public_elsewhere(module, name)
            ):
                gaps.update(_compare_objects(name, member, getattr(actual, name, _MISSING)))
    return gaps


def _find_missing_modules(package):
    for module in pkgutil.iter_modules(import_module(f"onnxruntime{package}").__path__):
        if not module.name.startswith("lib") and util.find_spec(f"{COMPAT_PACKAGE}{package}.{module.name}") is None:
            yield f"onnxruntime{package}.{module.name}"


def _is_defined_by_onnxruntime(member):
    """False for an object that the module only imports for its own use."""
    if inspect.ismodule(member):
        return not hasattr(member, "__path__") and member.__name__.startswith("onnxruntime.capi.onnxruntime_pybind")
    return getattr(member, "__module__", "onnxruntime").startswith("onnxruntime")


def _is_public_elsewhere(module, name):
    """These classes are compared only in their public form, which wraps the extension module's class."""
    return module != "" and name in ("AdapterFormat", "InferenceSession", "OrtValue", "RunOptions", "SparseTensor")


def _compare_objects(name, reference, actual):
    if actual is _MISSING:
        yield name
    elif inspect.isclass(reference) and not issubclass(reference, Exception):
        for member in dir(reference):
            if not member.startswith("_") and not hasattr(int, member) and member not in ("name", "value"):
                yield from _compare_objects(f"{name}.{member}", getattr(reference, member), _get_member(actual, member))
        if not hasattr(reference, "__members__"):
            yield from _compare_signatures(name, reference.__init__, actual)
    elif inspect.isroutine(reference):
        yield from _compare_signatures(name, reference, actual)
    elif hasattr(type(reference), "__members__") and getattr(reference, "value", None) != getattr(
        actual, "value", actual
    ):
        yield f"{name} = {reference.value}"


def _get_member(owner, name):
    declared = any(name in getattr(base, "__annotations__", {}) for base in owner.__mro__)
    return getattr(owner, name, None if declared else _MISSING)


def _compare_signatures(name, reference, actual):
    """Each call that onnxruntime accepts must bind to `actual`, by position and by keyword."""
    if not callable(actual):
        yield f"{name}()"
        return
    signature = inspect.signature(actual)
    parameters = [parameter for parameter in signature.parameters.values() if parameter.name != "self"]
    signature = signature.replace(parameters=parameters)
    positional_names = [parameter.name for parameter in parameters if _is_positional(parameter)]
    for overload in _get_overloads(reference):
        required = [
            parameter for parameter in overload if parameter.default is parameter.empty and _is_positional(parameter)
        ]
        if not _can_bind(signature.bind, *required):
            yield f"{name}({', '.join(parameter.name for parameter in required)})"
        for index, parameter in enumerate(overload):
            if parameter.kind not in (parameter.KEYWORD_ONLY, parameter.POSITIONAL_OR_KEYWORD):
                continue
            is_misplaced = _is_positional(parameter) and positional_names[index : index + 1] != [parameter.name]
            if is_misplaced or not _can_bind(signature.bind_partial, **{parameter.name: None}):
                yield f"{name}({parameter.name}=)"


def _is_positional(parameter):
    return parameter.kind <= parameter.POSITIONAL_OR_KEYWORD


def _can_bind(bind, *arguments, **keywords):
    try:
        return bind(*arguments, **keywords) is not None
    except TypeError:
        return False


def _get_overloads(function):
    if inspect.isfunction(function) or (inspect.ismethod(function) and inspect.isfunction(function.__func__)):
        overloads = [list(inspect.signature(function).parameters.values())]
    else:  # pybind11 writes each overload into the docstring, and calls a parameter with no name arg0.
        lines = re.findall(r"^(?:\d+\. )?\w+\((.*)\) -> ", function.__doc__ or "", re.MULTILINE)
        overloads = [list(_parse_pybind_signature(line)) for line in lines]
    return [[parameter for parameter in overload if parameter.name != "self"] for overload in overloads]


def _parse_pybind_signature(line):
    replacement_count = 1
    while replacement_count:  # Brackets may hold commas, so they are removed from the inside out.
        line, replacement_count = re.subn(r"\[[^][]*\]|<[^<>]*>|\([^()]*\)", "_", line)
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    for declaration in filter(None, line.split(", ")):
        name = declaration.partition(":")[0]
        if name == "*":
            kind = inspect.Parameter.KEYWORD_ONLY
        elif name.isidentifier():
            default = None if " = " in declaration else inspect.Parameter.empty
            unnamed = re.fullmatch(r"arg\d+", name)
            yield inspect.Parameter(name, inspect.Parameter.POSITIONAL_ONLY if unnamed else kind, default=default)
