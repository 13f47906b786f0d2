"""Generates docs/operators.md from the ONNX schemas, the registered operators and the CPU provider's claims."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import onnx
from onnx.defs import OpSchema

from tenonrt._plugins import registry
from tenonrt.plugin import DType
from tenonrt_testing.claims import is_claimed, start_provider
from tenonrt_testing.known_failures import KNOWN_FAILURES
from tenonrt_testing.node_cases import CPU, node_cases
from tenonrt_testing.operands import is_float
from tenonrt_testing.sample import Sample
from tenonrt_testing.samples import get_samples_by_operator
from tenonrt_testing.variants import generate_variants, get_allowed_dtypes, get_schema_history

_PROBED_SAMPLE_COUNT = 8
_DTYPE_GROUPS = {
    "floats": {"float16", "bfloat16", "float32", "float64"},
    "float8s": {"float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"},
    "integers": {f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
    "complex": {"complex64", "complex128"},
    "string": {"object"},
}
_INTRODUCTION = """\
# Operators

`python -m tenonrt_testing page > docs/operators.md` generates this page, here for onnx {version}.
[Testing](testing.md) describes how the operators are checked. The tables group operators by supported dtypes.

- **Operators** are followed by their versions from opset 7 on: `Add 7/13/14` has three. Older models go through onnx's
  version converter.
- **Reference** lists the dtypes of the first input at the newest version. `ReferenceExecutionProvider` runs them all.
- **Compiled** lists the dtypes for which `CPUExecutionProvider` claims one of the operator's first {sample_count} test
  samples, with every other input constant. Other nodes fall back to the reference provider, with the reason logged at
  severity 1. "All" means every reference dtype, and "not probed" that the operator has no samples.
- Gradient computes first derivatives through any operator that can be compiled, but not through control flow.

`floats` are float16, bfloat16, float32 and float64. `integers` are those of 8 to 64 bits, signed and unsigned.
`float8s` are the four E4M3 and E5M2 types.

## Beyond the specification

Real models contain these cases, so they run with onnxruntime's results.

| Operator | Behaviour |
| --- | --- |
| Affine, Crop, DynamicSlice, ImageScaler, ParametricSoftplus, Scale, ScaledTanh | They run at any opset. |
| AveragePool, LpPool, MaxPool | An input shorter than the kernel gives one partial window or none. |
| Resize, Upsample | The product of a size and a scale is rounded to float32 before it is truncated. |
| STFT | A signal of rank 2 is real. The transform runs in float64, so that low-energy bins do not cancel to 0. |
| STFT | A negative real bin gets an imaginary part of 2⁻⁶⁰ times its magnitude, so that an exported `atan2` gives +π. |
"""


class _Support(NamedTuple):
    """The "Reference" and "Compiled" cells of a table row."""

    reference: str
    compiled: str


def generate_operator_page() -> str:
    introduction = _INTRODUCTION.format(version=onnx.__version__, sample_count=_PROBED_SAMPLE_COUNT)
    domains = sorted({domain for domain, _ in get_schema_history()})
    domain_sections = [_generate_domain_section(domain) for domain in domains]
    return "\n".join([introduction, _generate_node_case_section(), *domain_sections, _generate_contrib_section()])


def _generate_node_case_section() -> str:
    names_by_reason = defaultdict[str, list[str]](list)
    for name, reason in KNOWN_FAILURES.items():
        names_by_reason[reason].append(f"`{name}`")
    rows = [[", ".join(names), reason] for reason, names in names_by_reason.items()]
    case_count = len(node_cases())
    passed_count = case_count - len(KNOWN_FAILURES)
    return (
        "## ONNX's node cases\n\n"
        f"Both providers pass {passed_count:,} of the {case_count:,} cases that onnx generates. "
        "`python -m tenonrt_testing shares` runs\n"
        "them, and also reports the CPU provider's pass rate with fallback disabled. These cases fail:\n\n"
    ) + _format_table(["Cases", "Reason"], rows)


def _generate_domain_section(domain: str) -> str:
    labels_by_support = defaultdict[_Support, list[str]](list)
    for (schema_domain, op_type), history in sorted(get_schema_history().items()):
        if schema_domain != domain:
            continue
        schemas = _get_supported_schemas(history)
        if schemas:
            versions = "/".join(str(schema.since_version) for schema in reversed(schemas))
            labels_by_support[_probe_support(schemas[0])].append(f"{op_type} {versions}")
        else:
            labels_by_support[_Support("not supported", "")].append(op_type)
    rows = [[", ".join(labels), *support] for support, labels in sorted(labels_by_support.items())]
    return f"## {domain or 'ai.onnx'}\n\n" + _format_table(["Operators", "Reference", "Compiled"], rows)


def _generate_contrib_section() -> str:
    first_samples: dict[str, Sample] = {}
    for sample in _get_valid_samples():
        if (sample.domain, sample.op_type) not in get_schema_history():
            first_samples.setdefault(sample.op_type, sample)
    compiled = [op_type for op_type, sample in sorted(first_samples.items()) if _find_compiled_dtypes([sample])]
    not_compiled = sorted(first_samples.keys() - compiled)
    return (
        "## com.microsoft\n\n[Contrib operators](contrib-operators.md) lists their supported forms and limits.\n\n"
    ) + _format_table(["Operators", "Compiled"], [[", ".join(compiled), "yes"], [", ".join(not_compiled), "no"]])


def _get_supported_schemas(history: Sequence[OpSchema]) -> list[OpSchema]:
    """Returns the supported versions, newest first. Deprecated versions count only if there are no others."""
    current = [schema for schema in history if not schema.deprecated] or history
    return [schema for schema in current if _is_supported(schema)]


def _is_supported(schema: Any) -> bool:
    plugins = registry.get_registry()
    definition = plugins.operators.find_operator(schema.domain, schema.name, schema.since_version)
    is_lowered = any((schema.domain, schema.name) in graph_pass.lowers for graph_pass in plugins.passes)
    return definition is not None or is_lowered or schema.has_function or schema.has_context_dependent_function


def _probe_support(schema: OpSchema) -> _Support:
    types = (schema.inputs or schema.outputs)[0].types
    dtypes = get_allowed_dtypes(types) or get_allowed_dtypes(types, "seq")
    reference = _format_dtypes(dtypes) or "maps"
    samples = [
        sample for sample in _get_valid_samples() if (sample.domain, sample.op_type) == (schema.domain, schema.name)
    ]
    if not samples:
        return _Support(reference, "not probed")
    compiled_dtypes = _find_compiled_dtypes(samples[:_PROBED_SAMPLE_COUNT])
    if not compiled_dtypes:
        return _Support(reference, "no")
    compiled = _format_dtypes(dtype for dtype in dtypes if dtype in compiled_dtypes)
    # An operator without inputs, such as Constant, is compiled but has no input dtype to list.
    return _Support(reference, "all" if compiled == reference else compiled or "yes")


@cache
def _get_valid_samples() -> list[Sample]:
    return [sample for samples in get_samples_by_operator().values() for sample in samples if not sample.error_pattern]


def _find_compiled_dtypes(samples: Iterable[Sample]) -> set[DType | None]:
    """Returns the first-input dtypes for which the CPU provider claims a sample. None stands for no input."""
    providers = start_provider(CPU)
    compiled_dtypes = set[DType | None]()
    for sample in samples:
        first_variants = {next(iter(variant.dtypes), None): variant for variant in reversed(generate_variants(sample))}
        for dtype, variant in first_variants.items():
            if dtype not in compiled_dtypes and is_claimed(variant, providers):
                compiled_dtypes.add(dtype)
    return compiled_dtypes


def _format_dtypes(dtypes: Iterable[DType]) -> str:
    """Lists `dtypes`, with each complete group replaced by the group's name."""
    names = [dtype.name for dtype in sorted(dtypes, key=_get_sort_key)]
    group_by_name: dict[str, str] = {}
    for group, members in _DTYPE_GROUPS.items():
        if members.issubset(names):
            group_by_name |= dict.fromkeys(members, group)
    return ", ".join(dict.fromkeys(group_by_name.get(name, name) for name in names))


def _get_sort_key(dtype: DType) -> tuple[bool, bool, int, str]:
    """Orders floats, then integers, then other dtypes, each by descending item size."""
    return not is_float(dtype), "int" not in dtype.name, -dtype.itemsize, dtype.name


def _format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [header, ["---"] * len(header), *rows])
